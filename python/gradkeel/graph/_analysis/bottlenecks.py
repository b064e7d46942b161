"""The longest path through a graph, and what could run beside it."""

from collections import defaultdict
from dataclasses import dataclass, field

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import Node, NodeId


@dataclass(frozen=True)
class Branches(Result):
    """Chains of nodes of which none needs another.

    Attributes:
        chains: The longest first.
        saving: What running them side by side takes off their sum.
    """

    chains: tuple[tuple[NodeId, ...], ...]
    saving: float


@dataclass(frozen=True)
class Bottlenecks(Result):
    """Lengths are in the unit that ``measure`` names. A node without an amount counts as 0.

    Attributes:
        slow_nodes: Those over the time threshold, the slowest first. None if no node has a time.
        measure: ``"time"`` if any node has one, else ``"flops"``, else ``"nodes"``.
        critical_path: The longest path, in order.
        length: Its length.
        slack: How much longer each node could take without making the longest path longer.
        parallel_branches: The largest saving first.
    """

    slow_nodes: tuple[Node, ...] | None = field(repr=False)
    measure: str
    critical_path: tuple[NodeId, ...] = field(repr=False)
    length: float
    slack: dict[NodeId, float] = field(repr=False)
    parallel_branches: tuple[Branches, ...] = field(repr=False)


def analyze_bottlenecks(graph: Graph, time_threshold: float) -> Bottlenecks:
    topology = graph._topology
    measure, weights = topology.weights()
    ends = topology.path_lengths(weights)
    length, path = max(ends, default=0), topology.longest_path(ends)
    # Sums in another order would round otherwise, and leave critical nodes a hair of slack.
    slack = [length - end for end in ends]
    for index in reversed(range(len(graph))):
        needs = topology.needs[index]
        start = max(map(ends.__getitem__, needs), default=0)
        for need in needs:
            slack[need] = min(slack[need], slack[index] + (start - ends[need]))
    slow = [node for node in graph if (node.time or 0) > time_threshold]
    return Bottlenecks(
        tuple(sorted(slow, key=lambda node: -(node.time or 0))) if measure == "time" else None,
        measure,
        tuple(graph.nodes[index].id for index in path),
        length,
        {node.id: own for node, own in zip(graph, slack, strict=True)},
        _parallel_branches(graph, weights),
    )


def _parallel_branches(graph: Graph, weights: list[float]) -> tuple[Branches, ...]:
    """Join nodes into chains. Those with equally many chains before them are independent."""
    needs, users = graph._topology.without_views
    chains: dict[int, list[int]] = {}
    levels: dict[int, int] = {}
    by_level = defaultdict(list)
    for index, own in needs.items():
        if len(own) == 1 and len(users[own[0]]) == 1:
            chains[index], levels[index] = chains[own[0]], levels[own[0]]
        else:
            chains[index], levels[index] = [], max((levels[need] + 1 for need in own), default=0)
            by_level[levels[index]].append(chains[index])
        chains[index].append(index)

    found = []
    for level in by_level.values():
        sized = [(size, x) for x in level if (size := sum(map(weights.__getitem__, x)))]
        if len(sized) > 1:
            sized.sort(key=lambda pair: -pair[0])
            named = tuple(tuple(graph.nodes[index].id for index in chain) for _, chain in sized)
            found.append(Branches(named, sum(size for size, _ in sized[1:])))
    return tuple(sorted(found, key=lambda branches: -branches.saving))
