"""Per-tensor numbers: numpy arrays on the host, and tensors on a GPU, where nothing may wait.

The host has float64 whatever the parameters' device, and numpy is much faster than torch on a few
values. Code that uses ``namespace_of`` is written once for both.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._compat.tensors import add_scalars

# Float64 values with a row for each tensor. On a GPU, they may not have been written yet.
Table = NDArray[np.float64] | Tensor
# Either kind, in code that is written for both.
Array = Any

_SAME = ("exp", "full_like", "isfinite", "isnan", "log", "sqrt", "stack", "where")
_NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in _SAME} | {"stack": np.array},
    maximum=np.maximum,
    minimum=np.minimum,
    may_hold=np.count_nonzero,
    arange_like=lambda _, size: np.arange(size),
)
_TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in _SAME},
    maximum=torch.clamp_min,
    minimum=torch.clamp_max,
    may_hold=lambda _: True,  # Finding out would synchronize.
    arange_like=lambda like, size: torch.arange(size, device=like.device),
)


def namespace_of(array: Array) -> SimpleNamespace:
    return _TORCH if isinstance(array, Tensor) else _NUMPY


def vector_like(like: Array, values: Sequence[float]) -> Array:
    if not isinstance(like, Tensor):
        return np.array(values, dtype=np.float64)
    # Launch arguments carry the values: a copy would synchronize, and a CUDA graph would lose it.
    vector = like.new_zeros(len(values))
    add_scalars(vector.unbind(), values)
    return vector


def take(table: Array, rows: Sequence[int]) -> Array:
    """Return these rows, without sending their indices to a GPU."""
    first, end = rows[0], rows[0] + len(rows)
    if list(rows) == list(range(first, end)):
        return table[first:end]
    return torch.stack([table[row] for row in rows]) if isinstance(table, Tensor) else table[rows]


def join(parts: Sequence[tuple[Sequence[int], Array]]) -> Table:
    """Return one table from parts, each with the places of its rows. It undoes ``take``."""
    tables = [table for _, table in parts]
    if len(tables) > 1:
        joined = torch.cat(tables) if isinstance(tables[0], Tensor) else np.concatenate(tables)
        tables = [take(joined, np.argsort([row for rows, _ in parts for row in rows]).tolist())]
    table: Table = tables[0]
    return table
