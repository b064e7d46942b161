"""The result types of the loss debugger."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from gradkeel._results import Result
from gradkeel._text import detailed, place_details, some_of, text_table, wrapped
from gradkeel.report import ReportableResult, Section

Kind = Literal["nan", "inf", "nan_value", "inf_value", "no_grad"]

_HEADLINES: dict[Kind, str] = {
    "nan": "gives a NaN gradient",
    "inf": "gives an infinite gradient",
    "nan_value": "has a NaN value but a finite gradient",
    "inf_value": "has an infinite value but a finite gradient",
    "no_grad": "gives no gradient",
}
_MAX_PRINTED_ROWS = 30


@dataclass(frozen=True)
class Fault(Result):
    """What is wrong with one loss term. A field is None if the debugger could not determine it.

    Attributes:
        term: The term's name. None if the gradient had NaN or inf but no single term could be shown
            to cause it.
        kind: ``"nan"`` if a parameter's gradient has a NaN, and ``"inf"`` if it has only
            infinities. ``"nan_value"`` or ``"inf_value"`` if the term's value is not finite but its
            gradient is. ``"no_grad"`` if the term is cut from the autograd graph.
        params: The names of the parameters whose gradient has NaN or inf. For ``"no_grad"``, the
            parameters that the term was computed from.
        op: The operation in which the NaN or inf first appeared. None if the value was already in
            the data, a parameter or a buffer, and for ``"no_grad"``.
        phase: ``"forward"`` or ``"backward"`` for the pass in which the value first appeared,
            ``"input"`` if it was there before, or ``"graph"`` for ``"no_grad"``.
        file: The file in your code that calls the operation, first uses the bad input, or cuts the
            graph.
        line: The line number in that file.
        module: The name of the innermost module that was running, or ``""`` for the model itself.
        rows: The indices of the examples in the batch that caused the fault.
        message: A description of what happened.
        fix: Advice on how to fix it.
        rank: In a report that several ranks share, the rank whose batch or shard caused the fault.
    """

    term: str | None
    kind: Kind
    params: tuple[str, ...]
    op: str | None = None
    phase: Literal["forward", "backward", "input", "graph"] | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    rows: tuple[int, ...] | None = None
    message: str = ""
    fix: str | None = None
    rank: int | None = None

    @property
    def _has_bad_gradient(self) -> bool:
        return self.kind in ("nan", "inf")

    def _headline(self) -> str:
        subject = "The loss" if self.term is None else f"Term {self.term!r}"
        rank = "" if self.rank is None else f" on rank {self.rank}"
        return f"{subject} {_HEADLINES[self.kind]}{rank}"

    def __str__(self) -> str:
        details = {
            "cause": self.message,
            **place_details(self.file, self.line, self.module),
            "rows": f"{some_of(self.rows, 12)} (indices into the batch)" if self.rows else None,
            "params": some_of(self.params),
            "fix": self.fix,
        }
        return detailed(self._headline(), details)


@dataclass(frozen=True)
class TermHealth(Result):
    """The value and the gradient statistics of one loss term.

    Attributes:
        value: The term's value.
        grad_norm: The L2 norm of the term's gradient over all parameters.
        param_norms: The L2 norm of the term's gradient for each parameter that gets one, by name.
        cosines: The cosine similarity between this term's gradient and each other term's gradient,
            by that term's name. None if either gradient is zero or not finite.
    """

    value: float
    grad_norm: float
    param_norms: dict[str, float]
    cosines: dict[str, float | None]


@dataclass(frozen=True)
class LossReport(ReportableResult):
    """The diagnosis of one batch.

    Attributes:
        faults: One :class:`Fault` for each faulty term. Terms whose value is not finite but whose
            gradient is finite come last.
        terms: A :class:`TermHealth` for each term that was not None, by name.
        absent: The names of the terms that were None.
        unreached: The names of the trainable parameters that get no gradient from any term.
        notes: Further information, such as why a parameter is in ``unreached``.
    """

    faults: list[Fault]
    terms: dict[str, TermHealth]
    absent: tuple[str, ...] = ()
    unreached: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.faults

    def __post_init__(self) -> None:
        # Callers take the first fault for the one that stopped the training.
        self.faults.sort(key=lambda fault: fault.kind in ("nan_value", "inf_value"))

    def __str__(self) -> str:
        parts = list(map(str, self.faults)) or ["No fault: every term's gradient is finite."]
        if self.terms:
            titles, *rows = self._parameter_rows()
            shown = text_table([titles, *rows[:_MAX_PRINTED_ROWS]], len(titles))
            if len(rows) > _MAX_PRINTED_ROWS:
                shown.append(f"... and {len(rows) - _MAX_PRINTED_ROWS:,} more")
            parts.append("\n".join(text_table(self._term_rows())))
            # A list that had to be cut short, and says only "ok", would bury the faults.
            if len(rows) <= _MAX_PRINTED_ROWS or any(x != "ok" for row in rows for x in row[1:]):
                parts.append("\n".join(shown))
        parts.append("\n".join(line for remark in self._remarks() for line in wrapped(remark)))
        return "\n\n".join(filter(None, parts))

    def _remarks(self) -> list[str]:
        remarks = [f"Terms that were None: {some_of(self.absent)}"] if self.absent else []
        if self.unreached:
            remarks.append(f"Parameters that get no gradient: {some_of(self.unreached, 10)}")
        return [*remarks, *self.notes]

    def _term_rows(self) -> list[list[str]]:
        others = list(self.terms) if len(self.terms) > 1 else []
        rows = [["term", "value", "gradient norm", *(f"cos {name}" for name in others)]]
        for name, term in self.terms.items():
            cosines = [
                "-" if (x := term.cosines.get(key)) is None else f"{x:.2f}" for key in others
            ]
            rows.append([name, f"{term.value:.5g}", f"{term.grad_norm:.4g}", *cosines])
        return rows

    def _parameter_rows(self) -> list[list[str]]:
        norms = [term.param_norms for term in self.terms.values()]
        names = dict.fromkeys([*(name for each in norms for name in each), *self.unreached])
        rows = [[name, *(_norm_status(each.get(name)) for each in norms)] for name in names]
        if len(rows) > _MAX_PRINTED_ROWS:
            rows.sort(key=lambda row: not any(cell.startswith("bad") for cell in row[1:]))
        return [["parameter", *self.terms], *rows]

    def _section(self) -> Section:
        return Section("Loss diagnosis", "losses/templates/losses.html", {"report": self})


@dataclass(frozen=True, eq=False)
class LogEntry(Result):
    """The record of one call of ``check`` or ``backward``. Its tensors are copies on the CPU.

    Attributes:
        step: The ``step`` argument of the call, or else the previous entry's step plus 1.
        epoch: The ``epoch`` argument of the call.
        values: The value of each term, by name.
        grad_norm: The L2 norm of the gradient of the sum of the terms. After ``backward`` this is
            the norm of ``.grad``, so it includes gradients accumulated by earlier calls.
        report: The diagnosis. None if ``backward`` found nothing to diagnose.
        grads: With ``keep_grads``, the gradient that ``grad_norm`` measures, by parameter name.
        term_grads: With ``keep_grads`` and a diagnosis, each term's gradient, by term name and then
            by parameter name.
        outputs: With ``keep_grads``, what the model's last forward call returned.
    """

    step: int
    epoch: int | None
    values: dict[str, float]
    grad_norm: float
    report: LossReport | None = None
    grads: dict[str, Tensor] | None = dataclasses.field(default=None, repr=False)
    term_grads: dict[str, dict[str, Tensor]] | None = dataclasses.field(default=None, repr=False)
    outputs: Any = dataclasses.field(default=None, repr=False)
    _bytes: int = dataclasses.field(default=0, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain Python values, without the tensors."""
        plain = {key: getattr(self, key) for key in ("step", "epoch", "values", "grad_norm")}
        return plain | {"report": self.report and self.report.to_dict()}


def _norm_status(norm: float | None) -> str:
    if norm is None:
        return "-"
    return "ok" if math.isfinite(norm) else "bad (NaN)" if math.isnan(norm) else "bad (inf)"
