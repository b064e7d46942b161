"""Norms of gradients, and the angles between them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import COLUMNS, measure
from gradkeel._distributed import (
    add_up_shards,
    is_distributed,
    local,
    reduce_shard_norms,
    shard_like,
)

_NORM, _NONFINITE = COLUMNS.index("norm"), COLUMNS.index("nonfinite")
# For each device: the indices of its gradients, and the table of their statistics.
Readings = list[tuple[list[int], Tensor]]


def norms_of(grads: Sequence[Tensor]) -> NDArray[np.float64]:
    """Return each gradient's norm, which is NaN or inf only if an element of the gradient is."""
    return norms_in(read_norms(grads))


def whole_norms(grads: Sequence[Tensor]) -> NDArray[np.float64]:
    """Like ``norms_of``, but over all shards. All ranks that hold a shard must call it together."""
    norms = norms_of(grads)
    spread = {index: grad for index, grad in enumerate(grads) if is_distributed(grad)}
    if spread:
        own = torch.from_numpy(norms[list(spread)])
        norms[list(spread)] = reduce_shard_norms(own, list(spread.values()))
    return norms


def share_of(norm: float, tensor: Tensor, ranks: int) -> float:
    """Scale the norm of a rank's part, so that values which several ranks hold count once."""
    shards = 1
    if is_distributed(tensor):
        dims = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        shards = math.prod(size for size, placement in dims if not placement.is_replicate())
    return norm * math.sqrt(shards / ranks)


def read_norms(grads: Sequence[Tensor]) -> Readings:
    """Start measuring the gradients, without synchronizing with a GPU."""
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
    """Return the cosine between two gradients. Ranks that hold shards must call it together."""
    pairs = [(grad, shard_like(grad, second[key])) for key, grad in first.items() if key in second]
    # Do not return early: if only this rank's replica is bad, the others would wait for it below.
    is_defined = all(0 < norm < math.inf for norm in norms)
    products = [
        (_unit(local(x), norms[0]) * _unit(y, norms[1]).conj()).sum().item().real
        if is_defined
        else math.nan
        for x, y in pairs
    ]
    if spread := {index: x for index, (x, _) in enumerate(pairs) if is_distributed(x)}:
        table = torch.tensor([[products[index]] for index in spread], dtype=torch.float64)
        for index, row in zip(spread, add_up_shards(table, list(spread.values())), strict=True):
            products[index] = row.item()
    total = math.fsum(products)
    return max(-1.0, min(1.0, total)) if is_defined and not math.isnan(total) else None


def _unit(grad: Tensor, norm: float) -> Tensor:
    # A narrow type cannot hold the quotient, and float32 may not hold the norm.
    wide = torch.float32 if 1e-30 < norm < 1e30 else torch.float64
    return grad.to_dense().to(torch.promote_types(grad.dtype, wide)) / norm
