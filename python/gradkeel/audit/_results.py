"""What the audit of a function tells."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from gradkeel._results import Result
from gradkeel._text import wrapped
from gradkeel.report import ReportableResult, Section

Status = Literal["implemented", "partial", "wrong", "missing", "not_applicable", "inconclusive"]
STATUSES: tuple[Status, ...] = (
    "implemented",
    "partial",
    "wrong",
    "missing",
    "not_applicable",
    "inconclusive",
)
# A tuple of sizes, or "broadcast".
ShapeName = tuple[int, ...] | str


@dataclass(frozen=True)
class Failure(Result):
    """One check that failed, in the smallest case where it did.

    Attributes:
        check: ``"values"``, ``"dtype"``, ``"layout"``, ``"incoming_gradient"``, ``"overwrite"``,
            ``"finite"`` or ``"second_order"``; ``"raises"`` or ``"dropped"`` for a missing
            gradient; ``"crash"`` or ``"timeout"``.
        case: The dtype, the shapes and whatever else is special about it.
        message: The evidence.
        reproducer: A script in plain torch that fails in the same way.
    """

    check: str
    case: str
    message: str
    reproducer: str = field(repr=False)

    def reproduce(self) -> None:
        """Run the reproducer, which raises for as long as the fault is there."""
        exec(compile(self.reproducer, "<reproducer>", "exec"), {})

    def __str__(self) -> str:
        return f"{self.message} ({self.case})" if self.case else self.message


@dataclass(frozen=True)
class FunctionAudit(ReportableResult):
    """The verdict on one function.

    Attributes:
        status: ``"implemented"``, ``"partial"``, ``"wrong"``, ``"missing"``, ``"not_applicable"``
            or ``"inconclusive"``.
        supported_dtypes: Those with a backward pass, in some shape at least.
        missing_dtypes: Those that the forward pass takes, and the backward pass does not.
        passing_shapes: Of the first input, or ``"broadcast"``.
        failing_shapes: Those with any failure.
        cases: How many ran.
        coverage: The share of them that passed. None if there is nothing to differentiate.
    """

    name: str
    status: Status
    category: str = "custom"
    supported_dtypes: tuple[torch.dtype, ...] = ()
    missing_dtypes: tuple[torch.dtype, ...] = ()
    passing_shapes: tuple[ShapeName, ...] = ()
    failing_shapes: tuple[ShapeName, ...] = ()
    cases: int = 0
    coverage: float | None = None
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the status is ``"implemented"``."""
        return self.status == "implemented"

    def __str__(self) -> str:
        passed = (
            "" if self.coverage is None else f", {self.coverage:.0%} of {self.cases} cases pass"
        )
        lists = {
            "dtypes": self.supported_dtypes,
            "lacking": self.missing_dtypes,
            "shapes": self.passing_shapes,
            "failing": self.failing_shapes,
        }
        rows = [
            (key, ", ".join(map(str, x)).replace("torch.", "")) for key, x in lists.items() if x
        ]
        rows += [(failure.check, str(failure)) for failure in self.failures]
        rows += [("note", note) for note in self.notes]
        width = max((len(label) for label, _ in rows), default=0)
        lines = wrapped(f"{self.name}: {self.status}{passed}")
        return "\n".join(
            lines + [x for key, text in rows for x in wrapped(text, f"  {key:<{width}}  ")]
        )

    def _section(self) -> Section:
        from gradkeel.audit._report import AuditReport  # It is made of these results.

        return AuditReport({self.name: self})._section()._replace(title="Audit")
