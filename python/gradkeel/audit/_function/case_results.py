"""What one case showed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from gradkeel.audit._function.cases import Case
from gradkeel.audit._function.differences import Slopes
from gradkeel.audit._function.passes import Pass

# The checks that find a gradient missing. All others find it wrong.
MISSING_CHECKS = ("raises", "dropped")


class Expected(NamedTuple):
    """A reference gradient, and how far from it rounding alone could move the result.

    The reference comes from a wider dtype, or from a call that no other call overlaps.
    """

    gradient: Tensor
    allowed: float


class Defect(NamedTuple):
    """A failed check. If ``evidence`` is Slopes, ``message`` is only the sentence's subject."""

    check: str
    message: str
    case: Case
    run: Pass | None = None
    input_index: int | None = None
    evidence: Slopes | Expected | None = None


@dataclass
class CaseResult:
    """The result of the checks on one case.

    Attributes:
        rejection: The exception that the forward pass raised, if it did not accept the case.
        with_gradient: The indices of the inputs that got a gradient.
        confirmed: The indices of the inputs whose gradient matched finite differences.
        doubt: Why a check could not decide, if one could not.
        needs_own_indices: Whether the case showed that the function is not meant for repeated
            indices.
    """

    case: Case
    run: Pass | None = None
    rejection: Exception | None = None
    defects: list[Defect] = field(default_factory=list)
    with_gradient: set[int] = field(default_factory=set)
    confirmed: set[int] = field(default_factory=set)
    doubt: str | None = None
    note: str | None = None
    needs_own_indices: bool = False

    @property
    def is_missing(self) -> bool:
        return any(defect.check in MISSING_CHECKS for defect in self.defects)

    @property
    def has_backward(self) -> bool:
        return bool(self.with_gradient) and not self.is_missing

    def fail(
        self, check: str, message: str, index: int | None = None, evidence: Slopes | None = None
    ) -> None:
        self.defects.append(Defect(check, message, self.case, self.run, index, evidence))


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
