"""Norms of gradients, and the angles between them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import COLUMNS, measure
from gradkeel._distributed import local

_NORM, _NONFINITE = COLUMNS.index("norm"), COLUMNS.index("nonfinite")
# Some gradients' places with their table, for the host and for each GPU.
Readings = list[tuple[list[int], Tensor]]


def norms_of(grads: Sequence[Tensor]) -> NDArray[np.float64]:
    """Return each norm from one native read: NaN or inf just where an element is."""
    return norms_in(read_norms(grads))


def read_norms(grads: Sequence[Tensor]) -> Readings:
    """Start that read, without waiting for a GPU."""
    return measure(tuple(map(local, grads)))


def norms_in(readings: Readings) -> NDArray[np.float64]:
    norms = np.zeros(sum(len(indices) for indices, _ in readings))
    for indices, table in readings:
        rows = table.cpu().numpy()
        # The norm of finite float64 values can overflow.
        in_range = np.minimum(rows[:, _NORM], np.finfo(np.float64).max)
        norms[indices] = np.where(rows[:, _NONFINITE] > 0, rows[:, _NORM], in_range)
    return norms


def total_norm(norms: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def cosine(
    first: Mapping[str, Tensor], second: Mapping[str, Tensor], norms: tuple[float, float]
) -> float | None:
    if not all(0 < norm < math.inf for norm in norms):
        return None
    products = (
        (_unit(grad, norms[0]) * _unit(second[name], norms[1]).conj()).sum().item().real
        for name, grad in first.items()
        if name in second
    )
    return max(-1.0, min(1.0, math.fsum(products)))


def _unit(grad: Tensor, norm: float) -> Tensor:
    # A narrow type cannot hold the quotient, and float32 may not hold the norm.
    wide = torch.float32 if 1e-30 < norm < 1e30 else torch.float64
    return grad.to_dense().to(torch.promote_types(grad.dtype, wide)) / norm
