"""Replacing a method of one object for a while."""

import contextlib
from typing import Any


def override(owner: Any, method: str, replacement: Any, undo: contextlib.ExitStack) -> None:
    if method in vars(owner):
        undo.callback(vars(owner).__setitem__, method, vars(owner)[method])
    else:
        undo.callback(vars(owner).pop, method, None)
    vars(owner)[method] = replacement
