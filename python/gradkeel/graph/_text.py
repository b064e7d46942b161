"""An analysis in words and rows, for a terminal and for a page."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from gradkeel._arguments import check_count
from gradkeel._text import some_of, text_table, wrapped
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import Node, enclosing
from gradkeel.graph._sums import by_module
from gradkeel.graph._units import UNKNOWN, in_bytes, in_flops, in_full, in_seconds

if TYPE_CHECKING:
    from gradkeel.graph._analysis import GraphAnalysis

_SCREEN_ROWS = 40
_MAX_FINDINGS = 8


class ModuleRow(NamedTuple):
    path: str
    depth: int
    cells: list[str]


def describe(analysis: GraphAnalysis, depth: int | None = None) -> str:
    figures = [line for name, text in headline(analysis) for line in wrapped(text, f"{name:<15}")]
    findings = analysis.opportunities or ()
    advice = [
        line for x in findings[:_MAX_FINDINGS] for line in wrapped(str(x), f"{x.priority:<8}")
    ]
    if len(findings) > _MAX_FINDINGS:
        advice.append(f"... and {len(findings) - _MAX_FINDINGS:,} smaller opportunities")
    parts = module_table(analysis, depth), "\n".join(figures), "\n".join(advice)
    return "\n\n".join(filter(None, parts))


def headline(analysis: GraphAnalysis) -> list[tuple[str, str]]:
    """Return the main figures that are known, each with its name."""
    flops, memory, paths = analysis.flops, analysis.memory, analysis.bottlenecks
    lines = [("Nodes", in_full(len(analysis._graph))), ("Parameters", in_full(analysis.parameters))]
    if flops and flops.total is not None:
        text = f"{flops.total:,}, of which {in_full(flops.matmul)} in matrix products"
        lines.append(
            ("FLOPs", text + (f"; {flops.intensity:.3g} a byte" if flops.intensity else ""))
        )
    if flops and flops.uncounted:
        ops = [f"{op} ({count:,})" for op, count in flops.uncounted.items()]
        lines.append(("Uncounted", some_of(ops, 10)))
    if memory and memory.peak:
        kinds = ", ".join(f"{kind} {in_bytes(size)}" for kind, size in memory.by_kind.items())
        lines.append(("Peak memory", f"{in_bytes(memory.peak)}: {kinds}"))
        lines.append(("Measured peak", in_bytes(memory.measured_peak)))
        lines.append(("Autograd saves", in_bytes(memory.saved or None)))
    lines.append(("Time", in_seconds(analysis.time)))
    if paths and paths.critical_path:
        lengths = {"time": in_seconds(paths.length), "flops": f"{in_flops(paths.length)}FLOPs"}
        length = f", {lengths[paths.measure]}" if paths.measure in lengths else ""
        lines.append(("Critical path", f"{len(paths.critical_path):,} nodes{length}"))
    if paths and paths.slow_nodes:
        slow = [f"{label_of(x)} ({in_seconds(x.time)})" for x in paths.slow_nodes]
        lines.append(("Slow nodes", some_of(slow, 3)))
    return [(name, text) for name, text in lines if text != UNKNOWN]


def label_of(node: Node) -> str:
    return f"{node.id} in {node.module}" if node.module else str(node.id)


def module_table(analysis: GraphAnalysis, depth: int | None) -> str:
    if depth is not None:
        check_count("depth", depth, 0)
    titles, rows = module_rows(analysis, depth, _SCREEN_ROWS)
    lines = [["  " * row.depth + (row.path or "(model)"), *row.cells] for row in rows]
    return "\n".join(text_table([["module", *titles], *lines], 2)) if rows else ""


def module_rows(
    analysis: GraphAnalysis, depth: int | None, limit: int
) -> tuple[list[str], list[ModuleRow]]:
    """Return the titles and a row for each module, as deep as ``limit`` rows allow by default."""
    graph, flops, memory = analysis._graph, analysis.flops, analysis.memory
    types = {module.path: module.type for module in graph.modules}
    parameters = by_module((x.path, x.parameters) for x in graph.modules) or by_module(
        (node.module, node.parameters) for node in graph
    )
    counts, times = flops.by_module if flops else {}, by_module((x.module, x.time) for x in graph)
    total = flops.total if flops else None
    columns = {
        "parameters": {path: in_full(count) for path, count in parameters.items()},
        "FLOPs": {path: in_flops(count).strip() for path, count in counts.items()},
        "share": {path: f"{count / total:.1%}" for path, count in counts.items()} if total else {},
        "at peak": {k: in_bytes(x) for k, x in memory.by_module.items()} if memory else {},
        "saved": {k: in_bytes(x) for k, x in memory.saved_by_module.items()} if memory else {},
        "time": {path: in_seconds(seconds) for path, seconds in times.items()},
    }
    columns = {"type": types} | {title: column for title, column in columns.items() if column}

    depths = {path: len(enclosing(path)) - 1 for path in _paths_in(graph)}
    if depth is None:
        sizes = Counter(depths.values())
        totals = itertools.accumulate(sizes[level] for level in range(len(sizes)))
        depth = max(sum(size <= limit for size in totals) - 1, 1)
    return list(columns), [
        ModuleRow(path, level, [column.get(path, UNKNOWN) for column in columns.values()])
        for path, level in depths.items()
        if level <= depth
    ]


def _paths_in(graph: Graph) -> list[str]:
    """Return all modules, each followed by those inside it."""
    named = [module.path for module in graph.modules] + [node.module for node in graph]
    paths = dict.fromkeys(outer for path in dict.fromkeys(named) for outer in enclosing(path))
    places = {path: index for index, path in enumerate(paths)}
    return sorted(paths, key=lambda path: [places[outer] for outer in enclosing(path)])
