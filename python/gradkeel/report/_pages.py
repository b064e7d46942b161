"""Any results, as one HTML page that needs no network."""

from collections.abc import Callable, Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from gradkeel._files import PathLike, replacing
from gradkeel._text import source_line
from gradkeel.audit import AuditReport, FunctionAudit, ModelAudit
from gradkeel.graph import GraphAnalysis
from gradkeel.losses import LossReport
from gradkeel.monitor._overview import Overview
from gradkeel.report._audit_html import audit_values
from gradkeel.report._graph_html import graph_values
from gradkeel.report._run_html import run_values

# For each kind of result: its template, its title, and the maker of the template's values.
_SECTIONS: dict[type, tuple[str, str, Callable[[Any], dict[str, Any]]]] = {
    Overview: ("run.html", "Run health", run_values),
    LossReport: ("losses.html", "Loss diagnosis", lambda report: {"report": report}),
    GraphAnalysis: ("graph.html", "Graph", graph_values),
    ModelAudit: ("model_audit.html", "Model audit", lambda audit: {"audit": audit}),
    AuditReport: ("audit.html", "Audit of operations", audit_values),
    FunctionAudit: ("audit.html", "Audit", lambda x: audit_values(AuditReport({x.name: x}))),
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gradkeel.report", "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_templates.globals["source_line"] = source_line


def write_report(results: Sequence[object], title: str | None, path: PathLike) -> None:
    """Without a title, the page has that of its first section."""
    parts, has_charts = [], False
    for result in results:
        template, name, values_of = _SECTIONS[type(result)]
        values = values_of(result)
        has_charts |= bool(values.get("chart_data"))
        parts.append((name, Markup(_templates.get_template(template).render(values))))
    page = _templates.get_template("page.html").render(
        title=title or parts[0][0], parts=parts, plotly=_plotly() if has_charts else None
    )
    with replacing(path) as file:
        file.write(page)


def _plotly() -> Markup:
    from plotly.offline import get_plotlyjs  # It is slow to import, and takes 5 MB.

    return Markup(get_plotlyjs())
