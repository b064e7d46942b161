"""The files of a run log. docs/monitor.md describes them."""

import json
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FORMAT_NAME = "gradkeel run log"
FORMAT_VERSION = 1

HEADER_FILE, STEPS_FILE, ALERTS_FILE = "run.json", "steps.bin", "alerts.jsonl"
COUNTS_FILE = "counts.bin"
MAX_BYTES = {
    HEADER_FILE: 16 << 20,
    STEPS_FILE: 64 << 30,
    ALERTS_FILE: 256 << 20,
    COUNTS_FILE: 1 << 20,
}
_COUNTS = struct.Struct("<6q")

FIELDS = (
    "norm",
    "vanishing_threshold",
    "exploding_threshold",
    "entropy",
    "beta1",
    "beta2",
    "health",
    "mean",
    "std",
    "min",
    "max",
    "zero_fraction",
)


def row_type(layers: int) -> np.dtype[np.void]:
    values = "<f4", (len(FIELDS), layers)
    return np.dtype([("step", "<i8"), ("time", "<f8"), ("values", *values), ("checksum", "<u4")])


def checksum(row: memoryview) -> int:
    return zlib.crc32(row[:-4])


def is_intact(row: memoryview) -> bool:
    return checksum(row) == int.from_bytes(row[-4:], "little")


def with_checksum(record: dict[str, Any]) -> dict[str, Any]:
    content = {key: value for key, value in record.items() if key != "checksum"}
    return content | {"checksum": zlib.crc32(json.dumps(content).encode())}


def fails_checksum(record: dict[str, Any]) -> bool:
    """Early releases wrote no checksum, so a record without one passes."""
    return "checksum" in record and record["checksum"] != with_checksum(record)["checksum"]


def check_sizes(folder: Path) -> None:
    for name, limit in MAX_BYTES.items():
        if (path := folder / name).exists() and path.stat().st_size > limit:
            raise ValueError(f"{path} is larger than the limit of {limit >> 20:,} MiB")


class Gap(NamedTuple):
    """Steps that were seen and not written. ``row`` is the one that follows them."""

    row: int
    first: int
    last: int
    steps: int

    def __str__(self) -> str:
        if self.first == self.last:
            return f"Step {self.first:,} is missing: it could not be written to the log."
        return (
            f"{self.steps:,} steps from {self.first:,} to {self.last:,} are missing: "
            "they could not be written to the log."
        )


class Counts(NamedTuple):
    """How much the other files should hold. It is overwritten in place, which takes no room."""

    rows: int
    alerts: int
    gap: Gap | None  # The latest, until there is room for it in the header.

    def to_bytes(self) -> bytes:
        data = _COUNTS.pack(self.rows, self.alerts, *(self.gap or (0, 0, 0, 0)))
        return data + zlib.crc32(data).to_bytes(4, "little")


def read_counts(folder: Path) -> Counts | None:
    """Return None if the file is absent or damaged."""
    for _ in range(3):  # A read can cross the writer's update.
        data = path.read_bytes() if (path := folder / COUNTS_FILE).exists() else b""
        if len(data) >= _COUNTS.size + 4 and is_intact(memoryview(data)):
            rows, alerts, *gap = _COUNTS.unpack_from(data)
            return Counts(rows, alerts, Gap(*gap) if gap[-1] else None)
    return None


class Span(NamedTuple):
    """Neighbouring rows of steps.bin that have the same layers."""

    first_row: int
    rows: int
    offset: int
    row_type: np.dtype[np.void]

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_type.itemsize


@dataclass
class Header:
    """The content of run.json. What is at its default is left out.

    Attributes:
        changed: The layers that came or went during the run.
        widths: For each time that layers were added, the row and how many there were before it.
        restarts: The row and the step at which each later run began without a saved state.
        uncounted_rows: How many rows an early release wrote, which recorded no gaps.
        lost_counts: Whether a writer found counts.bin unreadable, and had to count afresh.
    """

    names: list[str]
    changed: list[str] = field(default_factory=list)
    widths: list[tuple[int, int]] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    restarts: list[tuple[int, int]] = field(default_factory=list)
    uncounted_rows: int = 0
    lost_counts: bool = False
    has_checksum: bool = True
    is_damaged: bool = False

    def to_text(self) -> str:
        header = {"format": FORMAT_NAME, "format_version": FORMAT_VERSION, "fields": FIELDS}
        keys = "names", "changed", "widths", "gaps", "restarts", "uncounted_rows", "lost_counts"
        header |= {key: getattr(self, key) for key in keys if getattr(self, key)}
        return json.dumps(with_checksum(header), indent=1)

    def spans(self, size: int) -> list[Span]:
        """Return the whole rows in a steps.bin of this size."""
        spans, row, offset = [], 0, 0
        for end, width in [*self.widths, (size, len(self.names))]:
            kind = row_type(width)
            rows = min(end - row, (size - offset) // kind.itemsize)
            spans.append(Span(row, rows, offset, kind))
            row, offset = row + rows, spans[-1].end
            if row < end:
                break
        return spans


def read_header(folder: Path) -> Header:
    """Raises ValueError if the folder has no header that can be read."""
    path = folder / HEADER_FILE
    if not path.is_file():
        raise ValueError(f"{folder} is not a monitor's log_dir: there is no {path}")
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT_NAME:
        raise ValueError(f"{path} is not the header of a gradkeel run log")
    if (version := saved.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version!r}, and this gradkeel reads version "
            f"{FORMAT_VERSION}: upgrade gradkeel to open it"
        )
    names = saved.get("names")
    has_names = isinstance(names, list) and names and all(isinstance(x, str) for x in names)
    if not (has_names and saved.get("fields") == list(FIELDS)):
        raise ValueError(f"{path} is damaged: its names or fields are not those of a run log")
    try:
        header = Header(
            saved["names"],
            changed=list(map(str, saved.get("changed", ()))),
            widths=sorted((int(row), int(width)) for row, width in saved.get("widths", ())),
            gaps=[Gap(*map(int, gap)) for gap in saved.get("gaps", ())],
            restarts=[(int(row), int(step)) for row, step in saved.get("restarts", ())],
            uncounted_rows=int(saved.get("uncounted_rows", 0)),
            lost_counts=bool(saved.get("lost_counts")),
            has_checksum="checksum" in saved,
            is_damaged=fails_checksum(saved),
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not all(row >= 0 and 0 < width <= len(header.names) for row, width in header.widths):
        raise ValueError(f"{path} is damaged: its widths do not fit its names")
    return header
