"""Checking the parts of a graph that come from a user or from a file."""

import dataclasses
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeVar

import torch

from gradkeel._text import dtype_name
from gradkeel.graph._nodes import KINDS, Module, Node, Value

_Record = TypeVar("_Record", Node, Value, Module)
# Far above any real figure, and far below what sums of them could overflow a float.
_MAX_COUNT = 10**40
_MAX_DIMENSIONS = 64


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value


def _count(value: Any) -> int:
    if type(value) is not int:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        value = int(value) if is_number and float(value).is_integer() else -1
    if not 0 <= value <= _MAX_COUNT:
        raise ValueError("a whole number, 0 or more")
    count: int = value
    return count


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 0 <= value < _MAX_COUNT):  # type: ignore[operator]
        raise ValueError("a number of seconds, 0 or more")
    return float(value)


def _id(value: Any) -> str | int:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError("a string or a whole number")
    return int(value)


def _several(read: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def read_all(values: Any) -> tuple[Any, ...]:
        if not isinstance(values, tuple | list):
            raise ValueError("a list")
        try:
            return tuple(map(read, values))
        except ValueError as error:
            raise ValueError(f"a list, with each item {error}") from None

    return read_all


def _ids(values: Any) -> tuple[str | int, ...]:
    return _several(_id)(sorted(values, key=str) if isinstance(values, Set) else values)


_sizes = _several(lambda size: None if size is None else _count(size))


def _shape(value: Any) -> tuple[int | None, ...]:
    shape = _sizes(value)
    if len(shape) > _MAX_DIMENSIONS or math.prod(size or 1 for size in shape) > _MAX_COUNT:
        raise ValueError("that of a tensor that could exist")
    return shape


def _dtype(value: Any) -> str:
    name = dtype_name(value)
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError("one of torch's, such as 'float32'")
    return dtype_name(dtype)


def _one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(map(repr, choices))}")
        return str(value)

    return read


_COUNTS = "flops matmul_flops bytes traffic parameters line expression depth position birth death"
_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_COUNTS.split(), _count),
    **dict.fromkeys(("type", "op", "module", "file", "name", "path"), _text),
    **dict.fromkeys(("reads", "writes"), _several(_count)),
    "id": _id,
    "dependencies": _ids,
    "shape": _shape,
    "input_shapes": _several(_shape),
    "dtype": _dtype,
    "time": _seconds,
    "phase": _one_of("forward", "backward"),
    "kind": _one_of(*KINDS),
    "traits": _several(_text),
}


DEFAULTS: dict[type, dict[str, Any]] = {
    kind: {field.name: field.default for field in dataclasses.fields(kind)}
    for kind in (Node, Value, Module)
}


def checked_fields(kind: type[_Record], given: object, index: int) -> dict[str, Any]:
    """Return the fields of a record, or of a dict or tuple that stands for one, in plain types."""
    defaults, label = DEFAULTS[kind], f"{kind.__name__.lower()} {index}"
    if isinstance(given, kind):
        given = vars(given)
    elif kind is Node and isinstance(given, tuple | list) and 2 <= len(given) <= 5:
        given = dict(zip(("id", "type", "dependencies", "shape", "time"), given, strict=False))
    if not isinstance(given, Mapping):
        forms = "a Node, a dict or (id, type, dependencies)" if kind is Node else "a dict"
        raise TypeError(f"{label} must be {forms}; got {reprlib.repr(given)}")
    label = f"node {reprlib.repr(given['id'])}" if "id" in given else label
    fields = {}
    for name, value in given.items():
        if name not in defaults:
            raise ValueError(f"{label} has an unknown field, {reprlib.repr(name)}")
        if value is not None and value is not defaults[name]:
            try:
                fields[name] = _READERS[name](value)
            except ValueError as error:
                raise ValueError(
                    f"{label}: {name} must be {error}; got {reprlib.repr(value)}"
                ) from None
    for name in list(defaults)[:2]:
        if name not in fields:
            raise ValueError(f"{label} has no {name}")
    return fields


def checked_count(name: str, value: object) -> int | None:
    try:
        return None if value is None else _count(value)
    except ValueError as error:
        raise ValueError(f"{name} must be {error}; got {reprlib.repr(value)}") from None
