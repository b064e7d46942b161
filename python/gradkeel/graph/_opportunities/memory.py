"""Opportunities to save memory: large tensors, wide dtypes, and activation checkpointing."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from gradkeel._text import some_of
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import PRODUCT_TYPES, Node, Value, enclosing, item_size
from gradkeel.graph._opportunities.findings import Match, Saving
from gradkeel.graph._sums import known_sum, timeline_of, total_bytes
from gradkeel.graph._units import in_bytes, in_flops

# Checkpointing is suggested only if it lowers the peak by more than this fraction.
_LEAST_SHARE = 0.05
_LEAST_VALUES_FOR_SEGMENTS = 12

# Each value that autograd saves, with the nodes that make and read it.
_Saved = list[tuple[Value, list[Node]]]


def large_tensors(graph: Graph, threshold: float) -> Iterator[Match]:
    # A gradient, and each term that is added into it, cannot be smaller than its parameter.
    weights = {value.bytes for value in graph.values if value.kind == "parameter"}
    for value in graph.values:
        is_gradient = value.kind in ("gradient", "temporary") and value.bytes in weights
        is_large = (size := value.bytes or 0) > threshold and not is_gradient
        if (
            is_large
            and value.birth is not None
            and (node := graph.nodes[value.birth]).phase != "optimizer"
        ):
            message = f"{node.op} allocates a tensor of {in_bytes(size)}"
            yield Match("large_tensor", message, (node,), Saving(memory=size - int(threshold)))


def wide_products(graph: Graph) -> Iterator[Match]:
    for dtype in ("float64", "float32"):
        products = (x for x in graph if x.type in PRODUCT_TYPES and x.dtype == dtype)
        nodes = [
            x for x in products if "narrow_operands" not in x.traits and x.phase != "optimizer"
        ]
        if nodes:
            nodes.sort(key=lambda node: (node.phase != "forward", -(node.flops or 0)))
            traffic = known_sum(node.traffic for node in nodes)
            saving = Saving(traffic=traffic and traffic - 2 * traffic // item_size(dtype))
            yield Match("lower_precision", f"Matrix products run in {dtype}", nodes, saving)


class _Plan(NamedTuple):
    inner: dict[int, list[Value]]  # By block.
    starts: dict[int, int]  # The position at which each block's backward pass begins.
    modules: list[str]
    segment: int  # How many modules, or else saved values, make one block.

    def freed_bytes(self) -> int:
        return sum(map(total_bytes, self.inner.values()))


def checkpoint_blocks(graph: Graph) -> Iterator[Match]:
    if all(node.phase == "forward" for node in graph):
        return
    timeline = timeline_of(graph.values, len(graph))
    checkpointed = {node.module for node in graph if "recomputed" in node.traits}
    saved = [
        (value, [graph.nodes[index] for index in (value.birth, *readers)])
        for value, readers in zip(graph.values, graph._readers, strict=True)
        if "saved" in value.traits and value.bytes and value.birth is not None
        if value.module not in checkpointed
    ]
    # Computing a plan's peak takes a pass over the graph, so only the most promising are tried.
    by_module = sorted(_module_plans(graph, saved), key=_Plan.freed_bytes, reverse=True)[:8]
    for plans in (by_module, [] if checkpointed else list(_segment_plans(saved))):
        peaks = [_peak_with(plan, timeline) for plan in plans]
        if peaks and (saving := max(timeline) - min(peaks)) > _LEAST_SHARE * max(timeline):
            yield _match(graph, saving, plans[peaks.index(min(peaks))])
            return


def _module_plans(graph: Graph, values: _Saved) -> Iterator[_Plan]:
    """Yield a plan for each set of sibling modules."""
    firsts = {x.module: x.position for x in reversed(graph.nodes) if x.phase == "backward"}
    backward_starts = {
        outer: firsts[path]
        for path in sorted(firsts, key=lambda x: -firsts[x])
        for outer in enclosing(path)
    }
    saved = defaultdict(list)  # Under each parent: a value, and the children that touch it.
    for value, nodes in values:
        paths = [enclosing(x) for x in {node.module for node in nodes if node.phase == "forward"}]
        for depth, parent in enumerate(enclosing(value.module)[:-1]):
            if all(len(path) > depth + 1 and path[depth] == parent for path in paths):
                saved[parent].append((value, {path[depth + 1] for path in paths}))

    children = defaultdict(list)
    for module in graph.modules:
        if module.path:
            children[module.path.rpartition(".")[0]].append(module.path)
    types = {module.path: module.type for module in graph.modules}
    for parent, touched in saved.items():
        own = children[parent]
        lengths = {1, math.isqrt(len(own))} if types.get(parent) == "Sequential" else {1}
        for length in sorted(filter(None, lengths)):
            block_of = {path: index // length for index, path in enumerate(own)}
            inner = _inner_values(touched, block_of)
            chosen = [path for path in own if block_of[path] in inner]
            starts: dict[int, int] = {}
            for path in chosen:
                start = backward_starts.get(path, len(graph))
                starts[block_of[path]] = min(start, starts.get(block_of[path], start))
            yield _Plan(inner, starts, chosen, length)


def _segment_plans(saved: _Saved) -> Iterator[_Plan]:
    """Yield a plan for a loop whose body is no module of its own: equal segments of the pass."""
    if len(saved) < _LEAST_VALUES_FOR_SEGMENTS:
        return
    length = math.isqrt(len(saved))
    inner, starts = {}, {}
    for block, first in enumerate(range(0, len(saved), length)):
        inside = saved[first : first + length][:-1]  # The last is the next segment's input.
        uses = [x.position for _, nodes in inside for x in nodes if x.phase == "backward"]
        if uses:
            inner[block], starts[block] = [value for value, _ in inside], min(uses)
    if inner:
        yield _Plan(inner, starts, [], length)


def _inner_values(
    values: list[tuple[Value, set[str]]], block_of: dict[str, int]
) -> dict[int, list[Value]]:
    """Return, by block, the saved values that only that block uses. A checkpoint frees these."""
    inner = defaultdict(list)
    for value, touching in values:
        found = {block_of.get(path) for path in touching}
        if len(found) == 1 and (block := found.pop()) is not None:
            inner[block].append(value)
    return inner


def _peak_with(plan: _Plan, timeline: list[int]) -> int:
    """Return the peak if each block's values are freed from its end until its backward pass."""
    changes = [0] * len(timeline)
    for block, values in plan.inner.items():
        end = max(value.birth or 0 for value in values) + 1
        start = min(plan.starts[block], *(value.death or 0 for value in values))
        if end < start:
            changes[end] -= total_bytes(values)
            changes[start] += total_bytes(values)
    return max(x + change for x, change in zip(timeline, accumulate(changes), strict=True))


def _match(graph: Graph, saving: int, plan: _Plan) -> Match:
    if plan.modules:
        inside = set(plan.modules)
        paths = {x for x in {node.module for node in graph} if not inside.isdisjoint(enclosing(x))}
        nodes = [node for node in graph if node.phase == "forward" and node.module in paths]
        what = some_of(plan.modules, 3)
        what += f", in segments of {plan.segment}," if plan.segment > 1 else ""
    else:
        births = [value.birth or 0 for own in plan.inner.values() for value in own]
        nodes = list(graph.nodes[min(births) : max(births) + 1])
        what = f"{len(plan.inner)} equal segments of the forward pass"
    cost = in_flops(sum(node.flops or 0 for node in nodes))
    message = (
        f"The activations of {what} could be recomputed in the backward pass instead of stored, "
        f"at a cost of {cost}FLOPs"
    )
    return Match("checkpoint", message, nodes, Saving(memory=saving))
