"""Any results, as one HTML page that needs no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from gradkeel._files import PathLike, replacing
from gradkeel._results import Result
from gradkeel._text import source_line

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_templates.globals["source_line"] = source_line


class Section(NamedTuple):
    """One result's part of a page.

    Attributes:
        title: Its name in the page's navigation.
        template: A Jinja template's path within the gradkeel package.
        values: What the template is given. With ``chart_data``, the page includes Plotly.
    """

    title: str
    template: str
    values: Mapping[str, Any]


class Reportable:
    """Something that supplies a section."""

    def _section(self) -> Section:
        raise NotImplementedError

    def save_report(self, path: PathLike) -> None:
        """Write it as one HTML page that needs no network."""
        write_report([self], None, path)


class ReportableResult(Result, Reportable):
    """A result that has a page of its own."""


def write_report(results: Sequence[Reportable], title: str | None, path: PathLike) -> None:
    """Write a page with a section for each result. Its title defaults to the first section's."""
    sections = [result._section() for result in results]
    has_charts = any(section.values.get("chart_data") for section in sections)
    parts = [
        (section.title, Markup(_templates.get_template(section.template).render(section.values)))
        for section in sections
    ]
    page = _templates.get_template("report/templates/page.html").render(
        title=title or parts[0][0], parts=parts, plotly=_plotly() if has_charts else None
    )
    with replacing(path) as file:
        file.write(page)


def _plotly() -> Markup:
    from plotly.offline import get_plotlyjs  # It is slow to import, and takes 5 MB.

    return Markup(get_plotlyjs())
