"""Graph."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from gradkeel._errors import reading_saved_data
from gradkeel._files import PathLike
from gradkeel._results import Convertible
from gradkeel.graph import _by_hand
from gradkeel.graph._export import saved
from gradkeel.graph._export.dot import to_dot
from gradkeel.graph._nodes import Fields, Module, Node, NodeId, Value
from gradkeel.graph._topology import Topology, invert, topological_order


class Graph(Convertible):
    """A model's operations and the dependencies between them.

    Get a graph from :func:`~gradkeel.capture_graph`, load a saved one, or build one from nodes.

    Args:
        nodes: The nodes, in any order. Each is a :class:`~gradkeel.graph.Node`, a dict of its
            fields, or a tuple ``(id, type, dependencies, shape, seconds)`` in which the last three
            items are optional.

    Attributes:
        nodes: The nodes in the order in which they ran, or in a topological order if the graph was
            built by hand. ``graph[id]`` returns one node.
        values: The tensor storages that the nodes read and write.
        modules: The path, class name and parameter count of each of the model's modules.
        measured_peak: With ``profile=True``, the allocator's peak during the pass, in bytes. It
            does not include memory that was allocated before the pass.

    Raises:
        ValueError: If the nodes have a cycle, an unknown dependency or a repeated id.

    Example:
        >>> graph = Graph([("y", "matmul", ["x"], (8, 2)), ("x", "input", [], (8, 4))])
        >>> [node.id for node in graph], graph["y"].flops
        (['x', 'y'], 128)
    """

    def __init__(self, nodes: Iterable[Node | dict[str, Any] | tuple[Any, ...]] = ()) -> None:
        self._build([saved.checked_fields(Node, node, index) for index, node in enumerate(nodes)])

    def _build(
        self,
        nodes: list[Fields],
        values: list[Value] | None = None,
        modules: Iterable[Module] = (),
        measured_peak: int | None = None,
    ) -> Graph:
        for node in nodes:
            node["dependencies"] = tuple(dict.fromkeys(node.get("dependencies", ())))
            op, node["type"] = _by_hand.op_and_type(node["type"])
            node.setdefault("op", op)
        order = topological_order([x["id"] for x in nodes], [x["dependencies"] for x in nodes])
        if values is not None and order != sorted(order):
            raise ValueError(
                "a graph that has values must list each node after the nodes that it depends on"
            )
        nodes = [nodes[index] for index in order]
        depths: dict[NodeId, int] = {}
        for position, node in enumerate(nodes):
            depths[node["id"]] = max((depths[x] + 1 for x in node["dependencies"]), default=0)
            node["position"], node["depth"] = position, depths[node["id"]]
        self.values = tuple(_by_hand.complete(nodes) if values is None else values)
        self.nodes = tuple(Node(**node) for node in nodes)
        self.modules = tuple(modules)
        self.measured_peak = measured_peak
        return self

    @functools.cached_property
    def _topology(self) -> Topology:
        return Topology(self.nodes)

    @functools.cached_property
    def _readers(self) -> list[list[int]]:
        """For each value, the positions of the nodes that read it."""
        return invert([node.reads for node in self.nodes], len(self.values))

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __contains__(self, node: object) -> bool:
        return (node.id if isinstance(node, Node) else node) in self._topology.positions

    def __getitem__(self, id: NodeId) -> Node:
        return self.nodes[self._topology.positions[id]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return (
            f"<Graph of {len(self):,} nodes and {sum(len(x.dependencies) for x in self):,} edges>"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the graph as plain Python data, in the versioned format that ``save`` writes."""
        return saved.pack(
            self.measured_peak, nodes=self.nodes, values=self.values, modules=self.modules
        )

    def _json_pieces(self) -> Iterator[str]:
        yield json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: PathLike) -> None:
        """Write the graph to ``path`` as JSON. If writing fails, no partial file is left there."""
        saved.FORMAT.save(path, self.to_json())

    @classmethod
    @reading_saved_data()
    def from_json(cls, text: str | bytes) -> Graph:
        """Return the graph in ``text``, which is JSON from :meth:`to_json`."""
        return cls()._build(*saved.unpack(text))

    @classmethod
    def load(cls, path: PathLike) -> Graph:
        """Read a graph that :meth:`save` wrote to ``path``. The file may be at most 256 MiB."""
        return saved.FORMAT.load(path, cls.from_json)

    def to_dot(
        self, depth: int | Literal["auto"] | None = "auto", *, expand: Iterable[str] = ()
    ) -> str:
        """Return the graph in Graphviz's DOT language, coloured by type, the critical path in red.

        Args:
            depth: The level at which each module is collapsed into one box. For example, 3
                collapses ``transformer.h.0``. None draws every node, and ``"auto"`` chooses a level
                that keeps the drawing readable.
            expand: The paths of modules whose contents are drawn regardless of ``depth``.
        """
        paths = [expand] if isinstance(expand, str) else list(expand)
        return to_dot(self._topology, {x.path: x.type for x in self.modules}, depth, paths)
