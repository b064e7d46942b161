"""Appending to a run log. Every step goes to the operating system at once, so a kill loses none."""

import contextlib
import errno
import fcntl
import io
import json
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradkeel._errors import reading_saved_data, warn
from gradkeel._files import replacing
from gradkeel._results import spell_nonfinite
from gradkeel.monitor import _log_format as log_format
from gradkeel.monitor._log_format import ALERTS_FILE, HEADER_FILE, MAX_BYTES, STEPS_FILE
from gradkeel.monitor._results import Alert
from gradkeel.monitor._saved_state import describe_difference

_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

# A file lock does not keep out this process, as when a notebook's cell is run again.
_writers: "weakref.WeakValueDictionary[Path, LogWriter]" = weakref.WeakValueDictionary()


class LogWriter:
    """A write that fails gives one warning and a gap in the log, and is tried again next step."""

    def __init__(self, folder: Path, names: tuple[str, ...]) -> None:
        self._folder, self._names = folder, names
        self._row = np.zeros(1, log_format.row_type(len(names)))
        self._files: dict[str, io.FileIO] = {}
        self._sizes: dict[str, int] = {}
        self._has_warned = self._is_replaced = False
        self.last_step = -1
        try:
            self._open()
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            self._report(error)

    def append(
        self, step: int, timestamp: float, values: NDArray[np.float32], alerts: Sequence[Alert]
    ) -> None:
        row, data = self._row, self._row.view(np.uint8).data
        row["step"], row["time"], row["values"] = step, timestamp, values
        row["checksum"] = log_format.checksum(data)
        try:
            if self._is_replaced:
                raise ValueError("a newer monitor has taken the folder over")
            if self._files and not os.fstat(self._files[STEPS_FILE].fileno()).st_nlink:
                self.close()
                self._report(FileNotFoundError("it was deleted, and will be started again"))
            if not self._files:
                self._open()
            index = self._sizes[STEPS_FILE] // len(data)
            self._write(STEPS_FILE, data)
            if alerts:
                records = (spell_nonfinite(vars(alert)) | {"row": index} for alert in alerts)
                self._write(ALERTS_FILE, "".join(f"{json.dumps(x)}\n" for x in records).encode())
        except (OSError, ValueError) as error:
            self._report(error)

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()

    @reading_saved_data()
    def _check_folder(self) -> None:
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / HEADER_FILE).exists():
            if stray := [name for name in (STEPS_FILE, ALERTS_FILE) if (folder / name).exists()]:
                raise ValueError(
                    f"{folder} has {stray[0]} but no {HEADER_FILE}: use another log_dir"
                )
            with replacing(folder / HEADER_FILE) as file:
                file.write(log_format.header_text(self._names))
        if difference := describe_difference(log_format.read_names(folder), self._names):
            raise ValueError(
                f"the log in {folder} is of other layers ({difference}): use another log_dir"
            )
        for name in (STEPS_FILE, ALERTS_FILE):
            log_format.check_size(folder / name)

    def _open(self) -> None:
        self._check_folder()
        folder = self._folder
        if (earlier := _writers.get(folder.resolve(), self)) is not self:
            earlier._is_replaced = True
            earlier.close()
        _writers[folder.resolve()] = self
        try:
            for name in (".lock", STEPS_FILE, ALERTS_FILE):
                self._files[name] = io.FileIO(folder / name, "a+")
            self._lock()
            self._cut_torn_tails()
        except BaseException:
            self.close()
            raise

    def _lock(self) -> None:
        # Unlike flock(), this does not stay held by a data loader's forked workers.
        try:
            fcntl.lockf(self._files[".lock"], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Some file systems have no locks.
                message = f"another process is writing to {self._folder}: use another log_dir"
                raise ValueError(message) from None

    def _cut_torn_tails(self) -> None:
        steps, alerts = self._files[STEPS_FILE], self._files[ALERTS_FILE]
        row_bytes, size = self._row.nbytes, steps.seek(0, os.SEEK_END)
        self._sizes = {STEPS_FILE: size - size % row_bytes, ALERTS_FILE: 0}
        for start in range(self._sizes[STEPS_FILE] - row_bytes, -1, -row_bytes):
            if log_format.is_intact(row := memoryview(os.pread(steps.fileno(), row_bytes, start))):
                self.last_step = int.from_bytes(row[:8], "little", signed=True)
                break
        if alerts.seek(0, os.SEEK_END):
            with mmap.mmap(alerts.fileno(), 0, access=mmap.ACCESS_READ) as text:
                self._sizes[ALERTS_FILE] = text.rfind(b"\n") + 1
        for name, whole_size in self._sizes.items():
            self._files[name].truncate(whole_size)

    def _write(self, name: str, data: memoryview | bytes) -> None:
        file, start = self._files[name], self._sizes[name]
        if start + len(data) > MAX_BYTES[name]:
            raise OSError(
                errno.EFBIG, f"{name} has reached its limit of {MAX_BYTES[name] >> 20:,} MiB"
            )
        written = 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except BaseException:
            # Reopening cuts off the part that was written, and does not write until it has.
            self.close()
            raise
        self._sizes[name] += written

    def _report(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"cannot write the run log in {self._folder} ({error}). Training and alerts go on, "
                "and the log lacks the steps that cannot be written"
            )
