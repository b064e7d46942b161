"""A fixed sample of each tensor's elements, and whole reads of the weights."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradkeel._backends import COLUMNS, measure
from gradkeel._compat.tensors import has_values, is_plain, without_autocast
from gradkeel._distributed import local
from gradkeel.monitor._arrays import Floats
from gradkeel.monitor.collect.sample import Inbox

# A norm from this many normal values is within about 2% of the whole tensor's.
SAMPLE_SIZE = 1024


def own_values(tensor: Tensor) -> Tensor | None:
    """Return this rank's part of a tensor, or None if that is not a plain array of numbers."""
    if is_lazy(tensor):
        return None
    values = local(tensor)
    is_dense = is_plain(values) and values.layout == torch.strided and not values.is_nested
    # FSDP1 frees the memory of weights that it has gathered.
    return values if is_dense and has_values(values) and values.data_ptr() else None


@functools.lru_cache(maxsize=4096)
def _spacing(numel: int, limit: int) -> tuple[int, int]:
    """Return a count and a stride. One that shared a factor with a dimension would miss columns."""
    stride = -(numel // -limit)
    while math.gcd(stride, numel) > 1:
        stride += 1
    return -(numel // -stride), stride


def evenly_spaced(values: Tensor, limit: int = SAMPLE_SIZE) -> Tensor:
    """Return a vector of up to ``limit`` elements, the same ones at each call. Use no_grad()."""
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
        values = values.contiguous()
    count, stride = _spacing(values.numel(), limit)
    return values.as_strided((count,), (stride,))


class Subsample:
    """Elements of some layers' weights as they are now, in one array once they have arrived.

    Attributes:
        layers: Those that could be read, in the order of the array.
        starts: Where the elements of each begin.
        counts: How many each has.
    """

    @torch.no_grad()
    def __init__(
        self,
        inbox: Inbox,
        params: Sequence[Tensor],
        layers: Iterable[int],
        limit: int = SAMPLE_SIZE,
    ) -> None:
        alike: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for layer in layers:
            if (values := own_values(params[layer])) is not None:
                part = evenly_spaced(values, limit)
                alike[part.device, part.dtype][layer] = part
        parts = {layer: part for group in alike.values() for layer, part in group.items()}
        self.layers = np.fromiter(parts, np.intp)
        self.counts = np.fromiter(map(Tensor.numel, parts.values()), np.intp)
        self.starts = self.counts.cumsum() - self.counts
        is_wide = any(dtype == torch.float64 for _, dtype in alike)
        self.values: NDArray[Any] = np.empty(self.counts.sum(), "f8" if is_wide else "f4")
        start = 0
        for (_, dtype), group in alike.items():
            with without_autocast():
                joined = torch.cat(list(group.values()))
            span = slice(start, start := start + len(joined))
            inbox.receive(joined if dtype == torch.float64 else joined.float(), self.values, span)

    def is_like(self, other: "Subsample") -> bool:
        return np.array_equal(self.layers, other.layers) and np.array_equal(
            self.counts, other.counts
        )

    def means(self, values: NDArray[Any]) -> Floats:
        """Return the mean for each layer of an array that is laid out like ``values``."""
        kind = np.intp if values.dtype == bool else values.dtype
        means: Floats = np.add.reduceat(values, self.starts, dtype=kind) / self.counts
        return means


@torch.no_grad()
def read_weights(inbox: Inbox, params: Sequence[Tensor]) -> dict[str, Floats]:
    """Return the COLUMNS and the ``size`` of this rank's part of each, or NaN for none."""
    found = {i: values for i, x in enumerate(params) if (values := own_values(x)) is not None}
    layers, table = np.fromiter(found, np.intp), np.full((len(params), len(COLUMNS)), np.nan)
    for indices, rows in measure(tuple(found.values())) if found else ():
        inbox.receive(rows, table, layers[indices])
    sizes = np.full(len(params), np.nan)
    sizes[layers] = [values.numel() for values in found.values()]
    return dict(zip(COLUMNS, table.T, strict=True), size=sizes)
