"""Following a log that is being written, at a cost that does not grow with the run."""

import contextlib
import fcntl
import json
import os
from collections import deque
from pathlib import Path

import numpy as np

from gradkeel._errors import reading_saved_data
from gradkeel.monitor._arrays import Columns
from gradkeel.monitor._results import FIELDS, Alert, Step, read_alert
from gradkeel.monitor.log import format as log_format
from gradkeel.monitor.log.format import ALERTS_FILE, HEADER_FILE, SCALARS_FILE, STEPS_FILE
from gradkeel.monitor.log.lock import LOCK_FILE
from gradkeel.monitor.log.scalars import read_line

_KEPT_STEPS, _KEPT_ALERTS = 200, 1000
# No more than this is read of the end of a file, at a time.
_MAX_BYTES = 4 << 20


def written_since(folder: Path, time: float) -> bool:
    """Whether a folder has a log that was begun, or got a new header, at that time or later."""
    return (header := folder / HEADER_FILE).exists() and header.stat().st_mtime >= time


class Tail:
    """The end of a log.

    Attributes:
        last: The last whole step, with the recent alerts, or None before the first.
        recent: The step, the time and the scalars of the steps up to it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.last: Step | None = None
        self.recent: deque[tuple[int, float, dict[str, float]]] = deque(maxlen=_KEPT_STEPS)
        self._alerts: deque[Alert] = deque(maxlen=_KEPT_ALERTS)
        self._ends: dict[str, tuple[int, int]] = {}

    def has_writer(self) -> bool:
        try:
            with (self._folder / LOCK_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @reading_saved_data()
    def refresh(self) -> None:
        """Read what is new. Raises FormatError if the folder's log is too new or unreadable."""
        if not (self._folder / HEADER_FILE).exists():
            return
        size, header = (
            log_format.size_of(self._folder / STEPS_FILE),
            log_format.read_header(self._folder),
        )
        for line in filter(None, map(read_line, self._new_lines(SCALARS_FILE))):
            if self.recent and line.step <= self.recent[-1][0]:  # A resume, or a new run.
                self.recent.clear()
            self.recent.append((line.step, line.time, line.values))
        for text in self._new_lines(ALERTS_FILE):
            with contextlib.suppress(ValueError):
                self._alerts.append(read_alert(json.loads(text), header.names))
        span = next((span for span in header.spans(size)[::-1] if span.rows), None)
        row = span and span.read(self._folder / STEPS_FILE, span.rows - 1, 1)
        if span is None or row is None or not log_format.is_intact(row.view(np.uint8).data):
            return
        step, time, values = int(row["step"][0]), float(row["time"][0]), row["values"][0]
        columns: Columns = dict.fromkeys(FIELDS, np.full(values.shape[1], np.nan))
        columns.update(zip(span.fields, values, strict=True))
        scalars = next((x for number, _, x in reversed(self.recent) if number == step), {})
        if self.last and step < self.last.number:  # What came after it will be run again.
            kept = [x for x in self._alerts if x.step <= step]
            self._alerts = deque(kept, _KEPT_ALERTS)
        names = header.names[: values.shape[1]]
        self.last = Step(step, time, names, columns, scalars, list(self._alerts))

    def _new_lines(self, name: str) -> list[bytes]:
        try:
            file = (self._folder / name).open("rb")
        except FileNotFoundError:
            return []
        with file:
            status = os.fstat(file.fileno())
            inode, end = self._ends.get(name, (status.st_ino, 0))
            if inode != status.st_ino or end > status.st_size:  # A new run has taken the folder.
                end = 0
                (self._alerts if name == ALERTS_FILE else self.recent).clear()
            start = file.seek(max(end, status.st_size - _MAX_BYTES))
            text = file.read(_MAX_BYTES)
        self._ends[name] = status.st_ino, start + text.rfind(b"\n") + 1
        return text.split(b"\n")[:-1]
