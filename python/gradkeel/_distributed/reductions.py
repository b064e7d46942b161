"""From each rank's figures to those of whole tensors, by collectives along each mesh dimension.

Figures are rows of a float64 tensor. On a GPU nothing here waits for the device.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkeel._compat.wrappers import Peers
from gradkeel._distributed.shards import layout_of, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Norms are also sent scaled by this, for float64 values whose squares overflow.
_SHRINK = 2.0**-600
# No float64 has a logarithm this large, so l1 times a mean logarithm over it stays in range.
_LOG_BOUND = 1024


def reduce_shards(
    shards: Tensor, tensors: Sequence[DTensor], others_finite: Tensor | bool
) -> tuple[Tensor, Tensor]:
    """Return each whole tensor's magnitudes, and whether everything on every rank is finite.

    ``others_finite`` speaks for this rank's tensors that are not distributed. Tensors of one
    layout should be neighbours: each change of layout costs a few operations.
    """
    l1, norm, mean_log = shards.unbind(1)
    sums = torch.stack([l1, l1 * (mean_log / _LOG_BOUND), *_squares(norm)], dim=1)
    # One more row carries that verdict, as a NaN, along every dimension.
    verdict = torch.where(l1.isfinite().all() & others_finite, sums.new_zeros(1, 4), torch.nan)
    sums = torch.cat([sums, verdict])
    for peers, runs in _runs_by_dimension(tensors).items():
        blocks = [(sums[rows], is_sharded) for rows, is_sharded in runs] + [(sums[-1:], True)]
        # Replicas must not be added up, but a NaN in one must reach all: they send zero or NaN.
        sent = [
            rows if is_sharded else rows[:, :1].expand(-1, 4) * 0 for rows, is_sharded in blocks
        ]
        totals = _all_reduce(torch.cat(sent), peers).split([len(rows) for rows in sent])
        for (rows, is_sharded), total in zip(blocks, totals, strict=True):
            rows.copy_(total if is_sharded else rows + total)
    l1, logs, *squares = sums[:-1].unbind(1)
    mean_log = torch.where(l1 == 0, 0, _LOG_BOUND * (logs / l1))
    return torch.stack([l1, _root(*squares), mean_log], dim=1), sums[-1, 0].isfinite()


def reduce_figures(shards: Tensor, tensors: Sequence[DTensor]) -> Tensor:
    """Return each whole tensor's row of FIGURES. This takes two collectives for a dimension."""
    sizes = [[local(tensor).numel(), tensor.numel()] for tensor in tensors]
    on_host = torch.tensor(sizes, dtype=torch.float64, device="cpu")
    size, whole_size = on_host.to(shards.device, non_blocking=True).unbind(1)
    is_empty = size[:, None] == 0
    norm, l1, mean, std, _, _, entropy, zeros, nonfinite = shards.masked_fill(is_empty, 0).unbind(1)
    logs = torch.where(l1 == 0, 0, l1 * ((l1.log() - entropy) / _LOG_BOUND))
    share = size / whole_size
    moments = share * mean, share * (std.square() + mean.square())
    sums = torch.stack([l1, logs, *moments, zeros, nonfinite, *_squares(norm)], dim=1)
    extremes = torch.stack([-shards[:, 4], shards[:, 5]], dim=1).masked_fill(is_empty, -torch.inf)

    for peers, runs in _runs_by_dimension(tensors).items():
        sharded = [rows for rows, is_sharded in runs if is_sharded]
        for table, operation in ((sums, dist.ReduceOp.SUM), (extremes, dist.ReduceOp.MAX)):
            if blocks := [table[rows] for rows in sharded]:
                totals = _all_reduce(torch.cat(blocks), peers, operation)
                torch._foreach_copy_(blocks, totals.split(list(map(len, blocks))))

    l1, logs, mean, mean_square, zeros, nonfinite, *squares = sums.unbind(1)
    # Collectives do not agree on the larger of NaN and a number.
    minus_low, high = extremes.masked_fill(l1.isnan()[:, None], torch.nan).unbind(1)
    std = (mean_square - mean.square()).clamp_min(0).sqrt()
    entropy = torch.where(l1 == 0, 0, l1.log() - _LOG_BOUND * (logs / l1)).clamp_min(0)
    figures = _root(*squares), l1, mean, std, -minus_low, high, entropy, zeros, nonfinite
    return torch.stack(figures, dim=1)


def reduce_norm(norms: Tensor, peers: Peers | None) -> Tensor:
    """Return the norm of a vector of norms, taking in those of all peers."""
    squares = torch.stack(_squares(norms)).sum(dim=1)
    return _root(*(_all_reduce(squares, peers) if peers else squares))


def _runs_by_dimension(tensors: Sequence[DTensor]) -> dict[Peers, list[tuple[slice, bool]]]:
    """Return, for the ranks along each mesh dimension, their rows and whether they shard them."""
    runs = defaultdict(list)
    start = 0
    for (mesh, placements), alike in itertools.groupby(map(layout_of, tensors)):
        rows = slice(start, start := start + len(list(alike)))
        for dim, placement in enumerate(placements):
            if mesh.size(dim) > 1:
                peers = Peers(mesh.get_group(dim), torch.device(mesh.device_type))
                # Not is_shard(): the strided shards of FSDP2 over tensor parallel deny it.
                runs[peers].append((rows, not placement.is_replicate()))
    return runs


def _all_reduce(values: Tensor, peers: Peers, operation: Any = None) -> Tensor:
    sent = values if values.device.type == peers.device.type else values.to(peers.device)
    dist.all_reduce(sent, operation or dist.ReduceOp.SUM, group=peers.group)
    return sent.to(values.device)


def _squares(norms: Tensor) -> tuple[Tensor, Tensor]:
    return norms.square(), (norms * _SHRINK).square()


def _root(squares: Tensor, shrunk_squares: Tensor) -> Tensor:
    return torch.where(squares.isfinite(), squares.sqrt(), shrunk_squares.sqrt() / _SHRINK)
