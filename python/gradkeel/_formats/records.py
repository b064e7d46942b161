"""Checking plain data against type annotations, with errors that name the place and the cause.

A constraint is written as ``Annotated[int, msgspec.Meta(ge=0, description="...")]``, where the
description completes the sentence "It must be ...".
"""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
import torch

_Record = TypeVar("_Record")
_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(
    lambda kind: {field.name: field.type for field in dataclasses.fields(kind)}
)
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    list: "a list",
    dict: "a dict",
    torch.dtype: "one of torch's dtypes, such as 'float32'",
}


def read_record(kind: type[_Record], fields: Mapping[str, Any], label: str) -> _Record:
    """Return the dataclass with these fields. Those that are left out take their defaults."""
    hints = _type_hints(kind)
    if unknown := fields.keys() - hints.keys():
        raise ValueError(f"{label} has an unknown field, {reprlib.repr(min(unknown, key=str))}")
    try:
        return msgspec.convert(fields, kind, dec_hook=_read_dtype)
    except msgspec.ValidationError:
        for name, value in fields.items():
            read_value(hints[name], value, f"{label}: {name}")
        missing = next(name for name in hints if name not in fields)
        raise ValueError(f"{label} has no {missing}") from None


def read_value(hint: Any, value: object, label: str) -> Any:
    """Return a value as the type that ``hint`` names."""
    try:
        return msgspec.convert(value, hint, dec_hook=_read_dtype)
    except msgspec.ValidationError:
        raise ValueError(f"{label} must be {_in_words(hint)}; got {reprlib.repr(value)}") from None


def _read_dtype(_: type, name: Any) -> object:
    return vars(torch).get(name)  # msgspec refuses anything that is not a dtype.


def _in_words(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return str(arguments[1].description)
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if origin in (tuple, Sequence):
        return f"a list, with each item {_in_words(arguments[0])}"
    if arguments:  # What is left is a union.
        return " or ".join(_in_words(x) for x in arguments if x is not type(None))
    if dataclasses.is_dataclass(hint):
        fields = (f"{name} ({_in_words(own)})" for name, own in _type_hints(hint).items())
        return f"a dict of {', '.join(fields)}"
    return _TYPE_NAMES[hint]
