"""What an allocator like torch's caching one for CUDA would reserve for some lifetimes."""

import bisect
from collections.abc import Iterable

_MIB = 1 << 20
_GRAIN = 512


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class _Pool:
    """Best fit, with splitting and merging. Its segments lie apart, and are never given back."""

    def __init__(self, smallest_remainder: int) -> None:
        self.reserved = 0
        self._smallest_remainder = smallest_remainder
        self._end = 0
        self._free: list[tuple[int, int]] = []  # Size and address, in order.
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}

    def take(self, size: int, segment: int) -> tuple[int, int]:
        place = bisect.bisect_left(self._free, (size, 0))
        if place < len(self._free):
            found, address = self._free[place]
            self._remove(found, address)
        else:
            found, address = segment, self._end
            self._end += segment + 1
            self.reserved += segment
        if found - size < self._smallest_remainder:
            return found, address
        self.give_back(found - size, address + size)
        return size, address

    def give_back(self, size: int, address: int) -> None:
        if after := self._free_from.get(address + size):
            self._remove(after, address + size)
            size += after
        if before := self._free_until.get(address):
            self._remove(before, address - before)
            size, address = size + before, address - before
        bisect.insort(self._free, (size, address))
        self._free_from[address] = self._free_until[address + size] = size

    def _remove(self, size: int, address: int) -> None:
        del self._free[bisect.bisect_left(self._free, (size, address))]
        del self._free_from[address], self._free_until[address + size]


def reserved_bytes(events: Iterable[tuple[int, int]]) -> int:
    """Each event is a key and a size. The second event with a key frees it."""
    small, large = _Pool(_GRAIN), _Pool(_MIB + 1)
    held: dict[int, tuple[_Pool, tuple[int, int]]] = {}
    for key, wanted in events:
        size = _rounded(wanted, _GRAIN)
        if key in held:
            pool, block = held.pop(key)
            pool.give_back(*block)
        elif size <= _MIB:
            held[key] = small, small.take(size, 2 * _MIB)
        else:
            segment = 20 * _MIB if size < 10 * _MIB else _rounded(size, 2 * _MIB)
            held[key] = large, large.take(size, segment)
    return small.reserved + large.reserved
