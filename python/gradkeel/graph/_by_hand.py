"""Deriving, for a hand-built graph, the fields that a capture would have recorded."""

import functools
import re

from gradkeel.graph._costs.op_types import type_of
from gradkeel.graph._costs.other_flops import FOR_EACH_INPUT
from gradkeel.graph._nodes import PRODUCT_TYPES, TYPES, Fields, Kind, Value, item_size, size_of

_SOURCES = ("input", "parameter", "constant")


@functools.lru_cache(maxsize=4096)
def op_and_type(stated: str) -> tuple[str, str]:
    """Return a node's operator and type, from the type or the operator that it was given."""
    given = re.sub(r"^(aten(::|\.)|torch\.(nn\.)?)|\.\w+$", "", stated.strip())
    # LeakyReLU and MSELoss are leaky_relu and mse_loss; MatMul and Conv2D stay whole.
    joined = re.sub(r"[ -]", "_", given).strip("_").lower()
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])(?!LU)|(?=Loss)", "_", given).strip("_").lower()
    name = next((x for x in (joined, parted) if x in TYPES or type_of(x) != "custom"), None)
    return name or stated, name if name in TYPES else type_of(name or "")


def complete(nodes: list[Fields]) -> list[Value]:
    """Fill in what follows from the shapes, and return one value for each of the ordered nodes."""
    places = {node["id"]: node["position"] for node in nodes}
    last_uses = {places[need]: x["position"] for x in nodes for need in x["dependencies"]}
    expressions: dict[object, int] = {}
    has_outputs = any(node["op"] == "output" for node in nodes)
    values = []
    for position, node in enumerate(nodes):
        reads = tuple(places[need] for need in node["dependencies"])
        node["reads"], node["writes"] = reads, (position,)
        _derive_costs(node, [nodes[index] for index in reads])
        node.setdefault("traits", _traits(node))
        # Two nodes given only a type, such as "arithmetic", may be different operators.
        is_specific = node["op"] not in TYPES or (node["op"] == "matmul" and len(reads) > 1)
        if reads and node["type"] != "custom" and is_specific:
            key = node["op"], reads, node.get("shape"), node.get("dtype")
            node.setdefault("expression", expressions.setdefault(key, position))

        is_resident = node["op"] in _SOURCES and not reads
        is_output = node["op"] == "output" if has_outputs else position not in last_uses
        death = None if is_resident or is_output else last_uses.get(position, position)
        traits = ("output",) if is_output else ("constant",) if node["op"] == "constant" else ()
        kind: Kind = node["op"].replace("constant", "external") if is_resident else "activation"
        birth = None if is_resident else position
        known = {key: node[key] for key in ("bytes", "shape", "dtype", "module") if key in node}
        name = str(node["id"])
        values.append(Value(name, kind, birth=birth, death=death, traits=traits, **known))
    return values


def _traits(node: Fields) -> tuple[str, ...]:
    op = node["op"].lower()
    if not node["dependencies"]:
        return ("source",)
    if "dropout" in op or "rand" in op:
        return ("random",)
    is_elementwise = node["type"] in ("arithmetic", "activation") and "softmax" not in op
    return ("pointwise",) if is_elementwise else ()


def _derive_costs(node: Fields, inputs: list[Fields]) -> None:
    size = size_of(node.get("shape"))
    if size is not None:
        node.setdefault("bytes", size * item_size(node.setdefault("dtype", "float32")))
        if node["op"] == "parameter":
            node.setdefault("parameters", size)
    if all("shape" in each for each in inputs):
        node.setdefault("input_shapes", tuple(each["shape"] for each in inputs))
    if inputs and all("bytes" in each for each in (node, *inputs)):
        node.setdefault("traffic", sum(each["bytes"] for each in (node, *inputs)))
    if "flops" not in node and (flops := _flops(node, size)) is not None:
        node["flops"] = flops
    if "flops" in node:
        node.setdefault("matmul_flops", node["flops"] if node["type"] in PRODUCT_TYPES else 0)


def _flops(node: Fields, size: int | None) -> int | None:
    kind, shapes = node["type"], node.get("input_shapes", ())
    first = shapes[0] if shapes else None
    if "matmul_flops" in node:
        return int(node["matmul_flops"])
    if kind in ("shape", "embedding", "control_flow"):
        return 0
    if kind == "reduction":
        return size_of(first)
    if size is None:
        return None
    if kind == "matmul" and node["op"].lower() in ("matmul", "mm", "bmm", "linear", "mv", "dot"):
        # The dependencies may name the weight first.
        left = next((x for x in shapes if x[:-1] == node["shape"][:-1]), first)
        return 2 * size * left[-1] if left and left[-1] is not None else None
    if kind in ("arithmetic", "activation"):
        return size * FOR_EACH_INPUT.get(node["op"].lower(), 1)
    return None
