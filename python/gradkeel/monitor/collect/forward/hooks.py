"""Hooks on modules that do not follow a model into its copies."""

import contextlib
from collections.abc import Callable
from typing import Any


class OwnHook:
    """A copy or a pickle of the model gets a hook that does nothing, and needs no gradkeel."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __call__(self, *args: Any) -> None:
        self._method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")
