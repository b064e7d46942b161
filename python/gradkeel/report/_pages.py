"""Renders any list of results as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gradkeel._files import PathLike, replacing
from gradkeel._results import Result
from gradkeel._text import source_line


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
        """Write this result as one self-contained HTML page that works offline.

        Args:
            path: The file to write.
        """
        write_report([self], None, path)


class ReportableResult(Result, Reportable):
    """A result that has a page of its own."""


def write_report(results: Sequence[Reportable], title: str | None, path: PathLike) -> None:
    """Write a page with a section for each result. Its title defaults to the first section's."""
    import jinja2  # Like Plotly, it would slow down importing gradkeel.
    from markupsafe import Markup

    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.globals["source_line"] = source_line
    sections = [result._section() for result in results]
    parts = [
        (section.title, Markup(templates.get_template(section.template).render(section.values)))
        for section in sections
    ]
    plotly = None
    if any(section.values.get("chart_data") for section in sections):
        from plotly.offline import get_plotlyjs

        plotly = Markup(get_plotlyjs())
    page = templates.get_template("report/templates/page.html").render(
        title=title or parts[0][0], parts=parts, plotly=plotly
    )
    with replacing(path) as file:
        file.write(page)
