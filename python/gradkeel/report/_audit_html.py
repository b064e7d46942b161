"""An audit of many operations as one HTML page that needs no network."""

from gradkeel._files import PathLike
from gradkeel.audit import AuditReport
from gradkeel.report._page import Section, write_page

# From the gravest, each with its colour.
_TONES = {
    "wrong": "critical",
    "missing": "critical",
    "partial": "warning",
    "inconclusive": "warning",
    "implemented": "healthy",
    "not_applicable": "unknown",
}


def write_audit_html(report: AuditReport, path: PathLike) -> None:
    write_page(path, "Gradient audit", [audit_section(report)])


def audit_section(report: AuditReport) -> Section:
    titles, *rows = report._category_rows()
    values = {
        "report": report,
        "headline": report._headline(),
        "titles": titles,
        "categories": rows,
        "groups": [(x, tone, report.by_status(x)) for x, tone in _TONES.items()],
    }
    return Section("audit.html", "Gradient audit", values)
