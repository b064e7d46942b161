"""What all result objects share."""

import dataclasses
import html
import json
import linecache
import math
import reprlib
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradkeel._files import PathLike


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A frozen record that prints well, in a notebook too, and converts to plain data."""

    def __str__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        rows = [(f"  {name}", _brief(getattr(self, name))) for name in names]
        return "\n".join([type(self).__name__, *text_table(rows, left_aligned=2)])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}  # In place of a repr that may fill many screens.

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain Python values, with arrays as lists."""
        return _fields_of(self)

    def to_json(self) -> str:
        """Return the fields as strict JSON, where NaN and the infinities are strings."""
        return json.dumps(spell_nonfinite(self.to_dict()), allow_nan=False)


class ReportableResult(Result):
    """One that has a page of its own."""

    def save_report(self, path: PathLike) -> None:
        """Write it as one HTML page that needs no network."""
        save_as_page(self, path)


def save_as_page(result: object, path: PathLike) -> None:
    from gradkeel.report._pages import write_report  # That layer builds on all results.

    write_report([result], None, path)


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else reprlib.repr(value)


def _fields_of(record: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record))
    return {name: _plain(getattr(record, name)) for name in names if not name.startswith("_")}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, np.ndarray):
        return value.tolist()
    return _fields_of(value) if dataclasses.is_dataclass(value) else value


def spell_nonfinite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: spell_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def printable(text: str) -> str:
    """Escape control characters: a name must not drive the terminal."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def text_table(rows: Sequence[Sequence[str]], left_aligned: int = 1) -> list[str]:
    """Return lines with the cells in columns, the first few flush left and the rest right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if index < left_aligned else str.rjust for index in range(len(widths))]
    return [
        "  ".join(pad(x, width) for pad, x, width in zip(pads, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def wrapped(text: str, label: str = "") -> list[str]:
    """Return lines of a paragraph that hangs from a label. A path stays in one piece."""
    return textwrap.wrap(
        printable(text),
        100,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def detailed(headline: str, details: Mapping[str, str | None]) -> str:
    """Return a headline over labelled paragraphs. Empty ones are left out."""
    lines = [x for label, text in details.items() if text for x in wrapped(text, f"  {label:<8}")]
    return "\n".join([*wrapped(headline), *lines])


def source_line(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip() if file and line else ""
