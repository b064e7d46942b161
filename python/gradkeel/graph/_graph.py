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
    """Operations and what each depends on, from :func:`~gradkeel.capture_graph` or made by hand.

    Args:
        nodes: In any order. Each is a :class:`~gradkeel.graph.Node`, a dict of its fields, or
            ``(id, type, dependencies)``, which a shape and a time in seconds may follow.

    Attributes:
        nodes: In the order in which they ran, or could. ``graph[id]`` gives one.
        values: The memory that they read and write.
        modules: The model's.
        measured_peak: With ``profile=True``, the most bytes that the pass took from the allocator.

    Raises:
        ValueError: For a cycle, an unknown dependency or a repeated id.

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
            raise ValueError("a graph with values must list its nodes in the order of running")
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
        """Return the graph as plain data, in the versioned format."""
        return saved.pack(
            self.measured_peak, nodes=self.nodes, values=self.values, modules=self.modules
        )

    def _json_pieces(self) -> Iterator[str]:
        yield json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: PathLike) -> None:
        """Write that as JSON to a file, whole or not at all."""
        saved.FORMAT.save(path, self.to_json())

    @classmethod
    @reading_saved_data()
    def from_json(cls, text: str | bytes) -> Graph:
        """Return the graph that :meth:`to_json` gave."""
        return cls()._build(*saved.unpack(text))

    @classmethod
    def load(cls, path: PathLike) -> Graph:
        """Return the graph that :meth:`save` wrote. A file over 256 MiB is refused."""
        return saved.FORMAT.load(path, cls.from_json)

    def to_dot(
        self, depth: int | Literal["auto"] | None = "auto", *, expand: Iterable[str] = ()
    ) -> str:
        """Return Graphviz's DOT, coloured by type and with the critical path in red.

        Args:
            depth: Modules with this many parts in their path are drawn as one box each. None
                draws every node, and ``"auto"`` chooses what stays readable.
            expand: Modules to open all the same.
        """
        paths = [expand] if isinstance(expand, str) else list(expand)
        return to_dot(self._topology, {x.path: x.type for x in self.modules}, depth, paths)
