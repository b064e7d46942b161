"""What the loss debugger tells."""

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
    """What is wrong with one term. A field that cannot be told is None.

    Attributes:
        term: None if the gradient was bad and no single term could be shown to be.
        kind: ``"nan"`` if any NaN lands in a parameter's gradient, else ``"inf"``;
            ``"nan_value"`` or ``"inf_value"`` if only the term's own value is not finite; or
            ``"no_grad"`` for a term that is cut from the graph.
        params: Those with a bad gradient. For ``"no_grad"``, those the term was computed from.
        op: Where the value that did the harm was born. None if it came in with the data.
        phase: ``"forward"``, ``"backward"`` or ``"input"``; ``"graph"`` for ``"no_grad"``.
        file: The user's file with that operation, with the data's first use, or with the cut.
        line: The line in it.
        module: The innermost module around that line: "" for the model itself.
        rows: Indices into the batch.
        message: What happened, in words.
        fix: What to do about it.
        rank: Where it began, in a report that several ranks share: whose batch or shard it was.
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
            "rows": some_of(self.rows or (), 12),
            "params": some_of(self.params),
            "fix": self.fix,
        }
        return detailed(self._headline(), details)


@dataclass(frozen=True)
class TermHealth(Result):
    """One term, by itself.

    Attributes:
        value: The term's own.
        grad_norm: Over all parameters.
        param_norms: By name, for the parameters that it reaches.
        cosines: Between its gradient and each other term's. None if either is zero or not finite.
    """

    value: float
    grad_norm: float
    param_norms: dict[str, float]
    cosines: dict[str, float | None]


@dataclass(frozen=True)
class LossReport(ReportableResult):
    """The diagnosis of one batch.

    Attributes:
        faults: One for each faulty term. Those with only a bad value come last.
        terms: By name, without the absent ones.
        absent: The terms that were None.
        unreached: The trainable parameters that no term gives a gradient.
        notes: What else is known, such as why those are unreached.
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
            parts += ["\n".join(text_table(self._term_rows())), "\n".join(shown)]
        parts.append("\n".join(line for remark in self._remarks() for line in wrapped(remark)))
        return "\n\n".join(filter(None, parts))

    def _remarks(self) -> list[str]:
        remarks = [f"Absent terms: {some_of(self.absent)}"] if self.absent else []
        if self.unreached:
            remarks.append(f"No term reaches: {some_of(self.unreached, 10)}")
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
    """One call of ``check`` or ``backward``. Its tensors are copies on the CPU.

    Attributes:
        step: As given, or else one more than the last.
        epoch: As given.
        values: Each term's.
        grad_norm: That of the terms' sum. After ``backward``, of all that ``.grad`` holds.
        report: The diagnosis. A healthy ``backward`` makes none.
        grads: With ``keep_grads``, that gradient by parameter.
        term_grads: With ``keep_grads`` and a diagnosis, the same for each term.
        outputs: With ``keep_grads``, what the model last returned.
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
