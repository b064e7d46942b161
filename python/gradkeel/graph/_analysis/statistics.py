"""The shape of a graph."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import NodeId


@dataclass(frozen=True)
class Statistics(Result):
    """Counts. The properties are computed when first asked for, and are not in ``to_dict()``.

    Attributes:
        by_type: The number of nodes of each.
        roots: The nodes that need no other.
        leaves: Those that no other needs.
        mean_fan: Edges for each node, which is the mean of both fan-in and fan-out.
        depth: The most edges on a path.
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
        """The most edges between two connected nodes, by the shortest way in either direction."""
        import networkx as nx

        whole = self._network(nx.Graph())
        parts = (whole.subgraph(part).copy() for part in nx.connected_components(whole))
        return max((nx.diameter(part, usebounds=len(part) > 2) for part in parts), default=0)

    @functools.cached_property
    def clustering(self) -> float | None:
        """The mean share of a node's pairs of neighbours that are neighbours themselves."""
        import networkx as nx

        return nx.average_clustering(self._network(nx.Graph())) if self.nodes else None

    @functools.cached_property
    def strongly_connected_components(self) -> tuple[frozenset[NodeId], ...]:
        """Each has one node, since a graph has no cycle: a captured loop is unrolled."""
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
