"""Words and tables for a terminal."""

import linecache
import textwrap
from collections.abc import Mapping, Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot send commands to the terminal."""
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
    """Wrap a paragraph with a hanging indent after ``label``. Paths are never split."""
    return textwrap.wrap(
        printable(text),
        100,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def detailed(headline: str, details: Mapping[str, str | None]) -> str:
    """Return a headline over labelled paragraphs. Text with no label is code and is not wrapped."""
    lines = wrapped(headline)
    for label, text in details.items():
        if text:
            lines += wrapped(text, f"  {label:<8}") if label else [" " * 10 + printable(text)]
    return "\n".join(lines)


def place_details(file: str | None, line: int | None, module: str | None) -> dict[str, str | None]:
    """Return the details, for ``detailed``, that say where in the user's code something is."""
    return {"at": file and f"{file}:{line}", "": source_line(file, line), "module": module}


def source_line(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip() if file and line else ""


def some_of(items: Sequence[object], limit: int = 5) -> str:
    """List the first ``limit`` items, and say how many more there are."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + rest


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
