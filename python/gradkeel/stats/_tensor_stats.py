"""tensor_stats and its result."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import COLUMNS, check_isa, measure, measure_in_place
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import whole
from gradkeel._results import Result
from gradkeel._tensors import is_freed

_MAX_PRINTED_ROWS = 20
_FIELDS = ("norm", "l1", "mean", "std", "min", "max", "entropy", "zeros", "nonfinite")
_PLACES = {name: COLUMNS.index(name) for name in _FIELDS}
_COUNTS = ("zeros", "nonfinite")


@dataclass(frozen=True, eq=False)
class TensorStats(Result):
    """The result of :func:`~gradkeel.tensor_stats`: NumPy arrays with one entry for each tensor.

    For an empty tensor, ``mean``, ``std``, ``min`` and ``max`` are NaN.

    Attributes:
        norm: The L2 norm, ``sqrt(sum(x**2))``.
        l1: The L1 norm, ``sum(|x|)``.
        mean: The mean.
        std: The population standard deviation, as from ``torch.std(x, correction=0)``.
        min: The smallest value.
        max: The largest value.
        entropy: ``-sum(q * ln(q))`` with ``q = |x| / l1``, or 0 if ``l1`` is 0. It is high when the
            elements have similar magnitudes, and low when a few elements dominate.
        zeros: The number of elements that are zero.
        nonfinite: The number of elements that are NaN or infinite. Such elements propagate to the
            other statistics, as they do in PyTorch.
    """

    norm: NDArray[np.float64]
    l1: NDArray[np.float64]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    min: NDArray[np.float64]
    max: NDArray[np.float64]
    entropy: NDArray[np.float64]
    zeros: NDArray[np.int64]
    nonfinite: NDArray[np.int64]

    if not TYPE_CHECKING:  # To a type checker, it would make any name a field.

        def __getattr__(self, name: str) -> NDArray[Any]:
            """Build each array on first access. All nine cost more than reading a small tensor."""
            if name not in _PLACES or "_rows" not in vars(self):
                raise AttributeError(f"TensorStats has no attribute {name!r}")
            array = self._rows[:, _PLACES[name]]
            return vars(self).setdefault(name, array.astype(np.int64) if name in _COUNTS else array)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_table" in state:  # Older pickles have a table with a row for each field.
            rows = dict(zip(_FIELDS, state.pop("_table"), strict=True))
            state |= rows | {name: rows[name].astype(np.int64) for name in _COUNTS}
        vars(self).update(state)

    def __str__(self) -> str:
        count = len(self.norm)
        lines = ["tensor" + "".join(f"{name:>11}" for name in _FIELDS)]
        for index in range(min(count, _MAX_PRINTED_ROWS)):
            values = (getattr(self, name)[index].item() for name in _FIELDS)
            cells = (f"{x:>11.4g}" if isinstance(x, float) else f"{x:>11}" for x in values)
            lines.append(f"{index:>6}" + "".join(cells))
        if count > _MAX_PRINTED_ROWS:
            lines.append(f"... and {count - _MAX_PRINTED_ROWS} more")
        return "\n".join(lines)


def tensor_stats(tensors: Iterable[Tensor]) -> TensorStats:
    """Compute nine statistics for each tensor, in one pass over its memory.

    Dense float16, bfloat16, float32 and float64 tensors on the CPU or a CUDA device are read in
    place, in one native call for each device. Other tensors on those devices are copied first, one
    at a time. A DTensor is gathered first, so all its ranks must make the call. Tensors on other
    devices are measured with torch operations.

    Args:
        tensors: The tensors to measure, such as ``[p.grad for p in model.parameters()]``. They may
            differ in shape, dtype and device.

    Returns:
        An array for each statistic, with the entries in the order of ``tensors``.

    Raises:
        TypeError: ``tensors`` is a single tensor, or an item is not a tensor or is nested, sparse,
            complex or quantized.
        ValueError: A tensor is a meta or fake tensor, or its storage was freed.

    Example:
        >>> stats = tensor_stats([torch.tensor([3.0, -4.0, 0.0]), torch.ones(2, 2)])
        >>> stats.norm
        array([5., 2.])
        >>> stats.zeros
        array([1, 0])
    """
    if isinstance(tensors, Tensor):
        raise TypeError("tensor_stats takes a list of tensors, not a single tensor: pass [tensor]")
    check_isa()
    tensors = tuple(tensors)
    table, declined = measure_in_place(tensors)
    for index in declined:
        _check(index, tensors[index])
        ((_, row),) = measure((whole(tensors[index].detach()),))
        table[index] = row[0].cpu().numpy()
    stats = object.__new__(TensorStats)
    vars(stats)["_rows"] = table
    return stats


def _check(index: int, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        hint = ": leave out parameters that have no gradient" if tensor is None else ""
        raise TypeError(f"tensors[{index}] is {type(tensor).__name__}, not a tensor{hint}")
    if tensor.is_nested:
        raise TypeError(f"tensors[{index}] is a nested tensor: pass the tensors from its unbind()")
    if tensor.layout != torch.strided:
        raise TypeError(f"tensors[{index}] is {tensor.layout}: convert it with to_dense()")
    if tensor.is_complex():
        raise TypeError(f"tensors[{index}] is complex: convert it with torch.view_as_real()")
    if tensor.is_quantized:
        raise TypeError(f"tensors[{index}] is quantized: convert it with dequantize()")
    if not has_values(tensor) or is_freed(tensor):
        raise ValueError(
            f"tensors[{index}] has no values: it is a meta or fake tensor, or its storage was freed"
        )
