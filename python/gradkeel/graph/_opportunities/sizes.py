"""Tensors that are larger, or wider, than they need be."""

from collections.abc import Iterator

from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import PRODUCT_TYPES, item_size
from gradkeel.graph._opportunities.findings import Match, Saving
from gradkeel.graph._sums import known_sum
from gradkeel.graph._units import in_bytes


def large_tensors(graph: Graph, threshold: float) -> Iterator[Match]:
    # The parts of a parameter's gradient must be as large as it is.
    weights = {value.bytes for value in graph.values if value.kind == "parameter"}
    for value in graph.values:
        is_gradient = value.kind in ("gradient", "temporary") and value.bytes in weights
        if value.birth is not None and (value.bytes or 0) > threshold and not is_gradient:
            node, size = graph.nodes[value.birth], value.bytes or 0
            message = f"{node.op} makes a tensor of {in_bytes(size)}"
            yield Match("large_tensor", message, (node,), Saving(memory=size - int(threshold)))


def wide_products(graph: Graph) -> Iterator[Match]:
    for dtype in ("float64", "float32"):
        products = (x for x in graph if x.type in PRODUCT_TYPES and x.dtype == dtype)
        nodes = [x for x in products if "narrow_operands" not in x.traits]
        if nodes:
            nodes.sort(key=lambda node: (node.phase != "forward", -(node.flops or 0)))
            traffic = known_sum(node.traffic for node in nodes)
            saving = Saving(traffic=traffic and traffic - 2 * traffic // item_size(dtype))
            yield Match("lower_precision", f"Matrix products run in {dtype}", nodes, saving)
