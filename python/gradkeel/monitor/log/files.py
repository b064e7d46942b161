"""A run log's files as its writer holds them: opened, repaired, and appended to whole or not."""

import contextlib
import errno
import io
import itertools
import json
import os
import struct
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradkeel._errors import reading_saved_data
from gradkeel._files import replacing
from gradkeel._results import spell_nonfinite
from gradkeel.monitor._names import describe_misfit, match_names
from gradkeel.monitor._results import FIELDS, Alert, rename_layers
from gradkeel.monitor.incidents.files import INCIDENTS_FOLDER
from gradkeel.monitor.log import format as log_format
from gradkeel.monitor.log.format import (
    ALERTS_FILE,
    COUNTS_FILE,
    HEADER_FILE,
    MAX_BYTES,
    SCALARS_FILE,
    STEPS_FILE,
    Counts,
    Header,
)
from gradkeel.monitor.log.lock import LogLock
from gradkeel.monitor.log.scalars import to_line, whole_lines_end


class LogFiles:
    """To open them, call ``inspect`` and then ``start``. Any method may raise OSError.

    Attributes:
        rows: How many whole ones steps.bin has.
        error: The latest fault, for the writer's warning.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.lock = folder, LogLock(folder)
        self.rows = 0
        self.error: BaseException | None = None
        self._files: dict[str, io.FileIO] = {}
        self._sizes: dict[str, int] = {}

    def attempt(self, write: Callable[[], None]) -> bool:
        """Return whether a write succeeded. If not, the next one may open the files again."""
        try:
            write()
        except (OSError, ValueError) as error:
            self.error = error
            if not is_disk_full(error):
                self.close()  # A network file system's handles can go stale.
            if isinstance(error, ValueError):  # The folder no longer holds this writer's log.
                self.lock.release()
            return False
        return True

    def is_as_left(self, name: str) -> bool:
        """Whether a file is open, and still ends with this writer's last whole write."""
        if not (name in self._files and self.lock.is_held):
            return False
        status = os.fstat(self._files[name].fileno())
        if not status.st_nlink:
            self.error = FileNotFoundError("the log was deleted, so a new one will be started")
        return status.st_nlink > 0 and status.st_size == self._sizes[name]

    def inspect(self, names: tuple[str, ...], changed: Collection[str]) -> tuple[int, int]:
        """Take the lock and find the files' ends. Return the last step and the count of alerts.

        Raises:
            ValueError: The log is damaged, is of other layers, or has another writer.
        """
        self.close()
        if not self.lock.why_lost:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._read_header(names, changed)  # A refused log must stay with the monitor it has.
        self.lock.acquire()
        self.header = self._read_header(names, changed)
        steps = self.folder / STEPS_FILE
        spans = self.header.spans(log_format.size_of(steps))
        lines = log_format.bytes_of(self.folder / ALERTS_FILE)
        self.rows = spans[-1].first_row + spans[-1].rows
        self._sizes = {STEPS_FILE: spans[-1].end, ALERTS_FILE: lines.rfind(b"\n") + 1}
        self._sizes[SCALARS_FILE] = whole_lines_end(self.folder / SCALARS_FILE)
        newest_first = (x.read(steps, row, 1) for x in spans[::-1] for row in range(x.rows)[::-1])
        intact = (row for row in newest_first if log_format.is_intact(row.view(np.uint8).data))
        return next((int(row["step"][0]) for row in intact), -1), lines.count(b"\n")

    def start(self, header: Header, names: tuple[str, ...], changed: Collection[str]) -> None:
        """Give each field and layer a place in the log, which keeps its own order and spelling."""
        spelling = dict(zip(match_names(header.names, names), header.names, strict=True))
        self._spelling = {name: name for name in names} | spelling
        own_names = [self._spelling[name] for name in names]
        header = header.extended(self.rows, own_names, [self._spelling[x] for x in changed])
        row = np.zeros(1, log_format.row_type(len(header.fields), len(header.names)))
        self._row, self._values = row.view(np.uint8).data, row["values"][0]
        self._values[:] = np.nan
        columns = {name: index for index, name in enumerate(header.names)}
        places = np.ix_([header.fields.index(x) for x in FIELDS], [columns[x] for x in own_names])
        is_in_order = (header.fields, header.names) == (FIELDS, tuple(own_names))
        self._places = slice(None) if is_in_order else places  # A slice is faster.
        if not header.has_checksum or header != self.header:
            self.write_header(header)
        for name in (ALERTS_FILE, SCALARS_FILE, STEPS_FILE):
            (file := io.FileIO(self.folder / name, "a")).truncate(self._sizes[name])
            self._files[name] = file

    def write_row(
        self, step: int, timestamp: float, values: NDArray[np.float32], scalars: Mapping[str, float]
    ) -> None:
        # First, because readers pass over a line whose row is not there.
        self._append(SCALARS_FILE, to_line(step, timestamp, scalars))
        struct.pack_into("<qd", self._row, 0, step, timestamp)
        self._values[self._places] = values
        self._row[-4:] = log_format.checksum(self._row).to_bytes(4, "little")
        self._append(STEPS_FILE, self._row)
        self.rows += 1

    def write_alert(self, row: int, alert: Alert) -> None:
        record = spell_nonfinite(vars(rename_layers(alert, self._spelling))) | {"row": row}
        self._append(ALERTS_FILE, f"{json.dumps(log_format.with_checksum(record))}\n".encode())

    def write_header(self, header: Header) -> None:
        _check_limit(HEADER_FILE, len(text := header.to_text()))
        with replacing(self.folder / HEADER_FILE) as file:
            file.write(text)
        self.header = header

    def write_counts(self, counts: Counts) -> None:
        if COUNTS_FILE not in self._files:
            descriptor = os.open(self.folder / COUNTS_FILE, os.O_WRONLY | os.O_CREAT, 0o666)
            self._files[COUNTS_FILE] = io.FileIO(descriptor, "w")
        data = counts.to_bytes()
        if os.pwrite(self._files[COUNTS_FILE].fileno(), data, 0) < len(data):
            raise OSError(errno.ENOSPC, f"there is no room for {COUNTS_FILE}")

    def void_counts(self) -> None:
        """Tell readers not to trust the log's end. Even a full disk allows this."""
        with contextlib.suppress(OSError):
            os.truncate(self.folder / COUNTS_FILE, 0)

    def move_aside(self) -> Path:
        self.close()
        return _move_aside(self.folder)

    def close(self) -> None:
        """Close the files, but keep the lock."""
        while self._files:
            try:
                self._files.popitem()[1].close()
            except OSError as error:  # A network file system may report a failed write only now.
                self.error = error

    def _append(self, name: str, data: memoryview | bytes) -> None:
        _check_limit(name, self._sizes[name] + len(data))
        file, written = self._files[name], 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            file.truncate(self._sizes[name])
            raise
        self._sizes[name] += written

    @reading_saved_data()
    def _read_header(self, names: tuple[str, ...], changed: Collection[str]) -> Header:
        folder, remedy = self.folder, "use another log_dir"
        log_format.check_sizes(folder)
        if not (folder / HEADER_FILE).exists():
            if stray := [name for name in (STEPS_FILE, ALERTS_FILE) if (folder / name).exists()]:
                raise ValueError(f"{folder} has {stray[0]} but no {HEADER_FILE}: {remedy}")
            return Header(FIELDS, names, has_checksum=False)
        header = log_format.read_header(folder)
        if header.is_damaged:
            raise ValueError(f"{folder / HEADER_FILE} is damaged: {remedy}")
        changed = {*match_names(header.changed, names), *changed}
        if difference := describe_misfit(match_names(header.names, names), names, changed):
            raise ValueError(
                f"the log in {folder} is for other parameters ({difference}): {remedy}"
            )
        return header


def make_way(folder: Path) -> Path | None:
    """Move any log out of the way of a new run. Raises ValueError if it is still being written."""
    if not (folder / HEADER_FILE).exists():
        return None
    (lock := LogLock(folder)).acquire()
    try:
        return _move_aside(folder)
    finally:
        lock.release()


def _move_aside(folder: Path) -> Path:
    """Move the log into a new folder within its own, and return that."""
    folders = (folder / f"earlier-{number}" for number in itertools.count(1))
    aside = next(each for each in folders if not each.exists())
    aside.mkdir()
    for name in (INCIDENTS_FOLDER, *reversed(MAX_BYTES)):
        with contextlib.suppress(FileNotFoundError):
            (folder / name).rename(aside / name)
    return aside


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _check_limit(name: str, size: int) -> None:
    if size > MAX_BYTES[name]:
        raise OSError(errno.EFBIG, f"{name} has reached its limit of {MAX_BYTES[name] >> 20:,} MiB")
