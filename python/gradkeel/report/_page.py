"""One HTML page, of one section or several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from gradkeel._files import PathLike, replacing

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gradkeel.report", "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


class Section(NamedTuple):
    """A template with its values. One that has charts gives them their ``data``."""

    template: str
    title: str
    values: dict[str, Any]


def write_page(path: PathLike, title: str, sections: Sequence[Section]) -> None:
    parts = [
        (x.title, Markup(_templates.get_template(x.template).render(x.values))) for x in sections
    ]
    plotly = None
    if any(section.values.get("data") for section in sections):
        from plotly.offline import get_plotlyjs  # It is slow to import, and takes 5 MB.

        plotly = Markup(get_plotlyjs())
    page = _templates.get_template("page.html").render(title=title, parts=parts, plotly=plotly)
    with replacing(path) as file:
        file.write(page)
