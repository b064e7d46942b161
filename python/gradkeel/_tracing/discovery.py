"""The modules that a function runs, found before it is called."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def module_behind(function: Callable[..., Any]) -> nn.Module:
    """Return the one module that a callable is, is bound to or names; or else all, in a dict."""
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module):
        return owner
    named: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        named = {f"arg{index}": value for index, value in enumerate(function.args)}
        named |= function.keywords | {"function": module_behind(function.func)}
    else:
        with contextlib.suppress(TypeError, ValueError):
            variables = inspect.getclosurevars(inspect.unwrap(function))
            named = {**variables.globals, **variables.nonlocals}
        named |= getattr(owner, "__dict__", {}) if not inspect.ismodule(owner) else {}
    found = {
        name: value
        for name, value in named.items()
        if isinstance(value, nn.Module) and (value._modules or type(value) is not nn.Module)
    }
    if len(found) == 1:
        return next(iter(found.values()))
    holder = nn.Module()
    holder._modules.update(found)  # add_module would refuse a name such as "train".
    return holder
