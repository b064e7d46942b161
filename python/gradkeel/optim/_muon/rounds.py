"""The end of a step for the parameters that Muon steps, a few at a time to bound the workspace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkeel._backends import MuonParam, MuonStages, Table
from gradkeel._compat.tensors import without_autocast
from gradkeel._distributed import MatrixShard, is_distributed, on_one_rank_each
from gradkeel._tensors import arithmetic_dtype
from gradkeel.optim._muon.newton_schulz import cost_of, orthogonalize, product_dtype
from gradkeel.optim._muon.shapes import is_stack, matrix_shape

# The elements of a round, for each rank. A CPU gains nothing from a batch of large matrices, but
# ranks need several each to share the work evenly.
_CPU_ROUND, _DEVICE_ROUND = 2**20, 2**25


class _Item(NamedTuple):
    batch: int
    own: MuonParam
    is_stack: bool
    shape: tuple[int, int]


def step_matrices(batches: Sequence[MuonStages], applied: Sequence[Table | None]) -> None:
    """Take the steps that the batches have planned for Muon, and complete their applied tables."""
    items = [
        _Item(index, own, stack := is_stack(own.param, own.rule), matrix_shape(own.param, stack))
        for index, batch in enumerate(batches)
        for own in batch.muon_params()
        if own.param.numel()
    ]
    # All ranks find the same order, because it goes by the shapes of whole matrices.
    for chosen in _rounds(sorted(items, key=lambda item: item.shape)):
        directions = list(map(_new_direction, chosen))
        by_batch: dict[int, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        for item, direction in zip(chosen, directions, strict=True):
            by_batch[item.batch][0].append(item.own.row)
            by_batch[item.batch][1].append(direction)
        for index, (rows, own_directions) in by_batch.items():
            batches[index].write_directions(rows, own_directions)
        with without_autocast():
            _orthogonalize_directions(chosen, directions)
        for index, (rows, own_directions) in by_batch.items():
            batches[index].follow_directions(rows, own_directions, applied[index])


def _rounds(items: list[_Item]) -> Iterator[list[_Item]]:
    """Yield the whole parameters and then the distributed ones. One may be larger than a round."""
    for is_sharded in False, True:
        chosen: list[_Item] = []
        filled = 0.0
        for item in (x for x in items if is_distributed(x.own.param) == is_sharded):
            share = item.own.param.numel() / _capacity_for(item.own.param)
            if chosen and filled + share > 1:
                yield chosen
                chosen, filled = [], 0
            chosen.append(item)
            filled += share
        if chosen:
            yield chosen


def _capacity_for(param: Tensor) -> int:
    if is_distributed(param):
        return _DEVICE_ROUND * param.device_mesh.size()
    return _CPU_ROUND if param.is_cpu else _DEVICE_ROUND


def _new_direction(item: _Item) -> Tensor:
    param, exp_avg = item.own.param, item.own.exp_avg
    dtype = product_dtype(param.dtype, exp_avg.device, item.shape)
    if is_distributed(param) and exp_avg.is_cpu:  # The ranks' processors may prefer other types.
        dtype = arithmetic_dtype(param.dtype)
    return torch.empty_like(exp_avg, dtype=dtype)


def _orthogonalize_directions(items: list[_Item], directions: list[Tensor]) -> None:
    matrices: list[Tensor] = []
    shards = []
    for item, direction in zip(items, directions, strict=True):
        if is_distributed(param := item.own.param):
            shards.append(MatrixShard(param, direction, item.is_stack, cost_of(item.shape)))
        else:
            matrices += direction.unbind() if item.is_stack else [direction]
    orthogonalize(matrices)
    on_one_rank_each(orthogonalize, shards)
