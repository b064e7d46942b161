"""A graph as Graphviz's DOT."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import graphviz

from gradkeel._arguments import check_count
from gradkeel._text import printable
from gradkeel.graph._nodes import Node, enclosing
from gradkeel.graph._sums import by_key, known_sum
from gradkeel.graph._topology import Topology
from gradkeel.graph._units import in_flops, in_seconds

COLOURS = {
    "arithmetic": "#fff2b3",
    "matmul": "#a6cee3",
    "activation": "#b2df8a",
    "normalization": "#fdbf6f",
    "convolution": "#8dd3c7",
    "pooling": "#ccebc5",
    "shape": "#eeeeee",
    "reduction": "#fccde5",
    "attention": "#cab2d6",
    "embedding": "#e5d8bd",
    "loss": "#fb9a99",
    "control_flow": "#bdbdbd",
    "custom": "#ffffff",
}
_CRITICAL = {"color": "#d7191c", "penwidth": "2.5"}
# Edges for saved activations should not pull the forward and backward passes together.
_BETWEEN_PASSES = {"style": "dashed", "color": "#bbbbbb", "constraint": "false"}
_READABLE_BOXES = 90
_MAX_LABEL = 200


class _Box(NamedTuple):
    """One box in the drawing: a collapsed module in one phase, or a single node."""

    phase: str
    module: str | None
    position: int | None


def to_dot(topology: Topology, types: dict[str, str], depth: Any, expand: list[str]) -> str:
    """``types`` has each module's class name. The rest is as for ``Graph.to_dot``."""
    nodes = topology.nodes
    paths = {x: enclosing(x) for x in {node.module for node in nodes}}
    if unknown := set(expand) - {outer for own in paths.values() for outer in own}:
        raise ValueError(
            f"cannot expand {min(unknown)!r}: no node of the graph is in a module with that path"
        )
    if is_auto := depth == "auto":
        depth = _readable_depth(nodes, paths)
    elif depth is not None:
        check_count("depth", depth, 0)
    boxes = _boxes(nodes, paths, depth, expand)
    if is_auto and len(set(boxes.values())) > _READABLE_BOXES:
        boxes = _with_loops_rolled(nodes, boxes)
    members = defaultdict(list)
    for position, box in boxes.items():
        members[box].append(nodes[position])
    names = {box: f"n{index}" for index, box in enumerate(members)}
    path = topology.longest_path(topology.path_lengths(topology.weights()[1]))
    critical = [boxes[position] for position in path if position in boxes]

    dot = graphviz.Digraph(
        graph_attr={"fontname": "Helvetica", "fontsize": "10", "ranksep": "0.25", "labeljust": "l"},
        node_attr={"fontname": "Helvetica", "fontsize": "10", "shape": "box", "height": "0.3"},
        edge_attr={"arrowsize": "0.6", "color": "#555555"},
    )
    _add_boxes(dot, types, members, names, set(critical))
    needs = topology.without_views[0] if depth is not None else dict(enumerate(topology.needs))
    critical_edges = set(itertools.pairwise(critical))
    edges = dict.fromkeys((boxes[x], boxes[user]) for user, own in needs.items() for x in own)
    for tail, head in edges:
        if tail == head:
            continue
        style = {} if tail.phase == head.phase else _BETWEEN_PASSES
        dot.edge(names[tail], names[head], **_CRITICAL if (tail, head) in critical_edges else style)
    return str(dot.source)


def _boxes(
    nodes: Sequence[Node],
    paths: dict[str | None, list[str]],
    depth: int | None,
    expand: Iterable[str],
) -> dict[int, _Box]:
    """Return the box of each node that is drawn. Views are drawn only if ``depth`` is None."""
    if depth is None:
        return {node.position: _Box(node.phase, node.module, node.position) for node in nodes}
    opened = {outer for path in expand for outer in enclosing(path)}
    closed = {
        module: next((outer for outer in own[depth:] if outer not in opened), None)
        for module, own in paths.items()
    }
    return {
        node.position: _Box(node.phase, node.module, node.position)
        if closed[node.module] is None
        else _Box(node.phase, closed[node.module], None)
        for node in nodes
        if "view" not in node.traits
    }


def _with_loops_rolled(nodes: Sequence[Node], boxes: dict[int, _Box]) -> dict[int, _Box]:
    """Give one box to all the times that a line calls the same operator."""
    firsts: dict[object, _Box] = {}
    rolled = dict(boxes)
    for position, box in boxes.items():
        node = nodes[position]
        if box.position is not None and (node.file or node.library_line):
            key = box.phase, box.module, node.file, node.line, node.library_line, node.op
            rolled[position] = firsts.setdefault(key, box)
    return rolled


def _readable_depth(nodes: Sequence[Node], paths: dict[str | None, list[str]]) -> int | None:
    if len(nodes) <= _READABLE_BOXES:
        return None
    for depth in range(max(map(len, paths.values())), 1, -1):
        if len(set(_boxes(nodes, paths, depth, ()).values())) <= _READABLE_BOXES:
            return depth
    return 1


def _add_boxes(
    dot: graphviz.Digraph,
    types: dict[str, str],
    members: dict[_Box, list[Node]],
    names: dict[_Box, str],
    critical: set[_Box],
) -> None:
    clusters: dict[tuple[str, str], graphviz.Digraph] = {}
    for box, nodes in members.items():
        around = enclosing(box.module)[1 : None if box.position is not None else -1]
        for path in around:
            if (box.phase, path) not in clusters:
                label = _text(path if box.phase == "forward" else f"{path} ({box.phase})")
                style = {"label": label, "style": "rounded", "color": "#999999"}
                name = f"cluster_{len(clusters)}"
                clusters[box.phase, path] = graphviz.Digraph(name, graph_attr=style)
        main_type = next(iter(by_key((node.type, node.flops or 0) for node in nodes)))
        (clusters[box.phase, around[-1]] if around else dot).node(
            names[box],
            _label(box, nodes, types),
            fillcolor=COLOURS[main_type],
            style="filled" if box.position is None else "filled,rounded",
            **(_CRITICAL if box in critical else {}),
        )
    # A subgraph is copied into its parent, so the inner ones must be whole first.
    for (phase, path), cluster in sorted(clusters.items(), key=lambda x: -len(enclosing(x[0][1]))):
        clusters.get((phase, path.rpartition(".")[0]), dot).subgraph(cluster)


def _label(box: _Box, nodes: list[Node], types: dict[str, str]) -> str:
    flops, seconds = known_sum(x.flops for x in nodes), known_sum(x.time for x in nodes)
    costs = [f"{in_flops(flops)}FLOPs" if flops else "", in_seconds(seconds) if seconds else ""]
    if box.position is None:
        title = f"{box.module or '(model)'} {types.get(box.module or '', '')}".strip()
        details = [f"{len(nodes):,} nodes" if len(nodes) > 1 else nodes[0].op]
    else:
        node = nodes[0]
        title = str(node.id) if str(node.id).startswith(node.op) else f"{node.id}: {node.op}"
        shape = "x".join("?" if size is None else str(size) for size in node.shape or ())
        details = [f"{len(nodes):,} times" if len(nodes) > 1 else "", shape]
    phase = "" if box.phase == "forward" else box.phase
    return _text(title, ", ".join(filter(None, [phase, *details, *costs])))


def _text(*lines: str) -> str:
    """Return an escaped label, since Graphviz interprets backslashes, ``<``, ``>`` and ``&``."""
    escaped = (graphviz.escape(printable(x)[:_MAX_LABEL].replace("&", "&amp;")) for x in lines if x)
    text: str = graphviz.nohtml("\\n".join(escaped))
    return text
