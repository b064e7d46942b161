"""Graph."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from gradkeel._errors import reading_saved_data
from gradkeel._files import PathLike
from gradkeel._results import Convertible
from gradkeel.graph import _by_hand, _format
from gradkeel.graph._nodes import Module, Node, NodeId, Value
from gradkeel.graph._order import topological_order
from gradkeel.graph._validation import checked_count, checked_fields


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
        self._build([checked_fields(Node, node, index) for index, node in enumerate(nodes)])

    def _build(
        self,
        nodes: list[dict[str, Any]],
        values: list[Value] | None = None,
        modules: Iterable[Module] = (),
        measured_peak: int | None = None,
    ) -> Graph:
        for node in nodes:
            node["dependencies"] = tuple(dict.fromkeys(node.get("dependencies", ())))
            _by_hand.name_type(node)
        order = topological_order([x["id"] for x in nodes], [x["dependencies"] for x in nodes])
        if values is not None and order != sorted(order):
            raise ValueError("a graph with values must list its nodes in the order of running")
        nodes = [nodes[index] for index in order]
        self._places = {node["id"]: position for position, node in enumerate(nodes)}
        self._needs = [tuple(map(self._places.__getitem__, x["dependencies"])) for x in nodes]
        for position, (node, needs) in enumerate(zip(nodes, self._needs, strict=True)):
            node["position"] = position
            node["depth"] = max((nodes[need]["depth"] + 1 for need in needs), default=0)
        self.values = tuple(_by_hand.complete(nodes, self._places) if values is None else values)
        self.nodes = tuple(Node(**node) for node in nodes)
        self.modules = tuple(modules)
        self.measured_peak = measured_peak
        return self

    @functools.cached_property
    def _users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for position, needs in enumerate(self._needs):
            for need in needs:
                users[need].append(position)
        return users

    @functools.cached_property
    def _readers(self) -> list[list[int]]:
        readers: list[list[int]] = [[] for _ in self.values]
        for node in self.nodes:
            for index in node.reads:
                readers[index].append(node.position)
        return readers

    @functools.cached_property
    def _computing_edges(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """What each node needs and is needed by, with the views left out and looked through."""
        through: dict[int, list[int]] = {}
        needs: dict[int, list[int]] = {}
        users: dict[int, list[int]] = {}
        for node, direct in zip(self.nodes, self._needs, strict=True):
            own = list(dict.fromkeys(x for need in direct for x in through.get(need, (need,))))
            if "view" in node.traits:
                through[node.position] = sorted(own)[-1:]  # The last writer follows the others.
                continue
            needs[node.position], users[node.position] = own, []
            for need in own:
                users[need].append(node.position)
        return needs, users

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __contains__(self, node: object) -> bool:
        return (node.id if isinstance(node, Node) else node) in self._places

    def __getitem__(self, id: NodeId) -> Node:
        return self.nodes[self._places[id]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"<Graph of {len(self):,} nodes and {sum(map(len, self._needs)):,} edges>"

    def to_dict(self) -> dict[str, Any]:
        """Return the graph as plain data, in the versioned format."""
        return _format.pack(self.nodes, self.values, self.modules, self.measured_peak)

    def _json_pieces(self) -> Iterator[str]:
        yield json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: PathLike) -> None:
        """Write that as JSON to a file, whole or not at all."""
        _format.FORMAT.save(path, self.to_json())

    @classmethod
    @reading_saved_data()
    def from_json(cls, text: str | bytes) -> Graph:
        """Return the graph that :meth:`to_json` gave."""
        data = _format.FORMAT.parse(text)
        peak = checked_count("measured_peak", data.get("measured_peak"))
        return cls()._build(*_format.unpack(data), peak)

    @classmethod
    def load(cls, path: PathLike) -> Graph:
        """Return the graph that :meth:`save` wrote. A file over 256 MiB is refused."""
        return _format.FORMAT.load(path, cls.from_json)

    def to_dot(
        self, depth: int | Literal["auto"] | None = "auto", *, expand: Iterable[str] = ()
    ) -> str:
        """Return Graphviz's DOT, coloured by type and with the critical path in red.

        Args:
            depth: Modules with this many parts in their path are drawn as one box each. None
                draws every node, and ``"auto"`` chooses what stays readable.
            expand: Modules to open all the same.
        """
        from gradkeel.graph._dot import to_dot  # It builds on the analyses, which build on this.

        return to_dot(self, depth, [expand] if isinstance(expand, str) else list(expand))
