"""Appending to a run log. Every step goes to the operating system at once, so a kill loses none."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gradkeel._errors import warn
from gradkeel.monitor._results import Alert
from gradkeel.monitor.log.files import LogFiles, is_disk_full
from gradkeel.monitor.log.format import (
    ALERTS_FILE,
    SCALARS_FILE,
    STEPS_FILE,
    Counts,
    Gap,
    read_counts,
)

_MAX_HELD_ALERTS = 10_000


class LogWriter:
    """A write that fails gives one warning. Its step becomes a gap, and its alerts wait for room.

    Attributes:
        last_step: The last that the log had seen when it was opened, or -1.
        unsaved_gap: The latest gap, while the header does not have it.
        held_alerts: Those not yet written, each with the last row before it.
    """

    def __init__(self, folder: Path, names: tuple[str, ...]) -> None:
        self._files, self._names = LogFiles(folder), names
        self._changed: Collection[str] = ()
        # How many rows and alerts the log should have.
        self._rows_due = self._alerts_due = 0
        self.unsaved_gap: Gap | None = None
        self._inherited_gap: Gap | None = None
        self._earlier_gaps: list[Gap] = []
        self._restart: int | None = None
        self._has_warned = self._has_begun = self._is_resumed = self._is_closed = False
        self.held_alerts: deque[tuple[int, Alert]] = deque()
        self.last_step = -1
        try:
            self._open()
        except BaseException as error:
            self._files.close()
            if not is_disk_full(error):
                self._files.lock.release()
                raise
            self._files.error = error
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
            self._files.attempt(self._open)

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
        aside = self._files.move_aside()
        self._rows_due, self._alerts_due, self.unsaved_gap, self.last_step = 0, 0, None, -1
        self._files.attempt(self._open)
        warn(f"{self._files.folder} held the log of an earlier run, which is now in {aside}")

    def append(
        self,
        step: int,
        timestamp: float,
        values: NDArray[np.float32],
        scalars: Mapping[str, float],
        alerts: Sequence[Alert],
    ) -> None:
        """Write a step's values, by field and layer, its scalars and its alerts."""
        is_restart = not (self._has_begun or self._is_resumed) and self.last_step >= 0
        self._has_begun = True
        if is_restart:
            self._restart = step
        is_written = self._files.attempt(lambda: self._write_row(step, timestamp, values, scalars))
        if not is_written:
            self._add_gap(step, step, 1)
        if alerts:
            room = _MAX_HELD_ALERTS - len(self.held_alerts)
            self.held_alerts.extend((self._files.rows - 1, alert) for alert in alerts[:room])
            self._alerts_due += len(alerts)
        self._catch_up(has_room=is_written)
        if is_restart:
            warn(
                f"{self._files.folder} has the log of an earlier run, so this run continues it: "
                f"this run's step 0 is numbered {step:,}. To count from 0, use another log_dir. To "
                "resume, call the monitor's load_state_dict() before the first step"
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
            self._files.close()
            self._files.lock.release()
        self._warn_of_failure()

    def _open(self) -> None:
        """Open the log and repair it, and take on what an earlier writer left unsaved."""
        files = self._files
        last_step, alert_lines = files.inspect(self._names, self._changed)
        header, self.last_step = files.header, max(self.last_step, last_step)
        counts = read_counts(files.folder) if header.has_checksum else None
        if not header.has_checksum:
            header = replace(header, uncounted_rows=files.rows)
        elif not counts and not self._has_begun:
            header = replace(header, lost_counts=True)
        counts = counts or Counts(0, 0, None)
        if not self._has_begun:
            if not self.unsaved_gap:
                self.unsaved_gap = self._inherited_gap = counts.gap
            gaps = [*header.gaps, *filter(None, [self.unsaved_gap])]
            self.last_step = max([self.last_step, *(x.last for x in gaps if x.row >= files.rows)])
        self._rows_due = max(self._rows_due, counts.rows, files.rows)
        self._alerts_due = max(self._alerts_due, counts.alerts, alert_lines)
        self._write_counts()
        files.start(header, self._names, self._changed)

    def _repair(self, name: str) -> None:
        if not self._files.is_as_left(name):
            self._open()

    def _catch_up(self, *, has_room: bool) -> None:
        files = self._files
        if self.held_alerts:
            files.attempt(self._write_alerts)
        if has_room and (self.unsaved_gap or self._restart is not None):
            files.attempt(self._write_events)
        if files.lock.is_held and not files.attempt(self._write_counts):
            files.void_counts()

    def _add_gap(self, first: int, last: int, steps: int) -> None:
        if gap := self.unsaved_gap:
            first, last, steps = min(first, gap.first), max(last, gap.last), steps + gap.steps
        self.unsaved_gap = Gap(self._files.rows, first, last, min(steps, last - first + 1))

    def _write_row(
        self, step: int, timestamp: float, values: NDArray[np.float32], scalars: Mapping[str, float]
    ) -> None:
        self._repair(STEPS_FILE)
        self._repair(SCALARS_FILE)
        self._files.write_row(step, timestamp, values, scalars)
        self._rows_due += 1

    def _write_alerts(self) -> None:
        self._repair(ALERTS_FILE)
        while self.held_alerts:
            self._files.write_alert(*self.held_alerts[0])
            self.held_alerts.popleft()

    def _write_events(self) -> None:
        self._repair(STEPS_FILE)
        header, row = self._files.header, self._files.rows - 1
        if self.unsaved_gap:
            header = replace(header, gaps=(*header.gaps, self.unsaved_gap))
        if self._restart is not None:
            header = replace(header, restarts=(*header.restarts, (row, self._restart)))
        self._files.write_header(header)
        self._earlier_gaps, self.unsaved_gap, self._restart = self.gaps, None, None

    def _write_counts(self) -> None:
        self._files.write_counts(Counts(self._rows_due, self._alerts_due, self.unsaved_gap))

    def _warn_of_failure(self) -> None:
        if self._files.error and not self._has_warned:
            self._has_warned = True
            warn(
                f"cannot write the run log in {self._files.folder} ({self._files.error}). Training "
                "and alerts continue, but steps will be missing from the log until it can be "
                "written again"
            )
