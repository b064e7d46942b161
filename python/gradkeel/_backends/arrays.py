"""Per-tensor numbers: numpy arrays on the host, and tensors on a GPU, which must not synchronize.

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

_MATH = ("exp", "isfinite", "log", "sqrt")
_NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in (*_MATH, "full_like", "maximum", "minimum", "where")},
    table=lambda columns: np.array(columns).T,
    may_hold=np.count_nonzero,
)
# For a single row. Operations on numpy's scalars are ten times faster than on its arrays.
_SCALAR = SimpleNamespace(
    **{name: getattr(np, name) for name in _MATH},
    full_like=lambda _, value: np.float64(value),
    maximum=max,
    minimum=min,
    where=lambda condition, x, y: np.float64(x if condition else y),
    table=lambda columns: np.array([columns], dtype=np.float64),
    may_hold=bool,
)
_TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*_MATH, "full_like", "where")},
    maximum=torch.clamp_min,
    minimum=torch.clamp_max,
    table=lambda columns: torch.stack(list(columns), dim=1),
    may_hold=lambda _: True,  # Finding out would synchronize.
)


def namespace_of(column: Array) -> SimpleNamespace:
    if isinstance(column, float):
        return _SCALAR
    return _NUMPY if isinstance(column, np.ndarray) else _TORCH


def columns_of(rows: Array) -> Array:
    """Return a table's columns, or a vector as a column. A single row on the host gives scalars."""
    if isinstance(rows, np.ndarray):
        return rows[0] if len(rows) == 1 else rows.T
    return rows.t()


def vector_like(like: Array, values: Sequence[float]) -> Array:
    if not isinstance(like, Tensor):
        return np.array(values, dtype=np.float64)
    # Launch arguments carry the values: a copy would synchronize, and a CUDA graph would lose it.
    vector = like.new_zeros(len(values))
    add_scalars(vector.unbind(), values)
    return vector


def take(table: Array, rows: list[int]) -> Array:
    """Return these rows of a table or a vector, without sending their indices to a GPU."""
    first, end = rows[0], rows[0] + len(rows)
    if rows == list(range(first, end)):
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
