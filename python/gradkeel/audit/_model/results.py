"""The result types of audit_model."""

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
    "not_optimized": "No optimizer update",
    "not_averaged": "No averaging over the ranks",
}


@dataclass(frozen=True)
class ModelFinding(Result):
    """A group of trainable parameters that will not learn, all for the same reason.

    A field is None if the audit could not determine it.

    Attributes:
        kind: ``"absent"`` if the parameters get no gradient, ``"zero"`` if it is all zeros, and
            ``"nonfinite"`` if it has NaN or inf. ``"not_optimized"`` if the optimizer does not hold
            them or the model has not registered them. ``"not_averaged"`` if DDP never averages
            their gradients.
        params: The names of the parameters.
        cause: A keyword such as ``"detach"``, ``"no_grad"`` or ``"unused"``, or the name of the
            operation responsible.
        file: The file in your code that caused the problem.
        line: The line number in that file.
        module: The name of the innermost module that was running, or ``""`` for the model itself.
        message: A description of what happened.
        fix: Advice on how to fix it.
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
    """The result of auditing one forward and backward pass of a model.

    Attributes:
        findings: One :class:`ModelFinding` for each problem. Empty for a healthy model.
        checked: The number of trainable parameter tensors that were checked.
        notes: Observations that are not findings, such as a gradient that is zero only at the start
            of training.
    """

    findings: list[ModelFinding]
    checked: int
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def _all_clear(self) -> str:
        noun = "tensor" if self.checked == 1 else "tensors"
        return f"No problem found in {self.checked:,} trainable parameter {noun}"

    def __str__(self) -> str:
        healthy = f"{self._all_clear()}."
        notes = ["\n".join(wrapped(note)) for note in self.notes]
        return "\n\n".join([*(list(map(str, self.findings)) or [healthy]), *notes])

    def _section(self) -> Section:
        return Section("Model audit", "audit/templates/model_audit.html", {"audit": self})
