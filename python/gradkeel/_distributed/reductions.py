"""Reducing the statistics of shards to statistics of whole tensors, along each mesh dimension.

A table has a float64 row for each tensor, with the COLUMNS of _backends/protocol.py. On a GPU
nothing here waits for the device.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkeel._compat.tensors import copy_all
from gradkeel._compat.wrappers import Peers
from gradkeel._distributed.shards import layout_of, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# For the ranks along each mesh dimension: stretches of rows, and whether they shard them.
_Runs = dict[Peers, list[tuple[slice, bool]]]

# Norms are also sent scaled by this, for float64 values whose squares overflow.
_SHRINK = 2.0**-600
# No float64 has a logarithm this large, so l1 times a mean logarithm over it stays in range.
_LOG_BOUND = 1024


def reduce_table(
    table: Tensor, tensors: Sequence[DTensor], others_finite: Tensor | bool = True
) -> tuple[Tensor, Tensor]:
    """Return the table of the whole tensors, and whether everything on every rank is finite.

    A mesh dimension takes one collective, and two more if the table has statistics.

    Args:
        table: The table of this rank's shards.
        tensors: The DTensor of each row. Keep tensors with the same mesh and placements next to
            each other, because each change of layout costs a few operations.
        others_finite: Whether this rank's non-distributed tensors are all finite.
    """
    runs = _runs_by_dimension(tensors)
    l1, norm, mean_log, *stats = table.unbind(1)
    columns = [l1, l1 * (mean_log / _LOG_BOUND), *_squares(norm)]
    if stats:
        mean, std, low, high, _, zeros, nonfinite = stats
        shares = [local(tensor).numel() / max(tensor.numel(), 1) for tensor in tensors]
        share = torch.tensor(shares, dtype=torch.float64, device="cpu")
        share = share.to(table.device, non_blocking=True)
        columns += [torch.where(share > 0, share * mean, 0), zeros, nonfinite]
    sums, all_finite = _add_up(torch.stack(columns, dim=1), runs, others_finite)
    l1, logs, squares, shrunk_squares, *totals = sums.unbind(1)
    mean_log = torch.where(l1 == 0, 0, _LOG_BOUND * (logs / l1))
    columns = [l1, _root(squares, shrunk_squares), mean_log]
    if stats:
        whole_mean, zeros, nonfinite = totals
        # Deviations from the whole tensor's mean do not cancel, as E[x^2] - E[x]^2 would.
        spread = torch.where(share > 0, share.sqrt() * torch.hypot(std, mean - whole_mean), 0)
        variance = _reduce_shards(torch.stack(_squares(spread), dim=1), runs, dist.ReduceOp.SUM)
        extremes = torch.where(share[:, None] > 0, torch.stack([-low, high], dim=1), -torch.inf)
        # Collectives do not agree on the larger of NaN and a number.
        extremes = _reduce_shards(extremes, runs, dist.ReduceOp.MAX)
        minus_low, high = extremes.masked_fill(l1.isnan()[:, None], torch.nan).unbind(1)
        entropy = torch.where(l1 == 0, 0, l1.log() - mean_log).clamp_min(0)
        columns += [
            whole_mean,
            _root(*variance.unbind(1)),
            -minus_low,
            high,
            entropy,
            zeros,
            nonfinite,
        ]
    return torch.stack(columns, dim=1), all_finite


def _add_up(sums: Tensor, runs: _Runs, others_finite: Tensor | bool) -> tuple[Tensor, Tensor]:
    """Add up each row over the ranks that shard it, and tell all ranks of any NaN or inf."""
    # An extra row is reduced along every mesh dimension. It is NaN if anything is not finite.
    is_finite = sums[:, 0].isfinite().all() & others_finite
    sums = torch.cat([sums, torch.where(is_finite, sums.new_zeros(1, sums.size(1)), torch.nan)])
    for peers, own_runs in runs.items():
        blocks = [(sums[rows], is_sharded) for rows, is_sharded in own_runs] + [(sums[-1:], True)]
        # Replicas must not be added up, but a NaN in one must reach all: they send zero or NaN.
        sent = [
            rows if is_sharded else rows[:, :1].expand_as(rows) * 0 for rows, is_sharded in blocks
        ]
        totals = _all_reduce(torch.cat(sent), peers).split([len(rows) for rows in sent])
        for (rows, is_sharded), total in zip(blocks, totals, strict=True):
            if is_sharded:
                rows.copy_(total)
            else:
                rows[:, :4].add_(torch.where(rows[:, :1].isfinite(), total[:, :4], 0))
    return sums[:-1], sums[-1, 0].isfinite()


def _reduce_shards(table: Tensor, runs: _Runs, operation: Any) -> Tensor:
    """Reduce each row, in place, over the ranks that shard it."""
    for peers, own_runs in runs.items():
        if blocks := [table[rows] for rows, is_sharded in own_runs if is_sharded]:
            totals = _all_reduce(torch.cat(blocks), peers, operation)
            copy_all(blocks, totals.split(list(map(len, blocks))))
    return table


def add_up_shards(table: Tensor, tensors: Sequence[DTensor]) -> Tensor:
    """Add up each row, in place, over the ranks that shard its tensor."""
    return _reduce_shards(table, _runs_by_dimension(tensors), dist.ReduceOp.SUM)


def reduce_shard_norms(norms: Tensor, tensors: Sequence[DTensor]) -> Tensor:
    """Combine the norms of shards into each tensor's norm, which is finite if they all are."""
    squares, shrunk_squares = add_up_shards(torch.stack(_squares(norms), dim=1), tensors).unbind(1)
    roots = _root(squares, shrunk_squares)
    in_range = roots.clamp_max(torch.finfo(roots.dtype).max)
    return torch.where(shrunk_squares.isfinite(), in_range, roots)


def reduce_norm(norms: Tensor, peers: Peers | None) -> Tensor:
    """Return the norm of a vector of norms, combined with the vectors of all peer ranks."""
    squares = torch.stack(_squares(norms)).sum(dim=1)
    return _root(*(_all_reduce(squares, peers) if peers else squares))


def _runs_by_dimension(tensors: Sequence[DTensor]) -> _Runs:
    runs = defaultdict(list)
    start = 0
    for (mesh, placements), alike in itertools.groupby(map(layout_of, tensors)):
        rows = slice(start, start := start + len(list(alike)))
        for dim, placement in enumerate(placements):
            if mesh.size(dim) > 1:
                peers = Peers(mesh.get_group(dim), torch.device(mesh.device_type))
                # is_shard() is False for the strided shards of FSDP2 over tensor parallel.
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
