"""Appending to a run log. Every step goes to the operating system at once, so a kill loses none."""

import contextlib
import copy
import errno
import io
import itertools
import json
import os
import struct
from collections import deque
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradkeel._errors import reading_saved_data, warn
from gradkeel._files import replacing
from gradkeel._results import spell_nonfinite
from gradkeel.monitor import _log_format as log_format
from gradkeel.monitor._log_format import (
    ALERTS_FILE,
    COUNTS_FILE,
    HEADER_FILE,
    MAX_BYTES,
    STEPS_FILE,
    Counts,
    Gap,
    Header,
)
from gradkeel.monitor._log_lock import LogLock
from gradkeel.monitor._names import describe_misfit, match_names, rename_layers
from gradkeel.monitor._results import Alert

_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_MAX_HELD_ALERTS = 10_000


class LogWriter:
    """A write that fails gives one warning. Its step becomes a gap, and its alerts wait for room.

    Attributes:
        last_step: The last that the log had seen when it was opened, or -1.
        unsaved_gap: The latest gap, while the header does not have it.
        held_alerts: Those not yet written, each with the last row before it.
    """

    def __init__(self, folder: Path, names: tuple[str, ...]) -> None:
        self._folder, self._names = folder, names
        self._changed: Collection[str] = ()
        self._lock = LogLock(folder)
        self._files: dict[str, io.FileIO] = {}
        self._sizes: dict[str, int] = {}
        self._header = Header(list(names))
        # The rows in the file, and how many rows and alerts the log should have.
        self._rows = self._rows_due = self._alerts_due = 0
        self.unsaved_gap: Gap | None = None
        self._inherited_gap: Gap | None = None
        self._earlier_gaps: list[Gap] = []
        self._restart: int | None = None
        self._error: Exception | None = None
        self._has_warned = self._has_begun = self._is_resumed = self._is_closed = False
        self.held_alerts: deque[tuple[int, Alert]] = deque()
        self.last_step = -1
        try:
            self._open()
        except BaseException as error:
            self._close_files()
            if not (isinstance(error, OSError) and error.errno in _DISK_FULL):
                self._lock.release()
                raise
            self._error = error
        self._warn_of_failure()

    @property
    def gaps(self) -> list[Gap]:
        """The steps that this writer could not write."""
        gaps = [*self._earlier_gaps, self.unsaved_gap]
        return [gap for gap in gaps if gap and gap != self._inherited_gap]

    def set_layers(self, names: tuple[str, ...], changed: Collection[str]) -> None:
        """From now on, values come for these layers."""
        self._names, self._changed = names, changed
        if not self._is_closed:
            self._close_files()
            self._attempt(self._open)

    def resume_after(self, step: int, frequency: int) -> None:
        """The run carries on from a checkpoint, which may be ahead of what the log has."""
        self._is_resumed = True
        if not self._has_begun and 0 <= self.last_step < step:
            self._add_gap(self.last_step + 1, step, -((self.last_step - step) // frequency))
            self.last_step = step

    def start_again(self) -> None:
        """Make way for a run whose steps must count from 0, and keep the earlier one."""
        if self.last_step < 0:
            return
        folders = (self._folder / f"earlier-{number}" for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        aside.mkdir()
        self._close_files()
        for name in reversed(MAX_BYTES):
            with contextlib.suppress(FileNotFoundError):
                (self._folder / name).rename(aside / name)
        self._rows_due, self._alerts_due, self.unsaved_gap, self.last_step = 0, 0, None, -1
        self._attempt(self._open)
        warn(f"{self._folder} had the log of an earlier run, which is now in {aside}")

    def append(
        self, step: int, timestamp: float, values: NDArray[np.float32], alerts: Sequence[Alert]
    ) -> None:
        is_restart = not (self._has_begun or self._is_resumed) and self.last_step >= 0
        self._has_begun = True
        if is_restart:
            self._restart = step
        is_written = self._attempt(lambda: self._write_row(step, timestamp, values))
        if not is_written:
            self._add_gap(step, step, 1)
        if alerts:
            room = _MAX_HELD_ALERTS - len(self.held_alerts)
            self.held_alerts.extend((self._rows - 1, alert) for alert in alerts[:room])
            self._alerts_due += len(alerts)
        self._catch_up(has_room=is_written)
        if is_restart:
            warn(
                f"{self._folder} has the log of an earlier run, so this run continues it: its "
                f"step 0 is numbered {step:,}. To count from 0, use another log_dir. To resume, "
                "call the monitor's load_state_dict() before the first step"
            )
        self._warn_of_failure()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            if self.unsaved_gap or self.held_alerts:
                self._catch_up(has_room=True)
        finally:
            self._close_files()
            self._lock.release()
        self._warn_of_failure()

    def _attempt(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except (OSError, ValueError) as error:
            self._error = error
            if getattr(error, "errno", None) not in _DISK_FULL:
                self._close_files()  # A network file system's handles can go stale.
            if isinstance(error, ValueError):  # The folder no longer holds this writer's log.
                self._lock.release()
            return False
        return True

    def _catch_up(self, *, has_room: bool) -> None:
        if self.held_alerts:
            self._attempt(self._write_alerts)
        if has_room and (self.unsaved_gap or self._restart is not None):
            self._attempt(self._write_events)
        if not self._lock.is_held:
            return
        if not self._attempt(self._write_counts):
            # Even a full disk allows this, and it tells readers not to trust the log's end.
            with contextlib.suppress(OSError):
                os.truncate(self._folder / COUNTS_FILE, 0)

    def _add_gap(self, first: int, last: int, steps: int) -> None:
        if gap := self.unsaved_gap:
            first, last, steps = min(first, gap.first), max(last, gap.last), steps + gap.steps
        self.unsaved_gap = Gap(self._rows, first, last, min(steps, last - first + 1))

    def _write_row(self, step: int, timestamp: float, values: NDArray[np.float32]) -> None:
        self._check_file(STEPS_FILE)
        data = self._row
        struct.pack_into("<qd", data, 0, step, timestamp)
        self._values[:, self._columns] = values
        data[-4:] = log_format.checksum(data).to_bytes(4, "little")
        self._write(STEPS_FILE, data)
        self._rows, self._rows_due = self._rows + 1, self._rows_due + 1

    def _write_alerts(self) -> None:
        self._check_file(ALERTS_FILE)
        while self.held_alerts:
            row, alert = self.held_alerts[0]
            record = spell_nonfinite(vars(rename_layers(alert, self._spelling))) | {"row": row}
            self._write(ALERTS_FILE, f"{json.dumps(log_format.with_checksum(record))}\n".encode())
            self.held_alerts.popleft()

    def _write_events(self) -> None:
        self._check_file(STEPS_FILE)
        header = copy.deepcopy(self._header)  # Ours must stay as the file is if the write fails.
        if self.unsaved_gap:
            header.gaps.append(self.unsaved_gap)
        if self._restart is not None:
            header.restarts.append((self._rows - 1, self._restart))
        self._write_header(header)
        self._earlier_gaps, self.unsaved_gap, self._restart = self.gaps, None, None

    def _write_header(self, header: Header) -> None:
        _check_limit(HEADER_FILE, len(text := header.to_text()))
        with replacing(self._folder / HEADER_FILE) as file:
            file.write(text)
        self._header = header

    def _write_counts(self) -> None:
        if COUNTS_FILE not in self._files:
            descriptor = os.open(self._folder / COUNTS_FILE, os.O_WRONLY | os.O_CREAT, 0o666)
            self._files[COUNTS_FILE] = io.FileIO(descriptor, "w")
        data = Counts(self._rows_due, self._alerts_due, self.unsaved_gap).to_bytes()
        if os.pwrite(self._files[COUNTS_FILE].fileno(), data, 0) < len(data):
            raise OSError(errno.ENOSPC, f"there is no room for {COUNTS_FILE}")

    def _write(self, name: str, data: memoryview | bytes) -> None:
        _check_limit(name, self._sizes[name] + len(data))
        file, written = self._files[name], 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            file.truncate(self._sizes[name])
            raise
        self._sizes[name] += written

    def _check_file(self, name: str) -> None:
        """Unless the file ends with this writer's last whole write, open it again and repair it."""
        if name in self._files and self._lock.is_held:
            status = os.fstat(self._files[name].fileno())
            if status.st_nlink and status.st_size == self._sizes[name]:
                return
            if not status.st_nlink:
                self._error = FileNotFoundError("it was deleted, and will be started again")
        self._close_files()
        self._open()

    @reading_saved_data()
    def _read_header(self) -> Header:
        folder = self._folder
        log_format.check_sizes(folder)
        if not (folder / HEADER_FILE).exists():
            if stray := [name for name in (STEPS_FILE, ALERTS_FILE) if (folder / name).exists()]:
                raise ValueError(
                    f"{folder} has {stray[0]} but no {HEADER_FILE}: use another log_dir"
                )
            return Header(list(self._names), has_checksum=False)
        header = log_format.read_header(folder)
        if header.is_damaged:
            raise ValueError(f"{folder / HEADER_FILE} is damaged: use another log_dir")
        saved = match_names(header.names, self._names)
        changed = {*match_names(header.changed, self._names), *self._changed}
        if difference := describe_misfit(saved, self._names, changed):
            raise ValueError(
                f"the log in {folder} is of other layers ({difference}): use another log_dir"
            )
        return header

    def _open(self) -> None:
        folder = self._folder
        if not self._lock.why_lost:
            folder.mkdir(parents=True, exist_ok=True)
            self._read_header()  # A log that is refused must stay with the monitor that has it.
        self._lock.acquire()
        self._header = header = self._read_header()
        counts = log_format.read_counts(folder) if header.has_checksum else None
        saved_text = header.to_text()
        alert_lines = self._find_ends()
        if not header.has_checksum:
            header.uncounted_rows = self._rows
        elif not counts and not self._has_begun:
            header.lost_counts = True
        counts = counts or Counts(0, 0, None)
        if not self._has_begun:
            if not self.unsaved_gap:
                self.unsaved_gap = self._inherited_gap = counts.gap
            gaps = [*header.gaps, *filter(None, [self.unsaved_gap])]
            self.last_step = max([self.last_step, *(x.last for x in gaps if x.row >= self._rows)])
        self._rows_due = max(self._rows_due, counts.rows, self._rows)
        self._alerts_due = max(self._alerts_due, counts.alerts, alert_lines)
        self._place_layers()

        self._write_counts()
        if not header.has_checksum or header.to_text() != saved_text:
            self._write_header(header)
        for name in (ALERTS_FILE, STEPS_FILE):
            (file := io.FileIO(folder / name, "a")).truncate(self._sizes[name])
            self._files[name] = file

    def _find_ends(self) -> int:
        """Find where the whole rows and lines end, and the last step. Return how many lines."""
        steps, alerts = self._folder / STEPS_FILE, self._folder / ALERTS_FILE
        spans = self._header.spans(steps.stat().st_size if steps.exists() else 0)
        text = alerts.read_bytes() if alerts.exists() else b""
        self._rows = spans[-1].first_row + spans[-1].rows
        self._sizes = {STEPS_FILE: spans[-1].end, ALERTS_FILE: text.rfind(b"\n") + 1}
        newest_first = (
            np.fromfile(steps, x.row_type, 1, offset=x.offset + index * x.row_type.itemsize)
            for x in reversed(spans)
            for index in reversed(range(x.rows))
        )
        for row in newest_first:
            if log_format.is_intact(row.view(np.uint8).data):
                self.last_step = max(self.last_step, int(row["step"][0]))
                break
        return text.count(b"\n")

    def _place_layers(self) -> None:
        """Give each layer its column in the log, which keeps its own order and spelling."""
        header, width = self._header, len(self._header.names)
        places = {name: index for index, name in enumerate(match_names(header.names, self._names))}
        for name in self._names:
            if name not in places:
                places[name] = len(header.names)
                header.names.append(name)
        # After a truncation, rows that the header lists as narrow are no longer there.
        header.widths = [(min(row, self._rows), earlier) for row, earlier in header.widths]
        if len(header.names) > width:
            header.widths.append((self._rows, width))
        self._spelling = {name: header.names[index] for name, index in places.items()}
        header.changed = sorted({*header.changed, *map(self._spelling.__getitem__, self._changed)})
        columns = [places[name] for name in self._names]
        is_in_order = columns == list(range(len(header.names)))
        self._columns = slice(None) if is_in_order else np.array(columns)  # A slice is faster.
        row = np.zeros(1, log_format.row_type(len(header.names)))
        self._row, self._values = row.view(np.uint8).data, row["values"][0]
        self._values[:] = np.nan

    def _close_files(self) -> None:
        while self._files:
            try:
                self._files.popitem()[1].close()
            except OSError as error:  # A network file system may report a failed write only now.
                self._error = error

    def _warn_of_failure(self) -> None:
        if self._error and not self._has_warned:
            self._has_warned = True
            warn(
                f"cannot write the run log in {self._folder} ({self._error}). Training and alerts "
                "go on, and the log lacks the steps that cannot be written"
            )


def _check_limit(name: str, size: int) -> None:
    if size > MAX_BYTES[name]:
        raise OSError(errno.EFBIG, f"{name} has reached its limit of {MAX_BYTES[name] >> 20:,} MiB")
