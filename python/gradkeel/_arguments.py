"""Checks on the arguments that many parts take."""

import math
import numbers
from collections.abc import Mapping
from typing import TypeVar

_Config = TypeVar("_Config")


def check_count(name: str, value: object, low: int, high: float = math.inf) -> None:
    if not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be a whole number, {bounds}; got {value!r}")


def check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False; got {value!r}")


def as_config(kind: type[_Config], config: object) -> _Config:
    """Return a config, which may have been given as a dict of its fields, or not at all."""
    if config is None or isinstance(config, Mapping):
        return kind(**config or {})
    if not isinstance(config, kind):
        raise TypeError(f"config must be an {kind.__name__} or a dict; got {config!r}")
    return config
