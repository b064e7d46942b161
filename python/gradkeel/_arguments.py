"""Checks on the arguments that many parts take. Each returns the value in its plain type."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

_Config = TypeVar("_Config")


def check_count(name: str, value: object, low: int, high: float = math.inf) -> int:
    if not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be a whole number, {bounds}; got {value!r}")
    return int(value)


def check_flag(name: str, value: object) -> bool:
    if to_float(value) not in (0, 1):
        raise ValueError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def check_nonnegative(name: str, value: object) -> float:
    if not 0 <= (number := to_float(value)) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}")
    return number


def check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def to_float(value: Any) -> float:
    """Return a number or a one-element tensor as a float, and anything else as NaN."""
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def as_config(kind: type[_Config], config: object) -> _Config:
    """Return a config, which may have been given as a dict of its fields, or not at all."""
    if config is None or isinstance(config, Mapping):
        return kind(**config or {})
    if not isinstance(config, kind):
        raise TypeError(f"config must be an {kind.__name__} or a dict; got {config!r}")
    return config
