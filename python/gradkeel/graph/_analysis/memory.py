"""Memory over the length of a pass, from the lifetimes of storages."""

import bisect
import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import NodeId, Value
from gradkeel.graph._sums import by_key, by_module, known_sum, timeline_of, total_bytes

_MIB = 1 << 20
_ALIGNMENT = 512


@dataclass(frozen=True)
class Memory(Result):
    """The memory of a pass, in bytes, summed over all devices.

    The totals are None if no value's size is known.

    Attributes:
        total: The size of all values together, as if none were ever freed.
        peak: The most memory that is allocated at one time, including parameters and inputs.
        resident: The memory that is allocated before the pass begins, such as parameters and
            inputs.
        measured_peak: With ``profile=True``, ``resident`` plus the peak that the allocator
            reported.
        peak_node: The id of the first node at which the peak is reached.
        by_kind: The memory at the peak, divided into parameters, activations, gradients and so on.
        by_type: The memory at the peak, by the type of the node that allocated it. Values from
            before the pass are listed under their kind.
        by_module: The memory at the peak for each module, including its submodules.
        largest: The ten largest values in memory at the peak.
        saved: The size of the activations that autograd saves for the backward pass.
        saved_by_module: The saved activations of each module, including its submodules.
        reserved: The memory that a simulation of CUDA's caching allocator reserves.
        fragmentation: The fraction of ``reserved`` that is unused even at the peak.
        timeline: The allocated memory at each node.
        unsized: The names of the values that are not counted because their size is not known.
    """

    total: int | None
    peak: int | None
    resident: int | None
    measured_peak: int | None
    peak_node: NodeId | None
    by_kind: dict[str, int]
    by_type: dict[str, int]
    by_module: dict[str, int]
    largest: tuple[Value, ...]
    saved: int | None
    saved_by_module: dict[str, int]
    reserved: int | None
    fragmentation: float | None
    timeline: tuple[int, ...] = field(repr=False)
    unsized: tuple[str, ...] = field(repr=False)


def is_alive(value: Value, position: int) -> bool:
    return (value.birth or 0) <= position and (value.death is None or position <= value.death)


def analyze_memory(graph: Graph) -> Memory:
    sized = [value for value in graph.values if value.bytes]
    total = known_sum(value.bytes for value in graph.values)
    is_known = total is not None
    resident = total_bytes(value for value in sized if value.birth is None)
    timeline = timeline_of(sized, len(graph)) if is_known else []
    peak = max(timeline, default=resident)
    position = timeline.index(peak) if timeline else 0
    alive = [value for value in sized if is_alive(value, position)]
    saved = [value for value in sized if "saved" in value.traits]
    origins = [x.kind if x.birth is None else graph.nodes[x.birth].type for x in alive]
    reserved = reserved_bytes(_events(sized))
    # A handmade graph does not say what autograd keeps.
    knows_autograd = not graph.nodes or bool(graph.modules)
    return Memory(
        total=total,
        peak=peak if is_known else None,
        resident=resident if is_known else None,
        measured_peak=None if graph.measured_peak is None else resident + graph.measured_peak,
        peak_node=graph.nodes[position].id if timeline else None,
        by_kind=by_key((value.kind, value.bytes) for value in alive),
        by_type=by_key(zip(origins, (value.bytes for value in alive), strict=True)),
        by_module=by_module((value.module, value.bytes) for value in alive),
        largest=tuple(heapq.nlargest(10, alive, key=lambda value: value.bytes or 0)),
        saved=total_bytes(saved) if knows_autograd else None,
        saved_by_module=by_module((value.module, value.bytes) for value in saved),
        reserved=reserved if is_known else None,
        fragmentation=1 - peak / reserved if reserved else None,
        timeline=tuple(timeline),
        unsized=tuple(value.name for value in graph.values if value.bytes is None),
    )


def _events(values: list[Value]) -> list[tuple[int, int]]:
    """Return allocations and frees in order. A node allocates its results before inputs go."""
    timed = [(-1 if x.birth is None else x.birth, 0, key) for key, x in enumerate(values)]
    timed += [(x.death, 1, key) for key, x in enumerate(values) if x.death is not None]
    return [(key, values[key].bytes or 0) for _, _, key in sorted(timed)]


def _rounded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class _Pool:
    """A best-fit pool that splits and merges blocks. Segments are never merged or freed."""

    def __init__(self, smallest_remainder: int) -> None:
        self.reserved = 0
        self._smallest_remainder = smallest_remainder
        self._end = 0
        self._free: list[tuple[int, int]] = []  # Size and address, in order.
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}

    def allocate(self, size: int, segment: int) -> tuple[int, int]:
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
        self.free(found - size, address + size)
        return size, address

    def free(self, size: int, address: int) -> None:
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
    """Return what an allocator like torch's caching one for CUDA would reserve.

    Each event is a key and a size. The second event with a key frees it.
    """
    small, large = _Pool(_ALIGNMENT), _Pool(_MIB + 1)
    held: dict[int, tuple[_Pool, tuple[int, int]]] = {}
    for key, wanted in events:
        size = _rounded(wanted, _ALIGNMENT)
        if key in held:
            pool, block = held.pop(key)
            pool.free(*block)
        elif size <= _MIB:
            held[key] = small, small.allocate(size, 2 * _MIB)
        else:
            segment = 20 * _MIB if size < 10 * _MIB else _rounded(size, 2 * _MIB)
            held[key] = large, large.allocate(size, segment)
    return small.reserved + large.reserved
