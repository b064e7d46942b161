"""The collector that reads the gradients, or takes them as BGEAdam has read them."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from gradkeel._backends import APPLIED_COLUMNS, COLUMNS, measure
from gradkeel._compat.deepspeed import Partition, whole_numel
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import (
    finish_reductions,
    is_distributed,
    is_elsewhere,
    layout_of,
    local,
    reduce_table,
)
from gradkeel.monitor.collect.sample import Batches, Collector, Sample
from gradkeel.optim import ObservedBatch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# One table holds both the statistics and what BGEAdam applied, because making each takes time.
_TABLE = *COLUMNS, *APPLIED_COLUMNS
_STATS, _APPLIED = slice(len(COLUMNS)), slice(len(COLUMNS), None)
_SCALED_COLUMNS = "norm", "l1", "mean", "std", "min", "max"


class GradientStats(Collector):
    """Each gradient's ``tensor_stats`` and zero fraction, and all that BGEAdam has applied."""

    def collect(self, sample: Sample, batches: Batches) -> None:
        table = sample.table(*_TABLE)
        for batch in batches:
            layers = sample.layers_of(batch.params)
            sample.has_gradient[layers[layers >= 0]] = True
            sample.receive(batch.table, table, (layers, _STATS))
        if unread := (sample.is_watched & ~sample.has_gradient).nonzero()[0].tolist():
            _read_gradients(sample, unread)
        self._count_elements(sample)

    def see_ending(self, sample: Sample, batches: Batches) -> None:
        for batch in batches:
            sample.receive(
                batch.applied, sample.table(*_TABLE), (sample.layers_of(batch.params), _APPLIED)
            )

    def finish(self, sample: Sample) -> None:
        columns = sample.columns
        if sample.loss_scale is not None:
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
            sizes[is_needed] *= [whole_numel(sample.params[layer]) for layer in layers]
            sample.is_watched &= sizes > 0


def read_partition(partition: Partition, grad_scale: float | None) -> ObservedBatch:
    """Return the rows of the whole gradients that a DeepSpeed partition has pieces of.

    ``grad_scale`` is the unscaling and clipping that DeepSpeed has left to its own CPU Adam.
    """
    flat, pieces = partition
    assert flat.grad is not None
    grads = tuple(flat.grad[piece.span] for piece in pieces)
    ((_, rows),) = measure(grads)
    shards: list[Any] = [piece.as_shard(grad) for piece, grad in zip(pieces, grads, strict=True)]
    table, _ = reduce_table(rows, shards)
    if grad_scale is not None:
        table[:, [COLUMNS.index(name) for name in _SCALED_COLUMNS]] *= grad_scale
    unknown = np.full((len(pieces), len(APPLIED_COLUMNS)), np.nan)
    return ObservedBatch([piece.param for piece in pieces], table, unknown)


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
        sample.receive(rows, sample.table(*_TABLE), (layers[indices], _STATS))
    sample.has_gradient[layers] = True
