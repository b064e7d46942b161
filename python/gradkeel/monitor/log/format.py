"""The files of a run log. docs/run-log.md describes them."""

import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gradkeel._formats import Migration, migrate
from gradkeel.monitor._results import FIELDS, FIRST_FIELDS

_FORMAT_NAME = "gradkeel run log"
_MIGRATIONS: list[Migration] = []

HEADER_FILE, STEPS_FILE, ALERTS_FILE = "run.json", "steps.bin", "alerts.jsonl"
COUNTS_FILE, SCALARS_FILE = "counts.bin", "scalars.jsonl"
MAX_BYTES = {
    HEADER_FILE: 16 << 20,
    STEPS_FILE: 64 << 30,
    ALERTS_FILE: 256 << 20,
    COUNTS_FILE: 1 << 20,
    SCALARS_FILE: 16 << 30,
}
LOG_FILES = tuple(MAX_BYTES)
_COUNTS = struct.Struct("<6q")


def row_type(fields: int, layers: int) -> np.dtype[np.void]:
    values = "<f4", (fields, layers)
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


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def bytes_of(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def check_sizes(folder: Path) -> None:
    for name, limit in MAX_BYTES.items():
        if size_of(path := folder / name) > limit:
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
        data = bytes_of(folder / COUNTS_FILE)
        if len(data) >= _COUNTS.size + 4 and is_intact(memoryview(data)):
            rows, alerts, *gap = _COUNTS.unpack_from(data)
            return Counts(rows, alerts, Gap(*gap) if gap[-1] else None)
    return None


class Span(NamedTuple):
    """Neighbouring rows of steps.bin that have the same fields and layers."""

    first_row: int
    rows: int
    offset: int
    fields: tuple[str, ...]
    row_type: np.dtype[np.void]

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_type.itemsize

    def read(self, path: Path, start: int, count: int) -> NDArray[np.void]:
        offset = self.offset + start * self.row_type.itemsize
        if len(rows := np.fromfile(path, self.row_type, count, offset=offset)) < count:
            raise ValueError(f"{path} has shrunk since it was opened")
        return rows


class Header(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of run.json. Fields and layers are only ever added, at the end.

    Attributes:
        changed: The layers that came or went during the run.
        widths: For each time that layers were added, the row and how many there were before it.
        field_counts: The same, for each time that a later release added fields.
        restarts: The row and the step at which each later run began without a saved state.
        uncounted_rows: How many rows an early release wrote, which recorded no gaps.
        lost_counts: Whether a writer found counts.bin unreadable, and had to count afresh.
        has_checksum: This and ``is_damaged`` are what a reader found. They are not saved.
    """

    fields: tuple[str, ...]
    names: tuple[str, ...]
    changed: tuple[str, ...] = ()
    widths: tuple[tuple[int, int], ...] = ()
    field_counts: tuple[tuple[int, int], ...] = ()
    gaps: tuple[Gap, ...] = ()
    restarts: tuple[tuple[int, int], ...] = ()
    uncounted_rows: int = 0
    lost_counts: bool = False
    has_checksum: bool = True
    is_damaged: bool = False

    def fault(self) -> str | None:
        """Say why a header that was read cannot be right, or return None."""
        # The releases that wrote no checksum knew no other fields, so another is a garbled name.
        is_garbled = not self.has_checksum and not set(self.fields) <= set(FIRST_FIELDS)
        if is_garbled or not (self.names and 0 < len(self.fields) == len(set(self.fields))):
            return "its names or fields are not those of a run log"
        for counts, labels in ((self.widths, self.names), (self.field_counts, self.fields)):
            if not all(row >= 0 and 0 < count <= len(labels) for row, count in counts):
                return "its widths do not fit its names or fields"
        return None

    def to_text(self) -> str:
        header = {"format": _FORMAT_NAME, "format_version": len(_MIGRATIONS) + 1}
        header |= msgspec.to_builtins(msgspec.structs.replace(self, has_checksum=True))
        return json.dumps(with_checksum(header), indent=1)

    def extended(self, row: int, names: Iterable[str], changed: Iterable[str]) -> "Header":
        """Return the header of a log that has all FIELDS and these layers from this row on."""
        fields, field_counts = _extend(self.fields, self.field_counts, row, FIELDS)
        names, widths = _extend(self.names, self.widths, row, names)
        changed = tuple(sorted({*self.changed, *changed}))
        return msgspec.structs.replace(
            self,
            fields=fields,
            field_counts=field_counts,
            names=names,
            widths=widths,
            changed=changed,
        )

    def spans(self, size: int) -> list[Span]:
        """Return the whole rows in a steps.bin of this size."""
        spans, row, offset = [], 0, 0
        for end in sorted({size, *(row for row, _ in (*self.widths, *self.field_counts))}):
            fields = self.fields[: _count_before(end, self.field_counts)]
            kind = row_type(len(fields), len(self.names[: _count_before(end, self.widths)]))
            rows = min(end - row, (size - offset) // kind.itemsize)
            spans.append(Span(row, rows, offset, fields, kind))
            row, offset = row + rows, spans[-1].end
            if row < end:
                break
        return spans


def _extend(
    labels: tuple[str, ...], counts: Iterable[tuple[int, int]], row: int, wanted: Iterable[str]
) -> tuple[tuple[str, ...], tuple[tuple[int, int], ...]]:
    """Return fields or layers with the missing ones added at a row, and their earlier counts."""
    # After a truncation, rows that the header lists as narrow are no longer there.
    counts = tuple((min(earlier, row), count) for earlier, count in counts)
    extended = tuple(dict.fromkeys([*labels, *wanted]))
    return extended, (*counts, (row, len(labels))) if len(extended) > len(labels) else counts


def _count_before(row: int, counts: Sequence[tuple[int, int]]) -> int | None:
    """Return how many fields or layers the rows just before this one have, or None for all."""
    return min((count for end, count in counts if end >= row), default=None)


def read_header(folder: Path) -> Header:
    """Raises ValueError if the folder has no header that can be read."""
    path = folder / HEADER_FILE
    if not path.is_file():
        raise ValueError(f"{folder} is not a monitor's log_dir: there is no {path}")
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT_NAME:
        raise ValueError(f"{path} is not the header of a gradkeel run log")
    found = {"has_checksum": "checksum" in saved, "is_damaged": fails_checksum(saved)}
    saved = migrate(saved, saved.get("format_version"), _MIGRATIONS, f"log in {folder}")
    try:
        header = msgspec.convert(saved | found, Header)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if fault := header.fault():
        raise ValueError(f"{path} is damaged: {fault}")
    return header
