"""Reading a run log, even one that is being written."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradkeel._errors import reading_saved_data
from gradkeel._files import PathLike, replacing
from gradkeel._results import Convertible, spell_nonfinite
from gradkeel.monitor import _log_format as log_format
from gradkeel.monitor._causes import KINDS
from gradkeel.monitor._log_format import ALERTS_FILE, FIELDS, STEPS_FILE
from gradkeel.monitor._results import Alert

_BYTES_AT_A_TIME = 16 << 20
_AFTER_ALL_STEPS = np.iinfo(np.int64).max


class RunLog(Convertible):
    """What a monitor had written to its ``log_dir`` by the time that this was made.

    ``log["norm"]``, like the other ``fields``, is a float32 array with a row for each step and a
    column for each layer. Steps that were run again after a resume appear once, as last run.

    Attributes:
        names: The layers.
        steps: The number of each step.
        times: When each was taken, in seconds since the epoch.
        alerts: All of them, in order.
        notes: What was torn or damaged, and so left out.

    Raises:
        FormatError: The folder has no log, or one that is too new, too large or unreadable.
    """

    __module__ = "gradkeel"

    fields = FIELDS

    @reading_saved_data()
    def __init__(self, log_dir: PathLike) -> None:
        self._folder = folder = Path(log_dir)
        self.names = log_format.read_names(folder)
        for name in (STEPS_FILE, ALERTS_FILE):
            log_format.check_size(folder / name)
        self.notes: list[str] = []
        self._type = log_format.row_type(len(self.names))
        # Read first: a writer adds a step's row before its alerts.
        alert_lines = path.read_bytes() if (path := folder / ALERTS_FILE).exists() else b""
        steps, times = self._scan()
        earliest_from = np.minimum.accumulate(np.append(steps, _AFTER_ALL_STEPS)[::-1])[::-1]
        self._is_kept = steps < earliest_from[1:]
        self.steps, self.times = steps[self._is_kept], times[self._is_kept]
        self.alerts = self._read_alerts(alert_lines, earliest_from)

    def __getitem__(self, field: str) -> NDArray[np.float32]:
        if field not in FIELDS:
            raise KeyError(f"{field!r} is not a field of the log, which has {', '.join(FIELDS)}")
        result = np.empty((len(self.steps), len(self.names)), np.float32)
        for index, (_, _, values) in enumerate(self._rows()):
            result[index] = values[FIELDS.index(field)]
        return result

    def __repr__(self) -> str:
        counts = (
            f"{len(self.steps):,} steps, {len(self.names):,} layers, {len(self.alerts):,} alerts"
        )
        return f"<RunLog {str(self._folder)!r}: {counts}>"

    def to_csv(self, path: PathLike) -> None:
        """Write a line for each step and layer. A name that could be a formula gets a ``'``."""
        names = [f"'{x}" if x.lstrip().startswith((*"=+-@",)) else x for x in self.names]
        with replacing(path) as file:
            writer = csv.writer(file)
            writer.writerow(("step", "time", "layer", *FIELDS))
            for step, time, values in self._rows():
                for name, row in zip(names, values.T.tolist(), strict=True):
                    writer.writerow((step, time, name, *(f"{value:.9g}" for value in row)))

    def to_dict(self) -> dict[str, Any]:
        """Return the whole log as plain data."""
        return self._head() | {"steps": list(self._records())}

    def _head(self) -> dict[str, Any]:
        alerts = [alert.to_dict() for alert in self.alerts]
        return {"names": self.names, "notes": self.notes, "alerts": alerts}

    def _records(self) -> Iterator[dict[str, Any]]:
        for step, time, values in self._rows():
            yield {"step": step, "time": time} | dict(zip(FIELDS, values.tolist(), strict=True))

    def _json_pieces(self) -> Iterator[str]:
        """The steps may not fit in memory."""
        yield f'{json.dumps(spell_nonfinite(self._head()))[:-1]}, "steps": ['
        for index, record in enumerate(self._records()):
            yield ("," if index else "") + "\n" + json.dumps(spell_nonfinite(record))
        yield "\n]}\n"

    def _rows(self) -> Iterator[tuple[int, float, NDArray[np.float32]]]:
        """Yield each step's number, time, and values by field and layer."""
        for start, block in self._blocks(len(self._is_kept)):
            for index in np.flatnonzero(self._is_kept[start : start + len(block)]):
                row = block[index]
                yield int(row["step"]), float(row["time"]), row["values"]

    def _blocks(self, rows: int) -> Iterator[tuple[int, NDArray[np.void]]]:
        size = max(_BYTES_AT_A_TIME // self._type.itemsize, 1)
        for start in range(0, rows, size):
            count, offset = min(size, rows - start), start * self._type.itemsize
            block = np.fromfile(self._folder / STEPS_FILE, self._type, count, offset=offset)
            if len(block) < count:
                raise ValueError(f"{self._folder / STEPS_FILE} has shrunk since it was opened")
            yield start, block

    def _scan(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return every row's step and time. A damaged row's step comes after all others."""
        path = self._folder / STEPS_FILE
        rows, torn_bytes = divmod(path.stat().st_size if path.exists() else 0, self._type.itemsize)
        steps, times = np.empty(rows, np.int64), np.empty(rows)
        for start, block in self._blocks(rows):
            raw = block.view(np.uint8).reshape(len(block), -1)
            is_intact = [log_format.is_intact(row.data) for row in raw]
            steps[start : start + len(block)] = np.where(is_intact, block["step"], _AFTER_ALL_STEPS)
            times[start : start + len(block)] = block["time"]
        if damaged := np.count_nonzero(steps == _AFTER_ALL_STEPS):
            self.notes.append(f"Skipped {damaged:,} damaged of {rows:,} steps in {STEPS_FILE}.")
        if torn_bytes:
            self.notes.append(f"Skipped a torn last step in {STEPS_FILE} ({torn_bytes:,} bytes).")
        return steps, times

    def _read_alerts(self, text: bytes, earliest_from: NDArray[np.int64]) -> list[Alert]:
        *lines, tail = text.split(b"\n")
        alerts, damaged, known = [], 0, frozenset(self.names)
        for line in filter(bytes.strip, lines):
            try:
                record = json.loads(line)
                alert, row = to_alert(record, known), max(int(record["row"]), 0)
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                damaged += 1
                continue
            if alert.step < earliest_from[min(row + 1, len(earliest_from) - 1)]:
                alerts.append(alert)
        if damaged:
            self.notes.append(
                f"Skipped {damaged:,} damaged of {len(lines):,} lines in {ALERTS_FILE}."
            )
        if tail.strip():
            self.notes.append(f"Skipped a torn last line in {ALERTS_FILE}.")
        return alerts


def to_alert(record: Any, names: frozenset[str]) -> Alert:
    """Return a saved alert. Raises ValueError, TypeError or KeyError if it is damaged."""
    layers = tuple(record["layers"])
    if record["kind"] not in KINDS or record["layer"] not in layers or not names.issuperset(layers):
        raise ValueError("an alert is of an unknown kind or layer")
    return Alert(
        kind=record["kind"],
        layer=record["layer"],
        step=int(np.int64(record["step"])),
        value=float(record["value"]),
        threshold=None if record["threshold"] is None else float(record["threshold"]),
        layers=layers,
        message=str(record["message"]),
        advice=str(record["advice"]),
        timestamp=float(record["timestamp"]),
    )
