"""Telling whether an object has changed, when it is too large to copy or cannot be copied."""

import array
import contextlib
import gc
import math
import operator
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradkeel._compat.storages import version_of
from gradkeel._tracing.reachable import (
    ATOMS,
    attributes_of,
    container_type,
    contents_of,
    is_infrastructure,
    read_slots,
    slots_of,
)

# A few seconds of work. An object takes about as long as _BYTES_PER_OBJECT bytes of an array.
_MAX_BYTES = 4 << 30
_BYTES_PER_OBJECT = 512


class TooLarge(Exception):
    """The budget for fingerprints is used up."""


class Fingerprints:
    """Hashes the contents of objects, within one budget of work that all the objects share."""

    def __init__(self) -> None:
        self._bytes_left: float = _MAX_BYTES

    def watch(self, item: object) -> Callable[[], bool]:
        """Return a function that tells whether the object has changed, or raise TooLarge."""
        before = self._hash(item, set())

        def has_changed() -> bool:
            self._bytes_left = math.inf
            return self._hash(item, set()) != before

        return has_changed

    def _hash(self, item: Any, seen: set[int], depth: int = 0) -> int:
        kind: Any = type(item)
        if kind is dict or kind is list or kind is tuple:  # The rows of most datasets.
            parts = (*item, *item.values()) if kind is dict else item
        elif issubclass(kind, Tensor):
            is_lazy = nn.parameter.is_lazy(item)
            return hash((id(item), item.requires_grad, is_lazy or version_of(item)))
        elif issubclass(kind, np.ndarray | bytearray | array.array):
            if (values := np.asarray(item)).dtype != object:
                return self._checksum(values)
            parts = tuple(values.flat)
        else:
            parts = _parts_of(item)
        # This breaks cycles. Remembering each small row of a dataset would take much memory.
        if len(parts) > 16 or depth > 2:
            if id(item) in seen:
                return id(item)
            seen.add(id(item))
        self._spend(len(parts) * _BYTES_PER_OBJECT)
        hashes = [x if type(x) in ATOMS else self._hash(x, seen, depth + 1) for x in parts]
        # A set that has been put back may iterate in another order.
        return hash((id(item), frozenset(hashes) if kind is set else tuple(hashes)))

    def _checksum(self, values: np.ndarray[Any, Any]) -> int:
        self._spend(values.nbytes)
        checksum = 0
        chunks: Any = np.nditer(values, ["external_loop", "buffered", "zerosize_ok", "refs_ok"])
        for chunk in chunks:
            checksum = zlib.crc32(chunk.tobytes(), checksum)
        return checksum

    def _spend(self, size: int) -> None:
        if size > self._bytes_left:
            raise TooLarge
        self._bytes_left -= size


def _parts_of(item: object) -> tuple[Any, ...]:
    """Return an object's items and the values of its attributes."""
    kind: Any = type(item)
    base = container_type(kind)
    items = contents_of(item, base) if base else ()
    if kind is base or is_infrastructure(item):
        return items
    attributes = (attributes_of(item) or {}) | read_slots(item, slots_of(kind))
    return (*items, *attributes.values())


def watch_position(iterator: object) -> Callable[[], bool]:
    """Return a function that tells whether an iterator, a queue or the like has moved on."""
    before = _position_of(iterator)

    def has_changed() -> bool:
        now = _position_of(iterator)
        return len(now) != len(before) or not all(map(_is_same, now, before))

    return has_changed


def _is_same(x: object, y: object) -> bool:
    return x is y or (type(x) is type(y) and type(x) in (int, float, range) and x == y)


def _position_of(item: Any, depth: int = 4) -> list[Any]:
    """Return numbers and objects of which some will differ once an iterator has moved on."""
    if (attributes := attributes_of(item)) is not None:
        values = list(attributes.values())
        return values + [len(x) for x in values if type(x) in (list, deque)]
    frame = getattr(item, "gi_frame", None)  # Asking for it adds it to the referents.
    found = gc.get_referents(item)
    inner = [x for x in found if issubclass(type(x), Iterator | FrameType)] if depth else []
    found += [part for x in inner for part in _position_of(x, depth - 1)]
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
