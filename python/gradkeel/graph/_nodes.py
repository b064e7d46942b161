"""The parts of a graph."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from gradkeel._results import Result

NodeId = str | int
# A dimension is None where it is ragged, as in a nested tensor.
Shape = tuple[int | None, ...]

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
# The first four are there before the pass begins.
KINDS = ("parameter", "buffer", "input", "external", "activation", "gradient", "temporary")


@dataclass(frozen=True)
class Node(Result):
    """One operation. A figure that is not known is None.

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
        phase: ``"forward"`` or ``"backward"``, which includes a checkpoint's recomputation.
        file: With ``line``, the innermost source line outside torch. A backward node has that of
            its forward node.
        line: The number of that line.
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
    time: float | None = None
    flops: int | None = None
    matmul_flops: int | None = None
    bytes: int | None = None
    traffic: int | None = None
    parameters: int | None = None
    module: str | None = None
    phase: str = "forward"
    file: str | None = None
    line: int | None = None
    traits: tuple[str, ...] = ()
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    expression: int | None = None
    depth: int = 0
    position: int = 0


@dataclass(frozen=True)
class Value(Result):
    """One piece of memory, which all views of it share.

    Attributes:
        name: That of the parameter, buffer or input, or else of the node that made it.
        kind: ``"parameter"``, ``"buffer"``, ``"input"``, ``"external"`` (any other tensor from
            before the pass), ``"activation"``, ``"gradient"`` (of a parameter or an input), or
            ``"temporary"`` (anything else from the backward pass).
        birth: The position of the node that made it. None if it was there before.
        death: The position of the last node that it was alive for. None if it outlives the pass.
        traits: Among ``"output"``, ``"saved"`` (by autograd), ``"kept"`` (by the model),
            ``"trainable"`` and ``"constant"``.
    """

    name: str
    kind: str
    bytes: int | None = None
    shape: Shape | None = None
    dtype: str | None = None
    module: str | None = None
    birth: int | None = None
    death: int | None = None
    traits: tuple[str, ...] = ()


@dataclass(frozen=True)
class Module(Result):
    """A module of the model, with the parameters that it holds itself. A tied one counts once."""

    path: str
    type: str
    parameters: int = 0


def enclosing(path: str | None) -> list[str]:
    """Return the modules around a path and the path itself, from the model inwards."""
    if not path:
        return [] if path is None else [""]
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def size_of(shape: Shape | None) -> int | None:
    sizes = [size for size in shape or () if size is not None]
    return math.prod(sizes) if shape is not None and len(sizes) == len(shape) else None


def item_size(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


def result_bytes(node: Node) -> int | None:
    """Return the size of a node's first result, which may be part of a larger storage."""
    size = size_of(node.shape)
    return node.bytes if size is None or node.dtype is None else size * item_size(node.dtype)
