"""One step's figures of all layers, which may still be on their way from a GPU."""

from __future__ import annotations

import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import FIGURES, Download, summarize_without_waiting
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import (
    finish_reductions,
    is_distributed,
    is_elsewhere,
    layout_of,
    local,
    reduce_figures,
)
from gradkeel.monitor._layers import Layers
from gradkeel.monitor._windows import Floats
from gradkeel.optim import ObservedBatch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

COLUMNS = (*FIGURES, "beta1", "beta2")
_SCALED_COLUMNS = slice(COLUMNS.index("max") + 1)
_NORM, _ZEROS = COLUMNS.index("norm"), COLUMNS.index("zeros")
_requires_grad = operator.attrgetter("requires_grad")


class Sample:
    """Nothing here waits for a GPU, except ``finish``."""

    def __init__(self, step: int, layers: Layers) -> None:
        self.step, self.timestamp = step, time.time()
        self.params = params = layers.params
        self._places, self.is_optimized = layers.places, layers.is_optimized
        self.is_watched = np.fromiter(map(_requires_grad, params), bool, len(params))
        self.is_watched &= layers.is_here
        self.sizes = layers.values_per_element
        self.has_gradient = np.zeros(len(params), dtype=bool)
        # One more row takes the optimizer's parameters that are not layers.
        self._table = np.full((len(params) + 1, len(COLUMNS)), np.nan)
        self.dead_fraction = np.full(len(params), np.nan)
        # Whether a GradScaler is in use, to which an overflow is routine.
        self.may_overflow = False
        self._scale = np.ones(1)
        self._downloads: list[tuple[Download, Floats, Any]] = []

    def take_from(self, batches: Sequence[ObservedBatch]) -> None:
        """Take the optimizer's figures."""
        for batch in batches:
            params, rows = batch.params(), batch.observations()
            if is_distributed(params[0]):
                figures, betas = rows[:, : len(FIGURES)], rows[:, len(FIGURES) :]
                whole = reduce_figures(figures, cast("list[DTensor]", params))
                rows = torch.cat([whole, betas], dim=1)
            layers = self._layers_of(params)
            self.has_gradient[layers[layers >= 0]] = True
            self.receive(rows, self._table, layers)

    def take_betas_from(self, batches: Sequence[ObservedBatch]) -> None:
        """Add the optimizer's betas to figures that were read before its step."""
        betas = np.s_[:, len(FIGURES) :]
        for batch in batches:
            layers = self._layers_of(batch.params())
            self.receive(batch.observations()[betas], self._table[betas], layers)

    def _layers_of(self, params: Sequence[Tensor]) -> NDArray[np.intp]:
        return np.fromiter(map(self._places.get, map(id, params), itertools.repeat(-1)), np.intp)

    def take_sizes(self) -> None:
        """Count elements now, because pruning changes a parameter's size in place."""
        is_needed = self.has_gradient
        if not self._downloads:  # Only a layer with zeros, or an empty one, needs its size.
            zeros, norm = self._table[:-1, _ZEROS], self._table[:-1, _NORM]
            is_needed = (zeros > 0) | (norm == 0)
        if layers := is_needed.nonzero()[0].tolist():
            self.sizes = self.sizes.copy()
            self.sizes[is_needed] *= [self.params[layer].numel() for layer in layers]
            self.is_watched &= self.sizes > 0

    @torch.no_grad()
    def read_the_rest(self) -> None:
        """Read the gradients of the layers that have no figures yet."""
        unread = np.flatnonzero(self.is_watched & ~self.has_gradient).tolist()
        grads = {layer: grad for layer in unread if (grad := self.params[layer].grad) is not None}
        if not any(map(is_distributed, grads.values())):
            self._read(grads)
            return
        by_layout: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for layer, grad in zip(grads, finish_reductions([*grads.values()]), strict=True):
            if not is_elsewhere(grad):
                by_layout[is_distributed(grad) and layout_of(grad)][layer] = grad
        self._read(by_layout.pop(False, {}))
        self._read({layer: grad for alike in by_layout.values() for layer, grad in alike.items()})

    def unscale_by(self, scale: Tensor) -> None:
        self.receive(scale.double(), self._scale, slice(None))

    def receive(self, values: Tensor, destination: Floats, where: Any) -> None:
        """Set ``destination[where]`` to the values, by the time that the sample is finished."""
        if values.is_cuda:
            self._downloads.append((Download(values), destination, where))
        else:
            destination[where] = values.cpu().numpy()

    def has_arrived(self) -> bool:
        return all(download.has_arrived() for download, _, _ in self._downloads)

    def finish(self) -> dict[str, Floats]:
        """Return each of COLUMNS, unscaled. They are NaN for a layer that has no gradient."""
        for download, destination, where in self._downloads:
            destination[where] = download.wait()
        table = self._table[:-1]
        if self._scale[0] != 1:
            with np.errstate(all="ignore"):
                table[:, _SCALED_COLUMNS] /= self._scale
        return dict(zip(COLUMNS, table.T, strict=True))

    def _read(self, grads: dict[int, Tensor]) -> None:
        if not grads:
            return
        layers, tensors = np.array(list(grads)), tuple(grads.values())
        is_sharded = is_distributed(tensors[0])
        if not has_values(local(tensors[0])):
            return  # a dry run on meta or fake tensors
        own_parts = tuple(map(local, tensors)) if is_sharded else tensors
        for indices, rows in summarize_without_waiting(own_parts):
            if is_sharded:
                rows = reduce_figures(rows, cast("list[DTensor]", [tensors[i] for i in indices]))
            self.receive(rows, self._table[:, : len(FIGURES)], layers[indices])
        self.has_gradient[layers] = True
