"""A step's sample of named columns, and the collector that reads the gradients into it."""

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

from gradkeel._backends import COLUMNS, Download, measure
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import (
    finish_reductions,
    is_distributed,
    is_elsewhere,
    layout_of,
    local,
    reduce_table,
)
from gradkeel.monitor._arrays import Columns, Floats
from gradkeel.monitor.collect.hooks import Batches
from gradkeel.monitor.collect.layers import Layers

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_BETAS = "beta1", "beta2"
_SCALED_COLUMNS = "norm", "l1", "mean", "std", "min", "max"
_requires_grad = operator.attrgetter("requires_grad")


class Sample:
    """One step's columns. From a GPU, their values are there only after ``wait``.

    Attributes:
        columns: By name, a value for each layer, or NaN where it is not known.
        may_overflow: Whether a GradScaler is in use, to which an overflow is routine.
        loss_scale: The factor that the gradients carried when they were read.
    """

    def __init__(self, step: int, layers: Layers) -> None:
        self.step, self.timestamp = step, time.time()
        self.layers, params = layers, layers.params
        self.params = params
        self.is_watched = np.fromiter(map(_requires_grad, params), bool, len(params))
        self.is_watched &= layers.is_here
        self.has_gradient = np.zeros(len(params), dtype=bool)
        self.columns: Columns = {}
        self.may_overflow, self.loss_scale = False, np.ones(1)
        self.downloads: list[tuple[Download, Floats, Any]] = []
        self._tables: dict[tuple[str, ...], Floats] = {}

    def table(self, *names: str) -> Floats:
        """Return these columns side by side, with a spare last row for what is not a layer."""
        if names not in self._tables:
            self._tables[names] = table = np.full((len(self.params) + 1, len(names)), np.nan)
            self.columns.update(zip(names, table[:-1].T, strict=True))
        return self._tables[names]

    def layers_of(self, params: Sequence[Tensor]) -> NDArray[np.intp]:
        """Return each parameter's row, which is -1 for one that is not watched."""
        rows = map(self.layers.places.get, map(id, params), itertools.repeat(-1))
        return np.fromiter(rows, np.intp)

    def receive(self, values: Tensor, destination: Floats, where: Any) -> None:
        """Set ``destination[where]`` to the values, without waiting for their device."""
        if values.is_cuda:
            self.downloads.append((Download(values), destination, where))
        else:
            destination[where] = values.cpu().numpy()

    def note_scaling(self, may_overflow: bool, scale: Tensor | None) -> None:
        self.may_overflow = may_overflow
        if isinstance(scale, Tensor):
            self.receive(scale.double(), self.loss_scale, slice(None))

    def has_arrived(self) -> bool:
        return all(download.has_arrived() for download, _, _ in self.downloads)

    def wait(self) -> None:
        for download, destination, where in self.downloads:
            destination[where] = download.wait()


class Collector:
    """Fills some columns of each sample. It is made afresh whenever the parameters change.

    Attributes:
        memory: Arrays with a value for each layer, 0 at first. They follow their layers when the
            model changes, and are saved under their names.
    """

    def __init__(self, layers: Layers) -> None:
        self.memory: dict[str, Floats] = {}

    def collect(self, sample: Sample, batches: Batches) -> None:
        """Start measuring, without waiting for a GPU. Only BGEAdam's own step has batches."""

    def see_step(self, sample: Sample, batches: Batches) -> None:
        """Add what the optimizer's step tells to a sample that was collected ahead of it."""

    def finish(self, sample: Sample) -> None:
        """Work out the remaining columns, now that all values have arrived."""


class GradientStats(Collector):
    """The columns of ``tensor_stats`` for each gradient, its zero fraction, and BGEAdam's betas."""

    def collect(self, sample: Sample, batches: Batches) -> None:
        table, betas = sample.table(*COLUMNS), sample.table(*_BETAS)
        for batch in batches:
            layers = sample.layers_of(batch.params)
            sample.has_gradient[layers[layers >= 0]] = True
            sample.receive(batch.table, table, layers)
            sample.receive(batch.betas, betas, layers)
        if unread := (sample.is_watched & ~sample.has_gradient).nonzero()[0].tolist():
            _read_gradients(sample, unread)
        self._count_elements(sample)

    def see_step(self, sample: Sample, batches: Batches) -> None:
        for batch in batches:
            sample.receive(batch.betas, sample.table(*_BETAS), sample.layers_of(batch.params))

    def finish(self, sample: Sample) -> None:
        columns = sample.columns
        if sample.loss_scale[0] != 1:
            with np.errstate(all="ignore"):
                for name in _SCALED_COLUMNS:
                    columns[name] /= sample.loss_scale
        columns["zero_fraction"] = columns["zeros"] / np.maximum(columns["size"], 1)

    def _count_elements(self, sample: Sample) -> None:
        """Count at each step, because pruning changes a parameter's size in place."""
        columns, is_needed = sample.columns, sample.has_gradient
        if not sample.downloads:  # Only a layer with zeros, or an empty one, needs its size.
            is_needed = (columns["zeros"] > 0) | (columns["norm"] == 0)
        columns["size"] = sizes = sample.layers.values_per_element.copy()
        if layers := is_needed.nonzero()[0].tolist():
            sizes[is_needed] *= [sample.params[layer].numel() for layer in layers]
            sample.is_watched &= sizes > 0


@torch.no_grad()
def _read_gradients(sample: Sample, layers: list[int]) -> None:
    grads = {layer: grad for layer in layers if (grad := sample.params[layer].grad) is not None}
    if not any(map(is_distributed, grads.values())):
        _read(sample, grads)
        return
    by_layout: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for layer, grad in zip(grads, finish_reductions([*grads.values()]), strict=True):
        if not is_elsewhere(grad):
            by_layout[is_distributed(grad) and layout_of(grad)][layer] = grad
    _read(sample, by_layout.pop(False, {}))
    _read(sample, {layer: grad for alike in by_layout.values() for layer, grad in alike.items()})


def _read(sample: Sample, grads: dict[int, Tensor]) -> None:
    """Read gradients that are either all sharded or all whole."""
    layers, tensors = np.array(list(grads)), tuple(grads.values())
    if not (tensors and has_values(local(tensors[0]))):
        return  # A dry run on meta or fake tensors has nothing to read.
    is_sharded = is_distributed(tensors[0])
    own_parts = tuple(map(local, tensors)) if is_sharded else tensors
    for indices, rows in measure(own_parts):
        if is_sharded:
            rows, _ = reduce_table(rows, cast("list[DTensor]", [tensors[i] for i in indices]))
        sample.receive(rows, sample.table(*COLUMNS), layers[indices])
    sample.has_gradient[layers] = True
