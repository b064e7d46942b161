"""Statistics of a graph's structure."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import NodeId


@dataclass(frozen=True)
class Statistics(Result):
    """Counts that describe a graph's structure.

    The properties are computed on first use, and are not included in ``to_dict()``.

    Attributes:
        nodes: The number of nodes.
        edges: The number of dependencies between nodes.
        by_type: The number of nodes of each type.
        roots: The ids of the nodes that have no dependency.
        leaves: The ids of the nodes that no other node depends on.
        max_fan_in: The most dependencies that one node has.
        max_fan_out: The most nodes that depend on one node.
        mean_fan: ``edges / nodes``, which is both the mean fan-in and the mean fan-out.
        depth: The number of edges on the longest path.
    """

    nodes: int
    edges: int
    by_type: dict[str, int]
    roots: tuple[NodeId, ...] = field(repr=False)
    leaves: tuple[NodeId, ...] = field(repr=False)
    max_fan_in: int
    max_fan_out: int
    mean_fan: float | None
    depth: int
    _graph: Graph = field(repr=False, compare=False)

    @functools.cached_property
    def diameter(self) -> int:
        """The longest shortest path between two connected nodes, in edges, ignoring direction."""
        import networkx as nx

        whole = self._network(nx.Graph())
        parts = (whole.subgraph(part).copy() for part in nx.connected_components(whole))
        return max((nx.diameter(part, usebounds=len(part) > 2) for part in parts), default=0)

    @functools.cached_property
    def clustering(self) -> float | None:
        """The average clustering coefficient, ignoring direction. None for an empty graph.

        A node's coefficient is the fraction of the pairs of its neighbours that share an edge.
        """
        import networkx as nx

        return nx.average_clustering(self._network(nx.Graph())) if self.nodes else None

    @functools.cached_property
    def strongly_connected_components(self) -> tuple[frozenset[NodeId], ...]:
        """The components. Each is one node, because loops are unrolled and a graph has no cycle."""
        import networkx as nx

        return tuple(map(frozenset, nx.strongly_connected_components(self._network(nx.DiGraph()))))

    def _network(self, network: Any) -> Any:
        network.add_nodes_from(node.id for node in self._graph)
        network.add_edges_from((need, x.id) for x in self._graph for need in x.dependencies)
        return network


def analyze_statistics(graph: Graph) -> Statistics:
    fan_in, fan_out = list(map(len, graph._topology.needs)), list(map(len, graph._topology.users))
    return Statistics(
        nodes=len(graph),
        edges=sum(fan_in),
        by_type=dict(Counter(node.type for node in graph).most_common()),
        roots=tuple(node.id for node in graph if not fan_in[node.position]),
        leaves=tuple(node.id for node in graph if not fan_out[node.position]),
        max_fan_in=max(fan_in, default=0),
        max_fan_out=max(fan_out, default=0),
        mean_fan=sum(fan_in) / len(graph) if graph.nodes else None,
        depth=max((node.depth for node in graph), default=0),
        _graph=graph,
    )
