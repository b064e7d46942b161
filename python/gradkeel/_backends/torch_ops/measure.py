"""A table of sums and statistics from torch operations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkeel._backends.arrays import Array, columns_of, join, namespace_of, vector_like
from gradkeel._backends.protocol import Table
from gradkeel._backends.rule import entropy_of
from gradkeel._backends.torch_ops.blocks import as_dtype, group_into_blocks, stack
from gradkeel._compat.tensors import is_plain
from gradkeel._tensors import arithmetic_dtype, has_float64

# Over fewer, float32's rounding does not average out, and beta2 magnifies it.
_MIN_FLOAT32_ELEMENTS = 32


@np.errstate(all="ignore")
def measure_with_torch(tensors: Sequence[Tensor], with_stats: bool, stays_on_gpu: bool) -> Table:
    """Return a row for each of one or more tensors.

    Unless the table stays on their GPU, this waits for the device, and needs no float64 there.
    """
    blocks = [
        (rows, _reduce(stack([tensors[row] for row in rows]).detach(), len(rows) > 1, with_stats))
        for rows in group_into_blocks(tensors)
    ]
    gather = _gather_on_gpu if stays_on_gpu else _gather_on_host
    raw: Array = join([(rows, gather(results)) for rows, results in blocks])

    peak, total, squares, logs, *others = columns_of(raw)
    xp = namespace_of(peak)
    l1 = total * peak
    columns = [l1, xp.sqrt(squares) * peak, xp.where(total == 0, 0, xp.log(peak) + logs / total)]
    if with_stats:
        pivot, offset, variance, low, high, nonzeros, nonfinite = others
        numel = columns_of(vector_like(raw, [tensor.numel() for tensor in tensors]))
        mean = xp.where(xp.isfinite(pivot), pivot + 2 * offset * peak, pivot)
        std = 2 * xp.sqrt(xp.maximum(variance - offset**2, 0)) * peak
        columns += [xp.where(numel == 0, math.nan, x) for x in (mean, std, low, high)]
        columns += [entropy_of(l1, columns[2], xp.log(numel)), numel - nonzeros, nonfinite]
    table: Table = xp.table(columns)
    return table


def _reduce(block: Tensor, is_stack: bool, with_stats: bool) -> list[Tensor]:
    """Return sums over each tensor, in units of its largest magnitude so that none overflows."""
    is_short = (block.size(1) if is_stack else block.numel()) < _MIN_FLOAT32_ELEMENTS
    is_wide = is_short and is_plain(block) and has_float64(block.device)
    values = as_dtype(block, torch.float64 if is_wide else arithmetic_dtype(block.dtype))
    if not values.numel():
        values = values.new_zeros(1)
    over: dict[str, Any] = {"dim": 1, "keepdim": True} if is_stack else {}
    limits = torch.finfo(values.dtype)
    magnitudes = values.abs()
    peak = magnitudes.amax(**over).clamp_(limits.tiny, limits.max)
    total = magnitudes.div_(peak).sum(**over)
    logs = magnitudes.clamp_min(limits.tiny).log_().mul_(magnitudes).sum(**over)
    results = [peak, total, magnitudes.mul_(magnitudes).sum(**over), logs]
    if with_stats:
        # The pivot is rounded, and the deviations show what it missed. Halves cannot overflow.
        pivot = (values / peak).mean(**over) * peak
        deviations = torch.add(pivot / -2, values, alpha=0.5).div_(peak)
        results += [pivot, deviations.mean(**over), deviations.square_().mean(**over)]
        results += [values.amin(**over), values.amax(**over)]
        results += [(values != 0).sum(**over), (~values.isfinite()).sum(**over)]
    return results


def _gather_on_gpu(results: list[Tensor]) -> Array:
    return torch.cat([result.double().reshape(-1, 1) for result in results], dim=1)


def _gather_on_host(results: list[Tensor]) -> Array:
    if results[0].ndim:
        return np.concatenate([result.cpu().numpy() for result in results], 1, dtype=np.float64)
    return np.array([[float(result) for result in results]])  # This works for subclasses too.
