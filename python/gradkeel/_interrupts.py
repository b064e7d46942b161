"""Holding Ctrl-C back during work that must not stop halfway."""

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Handlers for these signals often stop a run or save a checkpoint, as under a job scheduler.
STOP_SIGNALS = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2")
]


@contextlib.contextmanager
def deferring_interrupts(signals: Sequence[int] = (signal.SIGINT,)) -> Iterator[Callable[[], None]]:
    """Defer these signals' Python handlers to the end of the block. A second signal ends the wait.

    Yields:
        A function that runs the handler of a waiting signal now.
    """
    handlers: dict[int, Callable[..., Any]] = {}
    waiting: list[tuple[int, object]] = []

    def handle_waiting() -> None:
        if waiting:
            number, frame = waiting.pop()
            handlers[number](number, frame)

    def note(number: int, frame: object) -> None:
        handle_waiting()
        waiting.append((number, frame))

    def restore_handlers() -> None:
        for number, handler in reversed(handlers.items()):
            if _signal.getsignal(number) is note:
                _signal.signal(number, handler)

    # The signal module wraps these functions to return enums, which takes ten times as long.
    try:
        if threading.current_thread() is threading.main_thread():  # Only it runs handlers.
            for number in signals:
                if callable(handler := _signal.getsignal(number)):
                    handlers[number] = handler
                    _signal.signal(number, note)
        yield handle_waiting
    finally:
        try:
            restore_handlers()
        finally:
            restore_handlers()  # A restored handler may have interrupted the first call.
            handle_waiting()
