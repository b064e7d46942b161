"""Telling from a frame that an autograd Function is running, which one, and on what."""

import inspect
from types import CodeType, FrameType
from typing import Any

from torch.autograd import Function
from torch.autograd.function import FunctionCtx

# From torch 2.14 on, apply() is written in C, and only the forward() that it calls has a frame.
_APPLY_HAS_A_FRAME = inspect.ismethod(Function.apply)


class Forwards:
    """The forward methods of all Functions, where they are needed to recognize one."""

    def __init__(self) -> None:
        self._owners: dict[CodeType, type] = {}
        pending: list[type[Function]] = [] if _APPLY_HAS_A_FRAME else [Function]
        for kind in pending:
            pending += kind.__subclasses__()
            if code := getattr(inspect.unwrap(kind.forward), "__code__", None):
                self._owners.setdefault(code, kind)

    def has(self, frame: FrameType) -> bool:
        code = frame.f_code
        # One that was defined since is known by its context.
        is_late = code.co_name == "forward" and code.co_varnames[:1] == ("ctx",)
        return code in self._owners or (is_late and not _APPLY_HAS_A_FRAME)

    def function_in(self, frame: FrameType) -> type | None:
        """Take a frame of ``apply`` or of ``forward``. One of a backward pass gives None."""
        if not self.has(frame):
            return frame.f_locals.get("cls")
        first = next(iter(self.arguments_in(frame)), None)
        own = getattr(first, "_forward_cls", None) if isinstance(first, FunctionCtx) else None
        return own or self._owners.get(frame.f_code)

    def arguments_in(self, frame: FrameType) -> Any:
        if not self.has(frame):
            return frame.f_locals["args"]
        names, rest, _, values = inspect.getargvalues(frame)
        return [values.get(name) for name in (*names, rest) if name]
