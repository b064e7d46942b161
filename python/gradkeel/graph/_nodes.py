"""The parts of a graph. Their annotations are what saved and handmade graphs are checked by."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, get_args

import torch
from msgspec import Meta

from gradkeel._results import Result

# Far above any real amount, and far below what sums of them could overflow a float.
MAX_COUNT = 10**40

Fields = dict[str, Any]  # Of a record that is not yet complete.
Count = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
Seconds = Annotated[float, Meta(ge=0, lt=1e40, description="a number of seconds, 0 or more")]
NodeId = str | int
# A dimension is None where it is ragged, as in a nested tensor.
Shape = tuple[Count | None, ...]

TYPES = (
    "arithmetic",
    "matmul",
    "activation",
    "normalization",
    "convolution",
    "pooling",
    "shape",
    "reduction",
    "attention",
    "embedding",
    "loss",
    "control_flow",
    "custom",
)
PRODUCT_TYPES = ("matmul", "convolution", "attention")
# The first five are there before the pass begins.
Kind = Literal[
    "parameter",
    "buffer",
    "optimizer_state",
    "input",
    "external",
    "activation",
    "gradient",
    "temporary",
]
KINDS = get_args(Kind)


@dataclass(frozen=True)
class Node(Result):
    """One operation. An amount that is not known is None.

    Attributes:
        id: Unique in its graph.
        type: One of thirteen, such as ``"matmul"``. By hand, an operator's name will do.
        dependencies: The nodes whose results it needs.
        op: The operator, such as ``"addmm"``.
        shape: Of its first result.
        dtype: Of the same. By hand, float32 if there is a shape.
        input_shapes: Of its tensor arguments.
        time: In seconds.
        flops: All of them.
        matmul_flops: Those in matrix products.
        bytes: The memory that it allocates for its results.
        traffic: The bytes that it reads and writes.
        parameters: How many elements of parameters it reads.
        module: The innermost one: "" for the model itself, None outside it.
        phase: ``"forward"``, ``"backward"``, which includes a checkpoint's recomputation, or
            ``"optimizer"``.
        file: With ``line``, the innermost line of your own code: that which called
            ``capture_graph``, if the model has none. A backward node has that of its forward node.
        line: The number of that line.
        library_line: Where it went on to in an installed package, if it did, such as
            ``"transformers/activations.py:66"``.
        traits: What the analyses need to know, such as ``"view"`` or ``"random"``.
        reads: Indices into the graph's values.
        writes: Likewise, those that it makes or changes.
        expression: Equal for nodes that compute the same from the same.
        depth: The most edges on a path to it. The graph fills this in.
        position: Its index in the graph's topological order.
    """

    id: NodeId
    type: str
    dependencies: Sequence[NodeId] = ()
    _: KW_ONLY
    op: str = ""
    shape: Shape | None = None
    dtype: str | None = None
    input_shapes: tuple[Shape, ...] = ()
    time: Seconds | None = None
    flops: Count | None = None
    matmul_flops: Count | None = None
    bytes: Count | None = None
    traffic: Count | None = None
    parameters: Count | None = None
    module: str | None = None
    phase: Literal["forward", "backward", "optimizer"] = "forward"
    file: str | None = None
    line: Count | None = None
    library_line: str | None = None
    traits: tuple[str, ...] = ()
    reads: tuple[Count, ...] = ()
    writes: tuple[Count, ...] = ()
    expression: Count | None = None
    depth: Count = 0
    position: Count = 0


@dataclass(frozen=True)
class Value(Result):
    """One piece of memory, which all views of it share.

    Attributes:
        name: That of the parameter, buffer or input, or else of the node that made it.
        kind: ``"parameter"``, ``"buffer"``, ``"optimizer_state"``, ``"input"``, ``"external"`` (any
            other tensor from before the pass), ``"activation"``, ``"gradient"`` (of a parameter or
            an input), or ``"temporary"`` (anything else from the backward pass or the optimizer).
        birth: The position of the node that made it. None if it was there before.
        death: The position of the last node that it was alive for. None if it outlives the pass.
        traits: Among ``"output"``, ``"saved"`` (by autograd), ``"kept"`` (by the model),
            ``"trainable"`` and ``"constant"``.
    """

    name: str
    kind: Kind
    bytes: Count | None = None
    shape: Shape | None = None
    dtype: str | None = None
    module: str | None = None
    birth: Count | None = None
    death: Count | None = None
    traits: tuple[str, ...] = ()


@dataclass(frozen=True)
class Module(Result):
    """A module of the model, with the parameters that it holds itself. A tied one counts once."""

    path: str
    type: str
    parameters: Count = 0


def enclosing(path: str | None) -> list[str]:
    """Return the modules around a path and the path itself, from the model inwards."""
    if not path:
        return [] if path is None else [""]
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def size_of(shape: Shape | None) -> int | None:
    return None if shape is None or None in shape else math.prod(shape)  # type: ignore[arg-type]


def item_size(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


def result_bytes(node: Node) -> int | None:
    """Return the size of a node's first result, which may be part of a larger storage."""
    size = size_of(node.shape)
    return node.bytes if size is None or node.dtype is None else size * item_size(node.dtype)
