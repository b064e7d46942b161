"""A graph's costs by module, as the rows of a table."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gradkeel.graph._analysis.flops import Flops
from gradkeel.graph._analysis.memory import Memory
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import enclosing
from gradkeel.graph._sums import by_key, by_module, known_sum
from gradkeel.graph._units import UNKNOWN, in_bytes, in_flops, in_full, in_seconds


class Cell(NamedTuple):
    amount: float | None
    text: str


class Row(NamedTuple):
    path: str
    type: str | None
    depth: int
    cells: dict[str, Cell]  # By the column's title.


class Costliest(NamedTuple):
    """The module whose own operators cost most. With submodules counted, the root would win."""

    path: str
    share: float
    measure: str

    def __str__(self) -> str:
        name = self.path or "(model)"
        return f"{name}, whose own operators take {self.share:.1%} of the {self.measure}"


def costliest_module(graph: Graph, flops: Flops | None) -> Costliest | None:
    """Return the costliest module by FLOPs, or else by time. Return None if there is only one."""
    measure = "FLOPs" if flops and flops.total else "time"
    costs = [(node.module, node.flops if measure == "FLOPs" else node.time) for node in graph]
    own = by_key((path, cost) for path, cost in costs if path is not None)
    total = known_sum(cost for _, cost in costs)
    if len(own) < 2 or not total:
        return None
    path, cost = next(iter(own.items()))
    return Costliest(path, cost / total, measure)


def module_table(
    graph: Graph, flops: Flops | None, memory: Memory | None, limit: int, depth: int | None = None
) -> tuple[list[str], list[Row]]:
    """Return the titles and a row for each module, as deep as ``limit`` rows allow by default."""
    types = {module.path: module.type for module in graph.modules}
    parameters = by_module((module.path, module.parameters) for module in graph.modules)
    parameters = parameters or by_module((node.module, node.parameters) for node in graph)
    counts, total = (flops.by_module, flops.total) if flops else ({}, None)
    shares = {path: count / total for path, count in counts.items()} if total else {}
    columns = {
        "parameters": _cells(parameters, in_full),
        "FLOPs": _cells(counts, in_flops),
        "share": _cells(shares, "{:.1%}".format),
        "at peak": _cells(memory.by_module if memory else {}, in_bytes),
        "saved": _cells(memory.saved_by_module if memory else {}, in_bytes),
        "time": _cells(by_module((node.module, node.time) for node in graph), in_seconds),
    }
    titles = [title for title, column in columns.items() if column]

    depths = {path: len(enclosing(path)) - 1 for path in _paths_in(graph)}
    if depth is None:
        sizes = Counter(depths.values())
        totals = itertools.accumulate(sizes[level] for level in range(len(sizes)))
        depth = max(sum(size <= limit for size in totals) - 1, 1)
    unknown = Cell(None, UNKNOWN)
    return titles, [
        Row(path, types.get(path), level, {x: columns[x].get(path, unknown) for x in titles})
        for path, level in depths.items()
        if level <= depth
    ]


def _cells(amounts: Mapping[str, float], in_words: Callable[[Any], str]) -> dict[str, Cell]:
    return {path: Cell(amount, in_words(amount).strip()) for path, amount in amounts.items()}


def _paths_in(graph: Graph) -> list[str]:
    """Return all modules, each followed by those inside it."""
    named = [module.path for module in graph.modules] + [node.module for node in graph]
    paths = dict.fromkeys(outer for path in dict.fromkeys(named) for outer in enclosing(path))
    places = {path: index for index, path in enumerate(paths)}
    return sorted(paths, key=lambda path: [places[outer] for outer in enclosing(path)])
