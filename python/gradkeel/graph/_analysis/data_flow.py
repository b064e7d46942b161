"""When each value is needed, and which values could reuse one buffer."""

import bisect
import heapq
from dataclasses import dataclass, field

from gradkeel._results import Result
from gradkeel.graph._analysis.memory import is_alive
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import NodeId, Value
from gradkeel.graph._sums import timeline_of, total_bytes


@dataclass(frozen=True)
class Lifetime(Result):
    """When one value is created, used and freed.

    Attributes:
        birth: The id of the node that created the value, or None if it existed before the pass.
        uses: The ids of the nodes that read the value.
        death: The id of the last node before the value was freed, or None if it outlives the pass.
    """

    birth: NodeId | None
    uses: tuple[NodeId, ...]
    death: NodeId | None


@dataclass(frozen=True)
class SharedBuffer(Result):
    """Values that could reuse one buffer, because each is last used before the next is created.

    Attributes:
        values: The names of the values, in order.
        bytes: The size of the buffer, which is the size of the largest value.
    """

    values: tuple[str, ...]
    bytes: int


@dataclass(frozen=True, repr=False)
class DataFlow(Result):
    """How values pass between nodes.

    Attributes:
        dependencies: For each node id, the ids of the nodes that it depends on.
        lifetimes: For each value's name, when the value is created, used and freed.
        live_counts: For each node id, how many values are in memory while the node runs.
            :meth:`live_at` returns those values.
        shared_buffers: A plan for reusing buffers among the values that are freed during the pass.
        bytes_saved: The bytes that this plan saves, compared with a separate buffer for every
            value. None if no value's size is known.
    """

    dependencies: dict[NodeId, tuple[NodeId, ...]]
    lifetimes: dict[str, Lifetime]
    live_counts: dict[NodeId, int]
    shared_buffers: tuple[SharedBuffer, ...]
    bytes_saved: int | None
    _graph: Graph = field(compare=False)

    def live_at(self, node: NodeId) -> tuple[Value, ...]:
        """Return the values that are in memory while the node with this id runs."""
        position = self._graph[node].position
        return tuple(value for value in self._graph.values if is_alive(value, position))

    def __repr__(self) -> str:
        return f"<DataFlow of {len(self.lifetimes):,} values, bytes_saved={self.bytes_saved}>"


def analyze_data_flow(graph: Graph) -> DataFlow:
    ids = [node.id for node in graph]
    lifetimes = {}
    for value, uses in zip(graph.values, graph._readers, strict=True):
        birth, death = (None if step is None else ids[step] for step in (value.birth, value.death))
        lifetimes[value.name] = Lifetime(birth, tuple(map(ids.__getitem__, uses)), death)

    plans = [plan for plan in _share(graph) if len(plan) > 1]
    buffers = [
        SharedBuffer(tuple(x.name for x in plan), max(x.bytes or 0 for x in plan)) for plan in plans
    ]
    saved = sum(map(total_bytes, plans)) - sum(buffer.bytes for buffer in buffers)
    is_sized = not graph.values or any(value.bytes is not None for value in graph.values)
    return DataFlow(
        {node.id: tuple(node.dependencies) for node in graph},
        lifetimes,
        dict(zip(ids, timeline_of(graph.values, len(ids), counts=True), strict=True)),
        tuple(buffers),
        saved if is_sized else None,
        graph,
    )


def _share(graph: Graph) -> list[list[Value]]:
    """Give each value in turn the smallest free buffer that fits, or else grow the largest."""
    lifetimes = [
        (value.birth, max(uses, default=value.birth), value)
        for value, uses in zip(graph.values, graph._readers, strict=True)
        if value.bytes and value.birth is not None and value.death is not None
        if "output" not in value.traits
    ]
    plans: list[list[Value]] = []
    free: list[tuple[int, int]] = []  # Size and plan, in order.
    busy: list[tuple[int, int, int]] = []  # Last use, size and plan.
    for birth, last_use, value in sorted(lifetimes, key=lambda x: x[0]):
        while busy and busy[0][0] < birth:
            bisect.insort(free, heapq.heappop(busy)[1:])
        wanted = value.bytes or 0
        if free:
            size, plan = free.pop(min(bisect.bisect_left(free, (wanted, 0)), len(free) - 1))
        else:
            size, plan = 0, len(plans)
            plans.append([])
        plans[plan].append(value)
        heapq.heappush(busy, (last_use, max(size, wanted), plan))
    return plans
