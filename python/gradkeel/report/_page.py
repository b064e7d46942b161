"""What all HTML pages share."""

from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from gradkeel._files import PathLike, replacing

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gradkeel.report", "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def write_page(template: str, path: PathLike, **values: Any) -> None:
    page = _templates.get_template(template).render(plotly=Markup(get_plotlyjs()), **values)
    with replacing(path) as file:
        file.write(page)
