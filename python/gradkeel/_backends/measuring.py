"""Tables with statistics for any tensors: from the kernels where they apply, or else from torch."""

from collections import defaultdict
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import cpu, cuda, torch_ops
from gradkeel._backends.choice import announce_fallback, why_no_kernel, why_no_kernels_on
from gradkeel._tensors import arithmetic_dtype, copy_values, is_on_gpu


def measure(tensors: tuple[Tensor, ...]) -> list[tuple[list[int], Tensor]]:
    """Return ``(indices, table)`` for the host and for each GPU. Each table stays on its device.

    The tensors may be sparse or complex, but not distributed. Nothing waits for a GPU.
    """
    table, declined = cpu.measure(tensors)
    on_gpus = defaultdict(list)
    for index in declined:
        if is_on_gpu(tensor := tensors[index]):
            on_gpus[tensor.device].append(index)
        else:
            table[index] = _measure_any(tensor).numpy()
    parts = [(rows, _measure_on(gpu, [tensors[i] for i in rows])) for gpu, rows in on_gpus.items()]
    on_host = list(range(len(tensors)))
    if on_gpus:
        on_host = [index for index in on_host if not is_on_gpu(tensors[index])]
        table = table[on_host]
    return [(on_host, torch.from_numpy(table)), *parts] if on_host else parts


def measure_in_place(tensors: tuple[Tensor, ...]) -> tuple[NDArray[np.float64], list[int]]:
    """Return a table on the host, and the rows that no kernel could fill in without a copy.

    The tensors need not have been checked.
    """
    table, declined = cpu.measure(tensors)
    if not declined:
        return table, declined
    on_gpus: dict[torch.device, list[int]] = defaultdict(list)
    left: list[int] = []
    for index in declined:
        tensor = tensors[index]
        has_kernel = isinstance(tensor, Tensor) and is_on_gpu(tensor) and not why_no_kernel(tensor)
        (on_gpus[tensor.device] if has_kernel else left).append(index)
    for gpu, rows in on_gpus.items():
        on_gpu, unread = cuda.measure(gpu, tuple(tensors[index] for index in rows))
        table[rows] = on_gpu.cpu().numpy()
        left += [rows[place] for place in unread]
    return table, sorted(left)


def _measure_on(gpu: torch.device, tensors: list[Tensor]) -> Tensor:
    if why_no_kernels_on(gpu):
        announce_fallback(gpu)
        if all(tensor.layout == torch.strided and not tensor.is_complex() for tensor in tensors):
            return cast(Tensor, torch_ops.measure_with_torch(tensors, True, stays_on_gpu=True))
        return torch.stack(list(map(_measure_any, tensors)))
    table, unread = cuda.measure(gpu, tuple(tensors))
    for index in unread:
        table[index] = _measure_any(tensors[index])
    return table


def _measure_any(tensor: Tensor) -> Tensor:
    """Return the row of a tensor that no kernel can read as it is, on its GPU if it has one."""
    is_sparse = tensor.layout != torch.strided
    values = tensor.detach().to_sparse().coalesce().values() if is_sparse else tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if why_no_kernel(values):
        table = torch_ops.measure_with_torch([values], True, stays_on_gpu=is_on_gpu(values))
    else:
        dense = copy_values(torch.empty_like(values, dtype=arithmetic_dtype(values.dtype)), values)
        table, _ = cuda.measure(dense.device, (dense,)) if dense.is_cuda else cpu.measure((dense,))
    row = table[0] if isinstance(table, Tensor) else torch.from_numpy(table[0])
    size = tensor.numel() * (2 if tensor.is_complex() else 1)
    return row if values.numel() == size else _with_zeros(row, values.numel(), size)


def _with_zeros(row: Tensor, stored: int, size: int) -> Tensor:
    """Return the row of ``stored`` values together with the zeros that make up ``size``."""
    *sums, mean, std, low, high, entropy, zeros, nonfinite = (
        row if stored else torch.zeros_like(row)
    )
    share = stored / size
    std = (share * (std.square() + (1 - share) * mean.square())).sqrt()
    low, high, zeros = low.clamp_max(0), high.clamp_min(0), zeros + (size - stored)
    return torch.stack([*sums, mean * share, std, low, high, entropy, zeros, nonfinite])
