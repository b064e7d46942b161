"""An audit of many operations, for its HTML template."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradkeel.audit._report import AuditReport

# From the gravest, each with its colour.
_TONES = {
    "wrong": "critical",
    "missing": "critical",
    "partial": "warning",
    "inconclusive": "warning",
    "implemented": "healthy",
    "not_applicable": "unknown",
}


def audit_values(report: AuditReport) -> dict[str, Any]:
    return {
        "report": report,
        "headline": report._headline(),
        "categories": report._category_rows(),
        "groups": [(status, tone, report.by_status(status)) for status, tone in _TONES.items()],
    }
