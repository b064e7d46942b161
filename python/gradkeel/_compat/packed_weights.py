"""Quantized weights, which torch packs into script objects or into tensor subclasses."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkeel._text import dtype_name

_PACKED_CLASSES = ("PackedParamsBase", "CellParamsBase")


class PackedWeights(NamedTuple):
    """The contents of a packed object, without the padding and scales that a back end adds.

    Attributes:
        shapes: The shape of each weight. A recurrent layer has two.
        dtype: The dtype of the weights.
        biases: The number of elements in the biases.
    """

    shapes: list[tuple[int, ...]]
    dtype: str
    biases: int
    bytes: int

    @property
    def weights(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def parameters(self) -> int:
        return self.weights + self.biases


def is_packed(value: Any) -> bool:
    return _class_of(value).endswith(_PACKED_CLASSES)


def packed_in(value: Any) -> list[Any]:
    """Return the packed objects among some arguments. Each one's hash is its address."""
    if isinstance(value, list | tuple):
        return [found for item in value for found in packed_in(item)]
    return [value] if is_packed(value) else []


def read_packed(packed: Any) -> PackedWeights:
    tensors = list(_unpacked(packed))
    weights = [x for x in tensors if x.dim() > 1]
    biases = [x for x in tensors if x.dim() == 1]
    # Weights that are packed as float16 come back as float32.
    size = sum(x.untyped_storage().nbytes() if x.is_quantized else 2 * x.numel() for x in weights)
    return PackedWeights(
        [tuple(x.shape) for x in weights],
        dtype_name(weights[0].dtype if weights[0].is_quantized else torch.float16),
        sum(x.numel() for x in biases),
        size + sum(x.nbytes for x in biases),
    )


def _class_of(value: Any) -> str:
    return str(value._type().qualified_name()) if isinstance(value, torch.ScriptObject) else ""


def _unpacked(packed: Any) -> Iterator[Tensor]:
    if _class_of(packed).endswith("CellParamsBase"):
        (_, own, _, _, layers), _ = packed.__getstate__()
        # Where there are layers, the cell's own tensors repeat their biases.
        parts = [x for layer in layers for x in _unpacked(layer)] or own
    elif ".sparse." in _class_of(packed):
        parts = torch.ops.sparse.qlinear_unpack(packed)
    else:
        parts = packed.unpack()
    yield from (x for x in ([parts] if isinstance(parts, Tensor) else parts) if torch.is_tensor(x))


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """A subclass, such as a quantized weight, may keep its values in smaller tensors."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for x in inner if isinstance(x, Tensor) for part in stored_parts(x)]
