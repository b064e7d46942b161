"""What the audit of a model tells."""

from dataclasses import dataclass
from typing import Literal

from gradkeel._results import Result
from gradkeel._text import detailed, place_details, some_of, wrapped
from gradkeel.report import ReportableResult, Section

Kind = Literal["absent", "zero", "nonfinite", "not_optimized", "not_averaged"]

_HEADLINES = {
    "absent": "No gradient",
    "zero": "A gradient of all zeros",
    "nonfinite": "A gradient with NaN or inf",
    "not_optimized": "No place in the optimizer",
    "not_averaged": "No averaging over the ranks",
}


@dataclass(frozen=True)
class ModelFinding(Result):
    """Trainable parameters that will not learn, for one reason. What cannot be told is None.

    Attributes:
        kind: ``"absent"``, ``"zero"``, ``"nonfinite"``, ``"not_optimized"`` or ``"not_averaged"``.
        params: Their names.
        cause: Such as ``"detach"``, ``"no_grad"`` or ``"unused"``, or else an operation's name.
        file: With ``line``, the user's code that caused it.
        line: The number of that line.
        module: The innermost module around that line: "" for the model itself.
        message: What happened, in words.
        fix: Advice.
    """

    kind: Kind
    params: tuple[str, ...]
    cause: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    message: str = ""
    fix: str | None = None

    def _headline(self) -> str:
        return f"{_HEADLINES[self.kind]} for {some_of(self.params)}"

    def __str__(self) -> str:
        place = place_details(self.file, self.line, self.module)
        details = {"cause": self.message, **place, "fix": self.fix}
        return detailed(self._headline(), details)


@dataclass(frozen=True)
class ModelAudit(ReportableResult):
    """The audit of one forward and backward pass.

    Attributes:
        findings: Empty for a healthy model.
        checked: How many trainable parameters there are, as tensors.
        notes: What looks like a fault and is none.
    """

    findings: list[ModelFinding]
    checked: int
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __str__(self) -> str:
        healthy = f"No finding among {self.checked:,} trainable parameters."
        notes = ["\n".join(wrapped(note)) for note in self.notes]
        return "\n\n".join([*(list(map(str, self.findings)) or [healthy]), *notes])

    def _section(self) -> Section:
        return Section("Model audit", "audit/templates/model_audit.html", {"audit": self})
