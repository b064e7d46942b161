"""Holding Ctrl-C back while a trace is set up or undone, which must not stop halfway."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that raises one that has come. So do the block's end, and a second one."""
    waiting: list[int] = []

    def raise_if_any() -> None:
        if waiting:
            waiting.clear()
            raise KeyboardInterrupt

    def note(number: int, _: object) -> None:
        raise_if_any()
        waiting.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield raise_if_any
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield raise_if_any
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise_if_any()
