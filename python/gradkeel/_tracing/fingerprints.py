"""Telling whether an object has changed, when it is too large to copy or cannot be copied."""

import contextlib
import gc
import operator
import warnings
import zlib
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from gradkeel._tracing.reachable import attributes_of

_SAMPLED_ELEMENTS = 4096


def checksum(buffer: Any, is_whole: bool) -> tuple[int, int]:
    values = np.asarray(buffer)
    if not (is_whole and values.flags.c_contiguous) or values.dtype.hasobject:
        places = np.linspace(0, values.size - 1, min(values.size, _SAMPLED_ELEMENTS), dtype=int)
        return values.size, zlib.crc32(values.flat[places].tobytes())
    return values.size, zlib.crc32(values.reshape(-1).view(np.uint8).data)


def position_of(item: Any, depth: int = 4) -> list[Any]:
    """Return numbers and objects of which some will differ once an iterator has moved on."""
    if (attributes := attributes_of(item)) is not None:
        values = list(attributes.values())
        return values + [len(x) for x in values if type(x) in (list, deque)]
    frame = getattr(item, "gi_frame", None)  # Asking for it adds it to the referents.
    found = gc.get_referents(item)
    inner = [x for x in found if issubclass(type(x), Iterator | FrameType)] if depth else []
    found += [part for x in inner for part in position_of(x, depth - 1)]
    if frame:
        return [x for x in found if type(x) is not FrameType] + [frame.f_lasti]
    # Built-in iterators tell their index only to pickle, and some warn that this will end.
    with contextlib.suppress(TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        _, *parts = item.__reduce__()
        flat = [x for part in parts for x in (part if type(part) is tuple else (part,))]
        flat += [operator.length_hint(x) for x in flat if issubclass(type(x), Iterator)]
        found += [x for x in flat if type(x) in (int, float, range)]
    with contextlib.suppress(TypeError):
        found.append(operator.length_hint(item))
    return found


def is_same_position(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        x is y or (type(x) is type(y) and type(x) in (int, float, range) and x == y)
        for x, y in zip(first, second, strict=True)
    )
