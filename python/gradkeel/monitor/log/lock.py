"""Keeping a log to one writer at a time."""

import contextlib
import fcntl
import io
import os
import weakref
from pathlib import Path

LOCK_FILE = ".lock"

_holders: "weakref.WeakValueDictionary[Path, LogLock]" = weakref.WeakValueDictionary()


class LogLock:
    """An flock(). A POSIX lock would end when this process closed any copy of the file.

    Attributes:
        why_lost: Why the lock is no longer its holder's, and must not be taken again.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: io.FileIO | None = None
        self.why_lost: str | None = None

    @property
    def is_held(self) -> bool:
        return self._file is not None

    def acquire(self) -> None:
        """Take the lock, or keep it. Raises ValueError if it is another's."""
        if self.why_lost:
            raise ValueError(self.why_lost)
        if self._file and os.fstat(self._file.fileno()).st_nlink:
            return
        self.release()
        # Within a process the newer monitor wins, as when a notebook's cell is run again.
        if (earlier := _holders.get(key := self._folder.resolve(), self)) is not self:
            earlier.why_lost = "a newer monitor is now writing to this log_dir"
            earlier.release()
        _holders[key] = self
        self._file = io.FileIO(self._folder / LOCK_FILE, "a+")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            message = f"another process is writing to {self._folder}: use another log_dir"
            raise ValueError(message) from None
        except OSError:
            pass  # Some file systems have no locks.

    def release(self) -> None:
        file, self._file = self._file, None
        if file:
            # Closing would not be enough while a child that has just been forked has a copy.
            with file, contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)

    def leave_to_parent(self) -> None:
        self.why_lost = "this is a forked process, and only its parent may write the log"
        file, self._file = self._file, None
        if file:
            file.close()  # Unlocking would unlock for the parent too.


def _leave_locks_to_the_parent() -> None:
    """A child, such as a DataLoader's worker, would otherwise hold them after its parent ends."""
    for lock in list(_holders.values()):
        lock.leave_to_parent()


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)
