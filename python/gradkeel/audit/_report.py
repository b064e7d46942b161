"""AuditReport."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from gradkeel._errors import reading_saved_data
from gradkeel._files import PathLike
from gradkeel._text import some_of, text_table, wrapped
from gradkeel.audit import _format
from gradkeel.audit._html import audit_values
from gradkeel.audit._results import STATUSES, FunctionAudit
from gradkeel.report import ReportableResult, Section

# Checks that gave no verdict because the operation did not run to its end.
_BREAKDOWNS = ("error", "crash", "timeout")
_MAX_PRINTED_FAULTS = 60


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
        if status not in STATUSES:
            raise ValueError(f"status must be one of {', '.join(STATUSES)}; got {status!r}")
        return [audit for audit in self if audit.status == status]

    def by_category(self, category: str) -> list[FunctionAudit]:
        """Return those in one category."""
        return [audit for audit in self if audit.category == category]

    def regressions(self, baseline: AuditReport) -> list[FunctionAudit]:
        """Return those that are worse than in an earlier report, or are new and not ok."""
        return [x for x in self if _is_worse(x, baseline.operations.get(x.name))]

    def summary(self) -> str:
        """Return the totals by category, and what is wrong or missing."""
        lines = [self._headline(), "", *text_table(self._category_rows())]
        faulty = self._faulty()
        lines += [""] * bool(faulty)
        for audit in faulty[:_MAX_PRINTED_FAULTS]:
            cause = f" {audit.failures[0]}" if audit.failures else ""
            lines += wrapped(f"{audit.name}:{cause}", f"{audit.status:<14}")
        if rest := [audit.name for audit in faulty[_MAX_PRINTED_FAULTS:]]:
            lines += wrapped(f"Also: {some_of(rest, 200)}")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, in the versioned format."""
        figures = {"total": len(self), "totals": self.totals, "coverage": self.coverage}
        return _format.FORMAT.stamped(figures | super().to_dict())

    def save(self, path: PathLike) -> None:
        """Write the report as JSON, whole or not at all."""
        _format.FORMAT.save(path, self.to_json())

    @classmethod
    @reading_saved_data()
    def from_json(cls, text: str | bytes) -> AuditReport:
        """Return the report that :meth:`to_json` gave."""
        return cls(*_format.unpack(_format.FORMAT.parse(text)))

    @classmethod
    def load(cls, path: PathLike) -> AuditReport:
        """Return the report that :meth:`save` wrote. A file over 64 MiB is refused."""
        return _format.FORMAT.load(path, cls.from_json)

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

    def _headline(self) -> str:
        counts = [f"{count:,} {status}" for status, count in self.totals.items() if count]
        coverage = [] if self.coverage is None else [f"coverage {self.coverage:.1%}"]
        operations = f"{len(self):,} operation" + "s" * (len(self) != 1)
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

    def _section(self) -> Section:
        return Section("Audit of operations", "audit/templates/audit.html", audit_values(self))


def _is_faulty(audit: FunctionAudit) -> bool:
    is_broken = any(failure.check in _BREAKDOWNS for failure in audit.failures)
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
    lost_all = now.status in ("missing", "not_applicable") and before.status in (
        "implemented",
        "partial",
    )
    return bool(is_new or lost_dtypes or lost_shapes or lost_all)
