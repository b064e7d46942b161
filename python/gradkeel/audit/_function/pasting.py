"""What to paste into a reproducer that cannot import its function."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from gradkeel._text import some_of

# Every reproducer imports these.
_AT_HAND = ("torch", "numpy", "random")


def what_to_paste(fn: Any) -> str:
    """Return a phrase with the definition's name and place, and the names that it needs."""
    defined = _definition_of(fn)
    name = getattr(defined, "__name__", "the function")
    phrase = "the lambda" if name == "<lambda>" else f"the definition of {name}"
    if place := _place_of(defined):
        phrase += f" from {place}"
    needed = [x for x in dict.fromkeys(_names_used_by(defined)) if x not in (name, *_AT_HAND)]
    return phrase + (f", with the names that it uses ({some_of(needed, 10)})" if needed else "")


def is_torchs(fn: Any) -> bool:
    """Whether torch defines ``fn``, so that a reproducer needs no definition pasted in."""
    return _is_foreign(_definition_of(fn))


def _definition_of(fn: Any) -> Any:
    """Return the function or class whose statement has the code."""
    if isinstance(fn, functools.partial):
        return _definition_of(fn.func)
    if inspect.isroutine(fn) and (owner := getattr(fn, "__self__", None)) is not None:
        return fn if inspect.ismodule(owner) else _definition_of(owner)
    fn = inspect.unwrap(fn)
    return fn if inspect.isroutine(fn) or isinstance(fn, type) else type(fn)


def _is_foreign(defined: Any) -> bool:
    package = (getattr(defined, "__module__", None) or "").partition(".")[0]
    return package in ("torch", "builtins")


def _place_of(defined: Any) -> str | None:
    if isinstance(defined, FunctionType):
        return f"{defined.__code__.co_filename}:{defined.__code__.co_firstlineno}"
    try:
        return f"{inspect.getfile(defined)}:{inspect.getsourcelines(defined)[1]}"
    except (OSError, TypeError, SyntaxError):  # It has no file, or one that was edited since.
        return None


def _names_used_by(defined: Any) -> Iterator[str]:
    if isinstance(defined, FunctionType):
        yield from (name for name in defined.__code__.co_freevars if name != "__class__")
        yield from (name for name in _globals_in(defined.__code__) if name in defined.__globals__)
    elif isinstance(defined, type):
        yield from (base.__name__ for base in defined.__bases__ if not _is_foreign(base))
        for member in vars(defined).values():
            if isinstance(member, FunctionType | staticmethod | classmethod):
                yield from _names_used_by(inspect.unwrap(member))  # type: ignore[arg-type]


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)
