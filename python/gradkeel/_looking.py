"""Tells the optimizer and the monitor that a tool is running user code that it will undo."""

import contextlib
import threading
from collections.abc import Iterator


class _ThreadState(threading.local):
    is_looking = False


_state = _ThreadState()


def is_looking() -> bool:
    """Whether what this thread does now will be undone, and so must not be counted or logged."""
    return _state.is_looking


@contextlib.contextmanager
def looking() -> Iterator[None]:
    """Make ``is_looking()`` true in this thread for the length of the block."""
    before, _state.is_looking = _state.is_looking, True
    try:
        yield
    finally:
        _state.is_looking = before
