"""The result of auditing one function, and the report that collects many such results."""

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
# Each verdict in the singular and the plural.
_VERDICTS = {
    "wrong": ("has a wrong gradient", "have wrong gradients"),
    "missing": ("lacks a gradient", "lack gradients"),
    "broken": ("could not be run", "could not be run"),
    "partial": ("lacks a gradient in some cases", "lack gradients in some cases"),
    "inconclusive": ("could not be judged", "could not be judged"),
}
# The most serious status comes first.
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
    """A check that failed, shown in the simplest case in which it failed.

    Attributes:
        check: Which check failed. For a wrong gradient: ``"values"``, ``"dtype"``, ``"layout"``,
            ``"incoming_gradient"``, ``"overwrite"``, ``"shared_state"``, ``"finite"`` or
            ``"second_order"``. For a missing gradient: ``"raises"`` or ``"dropped"``. For an audit
            that did not finish: ``"error"``, ``"crash"`` or ``"timeout"``.
        case: A description of the inputs: their dtype, their shapes and anything else that is
            special about them.
        message: What is wrong, then the evidence, and the likely fix if the case suggests one.
        reproducer: The source of a Python script that fails in the same way. If the script cannot
            import the audited function, it says which definition to paste into it.
    """

    check: str
    case: str
    message: str
    reproducer: str = field(repr=False)

    def reproduce(self) -> None:
        """Run the reproducer, which raises until the fault is fixed.

        This executes the text in ``reproducer``, so read that first if it came from a file.
        """
        exec(compile(self.reproducer, "<reproducer>", "exec"), {})

    def __str__(self) -> str:
        return f"{self.message} ({self.case})" if self.case else self.message

    def _gist(self) -> str:
        """Return the message without its evidence and advice. Saved reports may say "It is"."""
        details = r"\. Along |, but finite |\. (?:It|The gradient|That tensor) is "
        return re.split(details, self.message)[0]


@dataclass(frozen=True)
class FunctionAudit(ReportableResult):
    """The result of auditing one function.

    Attributes:
        name: The function's name, or the name under which it was registered.
        status: ``"implemented"`` if no check failed. ``"partial"`` if the gradient is missing in
            some cases, and ``"missing"`` if some input never gets one. ``"wrong"`` if any other
            check failed. ``"not_applicable"`` if there is nothing to differentiate.
            ``"inconclusive"`` if the audit could not decide.
        category: The category under which the function was registered.
        supported_dtypes: The dtypes in which the backward pass runs, for at least one shape.
        missing_dtypes: The dtypes that the forward pass accepts, but that get no gradient.
        passing_shapes: The shapes of the first input that passed, including ``"broadcast"``.
        failing_shapes: The shapes for which any check failed.
        cases: How many cases ran. A case is one choice of dtype, shapes, strides and values.
        coverage: The fraction of the cases that passed. None if there is nothing to differentiate.
        failures: One :class:`Failure` for each failed check, input and likely cause.
        notes: Observations that are not failures, such as why a case could not be judged.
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
        lists = [
            ("dtypes", "The backward pass runs in", self.supported_dtypes),
            ("dtypes", "The gradient is missing in", self.missing_dtypes),
            ("shapes", "Every case passes for", self.passing_shapes),
            ("shapes", "At least one case fails for", self.failing_shapes),
        ]
        rows = [(failure.check, str(failure)) for failure in self.failures]
        rows += [(key, f"{text} {', '.join(map(dtype_name, x))}") for key, text, x in lists if x]
        rows += [("note", note) for note in self.notes]
        width = max((len(label) for label, _ in rows), default=0)
        lines = [x for key, text in rows for x in wrapped(text, f"  {key:<{width}}  ")]
        return "\n".join(wrapped(headline) + lines)

    def _section(self) -> Section:
        return AuditReport({self.name: self})._section()._replace(title="Audit")


@dataclass(frozen=True, repr=False)
class AuditReport(ReportableResult):
    """The audits of many operations.

    ``report[name]`` returns one operation's :class:`FunctionAudit`, and iterating over the report
    yields all of them.

    Attributes:
        operations: Each operation's audit, by name.
        torch_version: The version of torch that the audits ran on.
    """

    operations: dict[str, FunctionAudit]
    torch_version: str = field(default_factory=lambda: str(torch.__version__))

    @property
    def totals(self) -> dict[str, int]:
        """The number of operations with each status."""
        return dict.fromkeys(STATUSES, 0) | Counter(audit.status for audit in self)

    @property
    def coverage(self) -> float | None:
        """The fraction of operations that are implemented, or None if none can be counted.

        A ``"partial"`` operation counts as half, and a ``"not_applicable"`` one is left out.
        """
        totals = self.totals
        counted = len(self) - totals["not_applicable"]
        return (totals["implemented"] + totals["partial"] / 2) / counted if counted else None

    @property
    def ok(self) -> bool:
        """Whether every audit finished, and no operation is ``"wrong"`` or ``"missing"``."""
        return not self._faulty()

    def by_status(self, status: str) -> list[FunctionAudit]:
        """Return the audits that have the given status, such as ``"wrong"``."""
        check_choice("status", status, STATUSES)
        return [audit for audit in self if audit.status == status]

    def by_category(self, category: str) -> list[FunctionAudit]:
        """Return the audits of the operations that were registered in the given category."""
        return [audit for audit in self if audit.category == category]

    def regressions(self, baseline: "AuditReport") -> list[FunctionAudit]:
        """Return the audits that are worse than in an earlier report.

        An operation is worse if it fails a check that it did not fail before, or if a dtype or a
        shape that worked no longer does. A new operation counts if it is ``"wrong"`` or
        ``"missing"``, or if its audit did not finish.

        Args:
            baseline: The earlier report, for example from :meth:`load`.
        """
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
        """Write the report to ``path`` as JSON. The write is atomic."""
        FORMAT.save(path, self.to_json())

    @classmethod
    @reading_saved_data()
    def from_json(cls, text: str | bytes) -> "AuditReport":
        """Return the report in ``text``, which is the output of :meth:`to_json`."""
        data, operations = FORMAT.parse(text), {}
        for name, given in read_value(dict, data.get("operations"), "operations").items():
            label = f"operation {reprlib.repr(name)}"
            fields = read_value(dict, given, label) | {"name": name}
            fields.pop("ok", None)  # It follows from the status.
            operations[name] = read_record(FunctionAudit, fields, label)
        return cls(operations, read_value(str, data.get("torch_version"), "torch_version"))

    @classmethod
    def load(cls, path: PathLike) -> "AuditReport":
        """Read a report that :meth:`save` wrote to ``path``. A file over 64 MiB is refused."""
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
        """Name the faulty operations or, if there are none, the partial and inconclusive ones."""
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
