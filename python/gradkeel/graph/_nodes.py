"""The parts of a graph. Saved and hand-built graphs are validated against these annotations."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, get_args

import torch
from msgspec import Meta

from gradkeel._results import Result

# Far above any real amount, but small enough that sums of amounts cannot overflow a float.
MAX_COUNT = 10**40

Fields = dict[str, Any]  # The fields of a record that is still being built.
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
# Values of the first five kinds exist before the pass begins.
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
    """One operation in a graph. An amount that is not known is None.

    Attributes:
        id: A string or an integer that is unique in the graph.
        type: The category of the operation, such as ``"matmul"`` or ``"activation"``. When you
            build a node by hand, you may give an operator's name, such as ``"relu"``, instead.
        dependencies: The ids of the nodes whose results this node needs.
        op: The operator's name, such as ``"addmm"``.
        shape: The shape of the first result.
        dtype: The dtype of the first result. For a hand-built node with a shape, the default is
            float32.
        input_shapes: The shapes of the tensor arguments.
        time: How long the operation took, in seconds.
        flops: The operation's FLOPs.
        matmul_flops: The part of ``flops`` that is in matrix products.
        bytes: The memory that the operation allocates for its results.
        traffic: The bytes that the operation reads and writes.
        parameters: The number of parameter elements that the operation reads.
        module: The path of the innermost module that was running: ``""`` for the model itself, and
            None for an operation outside the model.
        phase: ``"forward"``, ``"backward"`` or ``"optimizer"``. The recomputation in activation
            checkpointing counts as ``"backward"``.
        file: The file of the innermost line of your own code that led to the operation. If the
            model contains no code of yours, this is the file that called ``capture_graph``. A
            backward node has the file and line of its forward node.
        line: The line number in that file.
        library_line: The line in an installed package that called the operator, if there is one,
            such as ``"transformers/activations.py:66"``.
        traits: Tags that the analyses use, such as ``"view"`` or ``"random"``.
        reads: The values that the operation reads, as indices into ``graph.values``.
        writes: The values that the operation creates or modifies, as indices into ``graph.values``.
        expression: A number that is equal for nodes that apply the same operator to the same
            inputs.
        depth: The number of edges on the longest path to this node. The graph sets it.
        position: The node's index in ``graph.nodes``. The graph sets it.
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
    """One tensor storage, which all views of the tensor share.

    Attributes:
        name: The name of the parameter, buffer or input, or else the id of the node that created
            the value.
        kind: ``"parameter"``, ``"buffer"``, ``"optimizer_state"``, ``"input"``, ``"external"`` (any
            other tensor that existed before the pass), ``"activation"``, ``"gradient"`` (of a
            parameter or an input), or ``"temporary"`` (anything else that the backward pass or the
            optimizer allocates).
        bytes: The size of the value.
        shape: The shape of the first tensor that was seen in this storage.
        dtype: The dtype of that tensor.
        module: The path of the module that owns or created the value.
        birth: The position of the node that created the value, or None if it existed before the
            pass.
        death: The position of the last node before the value was freed, or None if it outlives the
            pass.
        traits: Any of ``"output"``, ``"saved"`` (by autograd), ``"kept"`` (by the model, after the
            pass), ``"trainable"`` and ``"constant"``.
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
    """One module of the model.

    Attributes:
        path: The module's name in ``named_modules()``.
        type: The name of the module's class.
        parameters: The number of elements in the module's own parameters, without those of its
            submodules. A tied parameter counts in only one module.
    """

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
