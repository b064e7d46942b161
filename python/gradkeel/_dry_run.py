"""Tells the optimizer and the monitor that a tool is running user code that it will undo."""

import contextlib
import threading
from collections.abc import Iterator


class _ThreadState(threading.local):
    is_dry_run = False


_state = _ThreadState()


def is_dry_run() -> bool:
    """Whether what this thread does now will be undone, and so must not be counted or logged."""
    return _state.is_dry_run


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Make ``is_dry_run()`` true in this thread for the length of the block."""
    before, _state.is_dry_run = _state.is_dry_run, True
    try:
        yield
    finally:
        _state.is_dry_run = before
