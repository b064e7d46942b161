"""The figures of tensor_stats, from the kernels where they apply and from torch elsewhere."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import cuda, foreach, native
from gradkeel._backends.choice import announce_fallback, is_on_gpu, why_no_kernel, why_no_kernels_on
from gradkeel._backends.summary import summarize_plain
from gradkeel._distributed import whole
from gradkeel._tensors import arithmetic_dtype, copy_values


def summarize_in_place(tensors: tuple[Tensor, ...]) -> tuple[NDArray[np.float64], list[int]]:
    """Return a column of figures for each tensor, and which of them no kernel could fill in."""
    table, declined = native.summarize(tensors)
    if not declined:
        return table, declined
    left = set(declined)
    for gpu, indices in _by_gpu(tensors, declined):
        figures, unread = cuda.summarize(gpu, tuple(tensors[index] for index in indices))
        table[:, indices] = figures.cpu().numpy()
        left -= set(indices) - {indices[place] for place in unread}
    return table, sorted(left)


def summarize_one(tensor: Tensor) -> NDArray[np.float64]:
    """Return the figures of a checked tensor that the kernels cannot read as it is."""
    tensor = whole(tensor.detach())
    if is_on_gpu(tensor):
        announce_fallback(tensor.device)
    if why_no_kernel(tensor):
        return summarize_plain(tensor)
    dense = copy_values(torch.empty_like(tensor, dtype=arithmetic_dtype(tensor.dtype)), tensor)
    table, _ = summarize_in_place((dense,))
    return table[:, 0]


def summarize_without_waiting(tensors: tuple[Tensor, ...]) -> list[tuple[list[int], Tensor]]:
    """Return for each device some indices, and a row of figures for each, still on that device.

    The tensors may be sparse or complex, but not distributed.
    """
    table, declined = native.summarize(tensors)
    on_gpus = defaultdict(list)
    for index in declined:
        if (tensor := tensors[index]).is_cuda:
            on_gpus[tensor.device].append(index)
        else:
            table[:, index] = _summarize_any(tensor).numpy()
    parts = [(ids, _summarize_on(gpu, [tensors[i] for i in ids])) for gpu, ids in on_gpus.items()]
    on_host = list(range(len(tensors)))
    if on_gpus:
        on_host = [index for index in on_host if not tensors[index].is_cuda]
        table = table[:, on_host]
    return [(on_host, torch.from_numpy(table.T)), *parts] if on_host else parts


def _summarize_on(gpu: torch.device, tensors: list[Tensor]) -> Tensor:
    if why_no_kernels_on(gpu):
        announce_fallback(gpu)
        if all(tensor.layout == torch.strided and not tensor.is_complex() for tensor in tensors):
            return foreach.summarize(tensors)
        return torch.stack(list(map(_summarize_any, tensors)))
    figures, unread = cuda.summarize(gpu, tuple(tensors))
    for index in unread:
        figures[:, index] = _summarize_any(tensors[index])
    return figures.T


def _summarize_any(tensor: Tensor) -> Tensor:
    """Return one tensor's figures, on its own device if that is a GPU."""
    is_sparse = tensor.layout != torch.strided
    values = tensor.detach().to_sparse().coalesce().values() if is_sparse else tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.is_cuda:
        figures = foreach.summarize([values])[0]
    else:
        figures = torch.from_numpy(summarize_one(values))
    size = tensor.numel() * (2 if tensor.is_complex() else 1)
    return figures if values.numel() == size else _with_zeros(figures, values.numel(), size)


def _with_zeros(figures: Tensor, stored: int, size: int) -> Tensor:
    """Return the figures of ``stored`` values together with the zeros that make up ``size``."""
    norm, l1, mean, std, low, high, entropy, zeros, nonfinite = (
        figures if stored else torch.zeros_like(figures)
    )
    share = stored / size
    std = (share * (std.square() + (1 - share) * mean.square())).sqrt()
    low, high, zeros = low.clamp_max(0), high.clamp_min(0), zeros + (size - stored)
    return torch.stack([norm, l1, mean * share, std, low, high, entropy, zeros, nonfinite])


def _by_gpu(
    tensors: tuple[Tensor, ...], indices: list[int]
) -> Iterator[tuple[torch.device, list[int]]]:
    """Yield each GPU that has kernels, with those of the indices whose tensors are on it."""
    found = defaultdict(list)
    for index in indices:
        if isinstance(tensor := tensors[index], Tensor) and is_on_gpu(tensor):
            found[tensor.device].append(index)
    return ((gpu, on_it) for gpu, on_it in found.items() if not why_no_kernels_on(gpu))
