"""The longest path through a graph, and the branches that could run in parallel."""

from collections import defaultdict
from dataclasses import dataclass, field

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import Node, NodeId


@dataclass(frozen=True)
class Branches(Result):
    """Chains of nodes that do not depend on each other, and so could run in parallel.

    Attributes:
        chains: The node ids of each chain, with the longest chain first.
        saving: How much shorter running the chains in parallel is than running them in turn, in the
            unit that ``Bottlenecks.measure`` names.
    """

    chains: tuple[tuple[NodeId, ...], ...]
    saving: float


@dataclass(frozen=True)
class Bottlenecks(Result):
    """The slow nodes and the critical path of a graph.

    Lengths are in the unit that ``measure`` names. A node whose time or FLOPs are not known has
    length 0.

    Attributes:
        slow_nodes: The nodes that take longer than ``time_threshold``, the slowest first. None if
            no node has a time.
        measure: ``"time"`` (seconds) if any node has a time, otherwise ``"flops"`` if any node has
            FLOPs, and otherwise ``"nodes"``.
        critical_path: The node ids on the longest path through the graph, in order.
        length: The length of the critical path.
        slack: For each node id, how much longer the node could take without lengthening the
            critical path.
        parallel_branches: Groups of chains that could run in parallel, the largest saving first.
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
    # Summing in another order would round differently, and give critical nodes a tiny slack.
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
    """Join nodes into chains, and group those at the same level, which are independent."""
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
