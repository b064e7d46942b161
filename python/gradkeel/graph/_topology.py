"""The edges of a graph: an order in which its nodes can run, and the paths through them."""

import functools
import graphlib
import heapq
from collections import Counter
from collections.abc import Iterable, Sequence

from gradkeel._text import some_of
from gradkeel.graph._nodes import Node, NodeId


class Topology:
    """The edges between ordered nodes. Nodes are identified by their positions.

    Attributes:
        positions: The position of each node, by its id.
        needs: For each node, the positions of the nodes that it depends on.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.positions = {node.id: node.position for node in nodes}
        self.needs = [tuple(map(self.positions.__getitem__, x.dependencies)) for x in nodes]

    @functools.cached_property
    def users(self) -> list[list[int]]:
        return invert(self.needs, len(self.nodes))

    @functools.cached_property
    def without_views(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """The dependencies and the users of each node, with each view replaced by its source."""
        through: dict[int, list[int]] = {}
        needs: dict[int, list[int]] = {}
        users: dict[int, list[int]] = {}
        for node, direct in zip(self.nodes, self.needs, strict=True):
            own = list(dict.fromkeys(x for need in direct for x in through.get(need, (need,))))
            if "view" in node.traits:
                through[node.position] = sorted(own)[-1:]  # The last writer follows the others.
                continue
            needs[node.position], users[node.position] = own, []
            for need in own:
                users[need].append(node.position)
        return needs, users

    def weights(self) -> tuple[str, list[float]]:
        """Return the best measure of a path's length that is known, and each node's share."""
        if any(node.time is not None for node in self.nodes):
            return "time", [node.time or 0.0 for node in self.nodes]
        if any(node.flops for node in self.nodes):
            return "flops", [node.flops or 0 for node in self.nodes]
        return "nodes", [1] * len(self.nodes)

    def path_lengths(self, weights: Sequence[float]) -> list[float]:
        """Return the length of the longest path that ends with each node."""
        found: list[float] = []
        for weight, needs in zip(weights, self.needs, strict=True):
            found.append(weight + max(map(found.__getitem__, needs), default=0))
        return found

    def longest_path(self, lengths: list[float]) -> list[int]:
        """Return the longest path. Ties go to the deepest node, to include zero-cost ends."""
        path: list[int] = []
        choices: Sequence[int] = range(len(self.nodes))
        while choices:
            path.append(max(choices, key=lambda index: (lengths[index], self.nodes[index].depth)))
            choices = self.needs[path[-1]]
        return path[::-1]


def invert(references: Iterable[Iterable[int]], count: int) -> list[list[int]]:
    """Return, for each of ``count`` indices, the positions in ``references`` that contain it."""
    found: list[list[int]] = [[] for _ in range(count)]
    for position, indices in enumerate(references):
        for index in indices:
            found[index].append(position)
    return found


def topological_order(ids: Sequence[NodeId], needs: Sequence[Sequence[NodeId]]) -> list[int]:
    """Return the indices of the nodes, as near to the given order as their dependencies allow."""
    places = {name: index for index, name in enumerate(ids)}
    if len(as_text := Counter(map(str, ids))) < len(ids):  # As keys in JSON, 1 is "1".
        repeated = list(dict.fromkeys(repr(name) for name in ids if as_text[str(name)] > 1))
        raise ValueError(f"node ids must be unique, but these repeat: {some_of(repeated)}")
    edges = ((name, need) for name, own in zip(ids, needs, strict=True) for need in own)
    if unknown := [f"{name!r} depends on {need!r}" for name, need in edges if need not in places]:
        raise ValueError(f"unknown dependency: {some_of(unknown)}")

    # graphlib would need the same heap to keep the order, and is slower, so it only reports cycles.
    waiting = list(map(len, needs))
    users = invert((map(places.__getitem__, own) for own in needs), len(ids))
    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for user in users[index]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    try:
        if len(order) < len(ids):
            graphlib.TopologicalSorter(dict(zip(ids, needs, strict=True))).prepare()
    except graphlib.CycleError as error:
        cycle = some_of([repr(name) for name in reversed(error.args[1][1:])], 20)
        message = f"the graph has a cycle, in which each node depends on the next: {cycle}"
        raise ValueError(message) from None
    return order
