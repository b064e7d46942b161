"""What the audit of a function tells, and the report of many such audits."""

import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import torch
from msgspec import Meta

from gradkeel._arguments import check_choice
from gradkeel._errors import reading_saved_data
from gradkeel._files import PathLike
from gradkeel._formats import JsonFormat, read_record, read_value
from gradkeel._results import Result
from gradkeel._text import dtype_name, some_of, text_table, wrapped
from gradkeel.report import ReportableResult, Section

Status = Literal["implemented", "partial", "wrong", "missing", "not_applicable", "inconclusive"]
STATUSES: tuple[Status, ...] = get_args(Status)
ShapeName = tuple[int, ...] | Literal["broadcast"]
Share = Annotated[float, Meta(ge=0, le=1, description="a share, from 0 to 1")]

FORMAT = JsonFormat("audit report", "gradkeel-audit", max_bytes=64 << 20)

# Checks that gave no verdict because the operation did not run to its end.
_DID_NOT_FINISH = ("error", "crash", "timeout")
_MAX_PRINTED_FAULTS = 60
_MAX_NAMED = 3
# What is said of one operation, and of several.
_VERDICTS = {
    "wrong": ("has a wrong gradient", "have wrong gradients"),
    "missing": ("lacks a gradient", "lack gradients"),
    "broken": ("could not be run", "could not be run"),
    "partial": ("lacks a gradient in some cases", "lack gradients in some cases"),
    "inconclusive": ("could not be judged", "could not be judged"),
}
# From the gravest.
_COLOURS = {
    "wrong": "critical",
    "missing": "critical",
    "partial": "warning",
    "inconclusive": "warning",
    "implemented": "healthy",
    "not_applicable": "unknown",
}


@dataclass(frozen=True)
class Failure(Result):
    """One check that failed, in the smallest case where it did.

    Attributes:
        check: ``"values"``, ``"dtype"``, ``"layout"``, ``"incoming_gradient"``, ``"overwrite"``,
            ``"shared_state"``, ``"finite"`` or ``"second_order"``; ``"raises"`` or ``"dropped"``
            for a missing gradient; ``"crash"`` or ``"timeout"``.
        case: The dtype, the shapes and whatever else is special about it.
        message: What is wrong, then the evidence, and the likely fix if the case points to one.
        reproducer: A script in plain torch that fails in the same way. If it cannot import the
            function, it says what to paste.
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

    def _gist(self) -> str:
        """Return the message without the slopes and the advice behind it."""
        return re.split(r"\. Along |, but finite |\. It is ", self.message)[0]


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
    coverage: Share | None = None
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the status is ``"implemented"``."""
        return self.status == "implemented"

    def __str__(self) -> str:
        headline = f"{self.name}: {self.status}"
        if self.coverage is not None:
            headline += f", {self.coverage:.0%} of {self.cases} cases pass"
        lists = {
            "dtypes": self.supported_dtypes,
            "lacking": self.missing_dtypes,
            "shapes": self.passing_shapes,
            "failing": self.failing_shapes,
        }
        rows = [(failure.check, str(failure)) for failure in self.failures]
        rows += [(key, ", ".join(map(dtype_name, x))) for key, x in lists.items() if x]
        rows += [("note", note) for note in self.notes]
        width = max((len(label) for label, _ in rows), default=0)
        lines = [x for key, text in rows for x in wrapped(text, f"  {key:<{width}}  ")]
        return "\n".join(wrapped(headline) + lines)

    def _section(self) -> Section:
        return AuditReport({self.name: self})._section()._replace(title="Audit")


@dataclass(frozen=True, repr=False)
class AuditReport(ReportableResult):
    """The audits of many operations. ``report[name]`` gives one, and iterating gives each.

    Attributes:
        operations: By name.
        torch_version: That which they ran on.
    """

    operations: dict[str, FunctionAudit]
    torch_version: str = field(default_factory=lambda: str(torch.__version__))

    @property
    def totals(self) -> dict[str, int]:
        """How many have each status."""
        return dict.fromkeys(STATUSES, 0) | Counter(audit.status for audit in self)

    @property
    def coverage(self) -> float | None:
        """The share that is implemented. Partial counts half, and not applicable is left out."""
        totals = self.totals
        counted = len(self) - totals["not_applicable"]
        return (totals["implemented"] + totals["partial"] / 2) / counted if counted else None

    @property
    def ok(self) -> bool:
        """Whether none is wrong or missing, and all ran."""
        return not self._faulty()

    def by_status(self, status: str) -> list[FunctionAudit]:
        """Return those with one status."""
        check_choice("status", status, STATUSES)
        return [audit for audit in self if audit.status == status]

    def by_category(self, category: str) -> list[FunctionAudit]:
        """Return those in one category."""
        return [audit for audit in self if audit.category == category]

    def regressions(self, baseline: "AuditReport") -> list[FunctionAudit]:
        """Return those that are worse than in an earlier report, or are new and not ok."""
        return [x for x in self if _is_worse(x, baseline.operations.get(x.name))]

    def summary(self) -> str:
        """Return the verdict, the totals by category, and what is wrong or missing."""
        lines = [
            *wrapped(f"{self._verdict()}."),
            self._headline(),
            "",
            *text_table(self._category_rows()),
        ]
        faulty = self._faulty()
        lines += [""] if faulty else []
        for audit in faulty[:_MAX_PRINTED_FAULTS]:
            cause = f" {audit.failures[0]}" if audit.failures else ""
            lines += wrapped(f"{audit.name}:{cause}", f"{audit.status:<14}")
        if rest := [audit.name for audit in faulty[_MAX_PRINTED_FAULTS:]]:
            lines += wrapped(f"Also: {some_of(rest, 200)}")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, in the versioned format."""
        derived = {"total": len(self), "totals": self.totals, "coverage": self.coverage}
        return FORMAT.stamped(derived | super().to_dict())

    def save(self, path: PathLike) -> None:
        """Write the report as JSON, whole or not at all."""
        FORMAT.save(path, self.to_json())

    @classmethod
    @reading_saved_data()
    def from_json(cls, text: str | bytes) -> "AuditReport":
        """Return the report that :meth:`to_json` gave."""
        data, operations = FORMAT.parse(text), {}
        for name, given in read_value(dict, data.get("operations"), "operations").items():
            label = f"operation {reprlib.repr(name)}"
            fields = read_value(dict, given, label) | {"name": name}
            fields.pop("ok", None)  # It follows from the status.
            operations[name] = read_record(FunctionAudit, fields, label)
        return cls(operations, read_value(str, data.get("torch_version"), "torch_version"))

    @classmethod
    def load(cls, path: PathLike) -> "AuditReport":
        """Return the report that :meth:`save` wrote. A file over 64 MiB is refused."""
        return FORMAT.load(path, cls.from_json)

    def __getitem__(self, name: str) -> FunctionAudit:
        return self.operations[name]

    def __contains__(self, name: object) -> bool:
        return name in self.operations

    def __iter__(self) -> Iterator[FunctionAudit]:
        return iter(self.operations.values())

    def __len__(self) -> int:
        return len(self.operations)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<AuditReport: {self._headline()}>"

    def _verdict(self) -> str:
        """Name the operations that are faulty, or else those that are in doubt."""
        names: dict[str, list[str]] = defaultdict(list)
        for audit in self._faulty() or self._doubtful():
            is_broken = _is_faulty(audit) and audit.status not in ("wrong", "missing")
            names["broken" if is_broken else audit.status].append(audit.name)
        clauses = [
            f"{_listed(names[kind])} {of_one if len(names[kind]) == 1 else of_several}"
            for kind, (of_one, of_several) in _VERDICTS.items()
            if kind in names
        ]
        return "; ".join(clauses) or "No gradient is wrong or missing"

    def _headline(self) -> str:
        counts = [f"{count:,} {status}" for status, count in self.totals.items() if count]
        coverage = [] if self.coverage is None else [f"coverage {self.coverage:.1%}"]
        operations = "1 operation" if len(self) == 1 else f"{len(self):,} operations"
        return ", ".join([operations, *counts, *coverage]).replace("_", " ")

    def _category_rows(self) -> list[list[str]]:
        rows = [["category", *(status.replace("_", " ") for status in STATUSES), "coverage"]]
        for category in dict.fromkeys(audit.category for audit in self):
            part = AuditReport({audit.name: audit for audit in self.by_category(category)})
            coverage = "-" if part.coverage is None else f"{part.coverage:.0%}"
            rows.append([category, *(str(x or "-") for x in part.totals.values()), coverage])
        return rows

    def _faulty(self) -> list[FunctionAudit]:
        return sorted(filter(_is_faulty, self), key=lambda audit: audit.status != "wrong")

    def _doubtful(self) -> list[FunctionAudit]:
        return [*self.by_status("partial"), *self.by_status("inconclusive")]

    def _section(self) -> Section:
        values = {"report": self, "colours": _COLOURS, "named": self._faulty() or self._doubtful()}
        return Section("Audit of operations", "audit/templates/audit.html", values)


def _listed(names: list[str]) -> str:
    if 1 < len(names) <= _MAX_NAMED:
        return f"{', '.join(names[:-1])} and {names[-1]}"
    return some_of(names, _MAX_NAMED)


def _is_faulty(audit: FunctionAudit) -> bool:
    is_broken = any(failure.check in _DID_NOT_FINISH for failure in audit.failures)
    return is_broken or audit.status in ("wrong", "missing")


def _is_worse(now: FunctionAudit, before: FunctionAudit | None) -> bool:
    """Faults are compared by kind, so that a known one does not hide a new one."""
    if before is None:
        return _is_faulty(now)
    if before.status == "missing" and now.status == "partial":
        return False
    is_new = {x.check for x in now.failures} - {x.check for x in before.failures}
    lost_dtypes = set(now.missing_dtypes) & set(before.supported_dtypes)
    lost_shapes = set(now.failing_shapes) & set(before.passing_shapes)
    worked = before.status in ("implemented", "partial")
    lost_all = worked and now.status in ("missing", "not_applicable")
    return bool(is_new or lost_dtypes or lost_shapes or lost_all)
