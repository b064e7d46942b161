"""From each rank's magnitudes to those of whole tensors, in one collective per mesh dimension."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from gradkeel._backends.rule import Magnitudes
from gradkeel._backends.wrappers import Peers

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Norms are also sent scaled by this, for float64 values whose squares overflow.
_SHRINK = 2.0**-600
# No float64 has a logarithm this large, so l1 times a mean logarithm over it stays in range.
_LOG_BOUND = 1024


def reduce_shards(
    shards: Sequence[Magnitudes], tensors: Sequence[DTensor], others_finite: bool
) -> tuple[list[Magnitudes], bool]:
    """Return each whole tensor's magnitudes, and whether everything on every rank is finite.

    ``others_finite`` speaks for this rank's tensors that are not distributed.
    """
    all_finite = others_finite and all(math.isfinite(shard.l1) for shard in shards)
    # One more row carries that verdict, as a NaN, along every dimension.
    sums = np.array([*map(_to_sums, shards), _to_sums(Magnitudes(0 if all_finite else math.nan))])
    for peers, (sharded, replicated) in _rows_by_dimension(tensors).items():
        sharded.append(len(shards))
        # Replicas must not be added up, but a NaN in one must reach all: they send zero or NaN.
        faults = np.where(
            np.isfinite(sums[replicated, :1]), np.zeros_like(sums[replicated]), np.nan
        )
        totals = _all_reduce(np.concatenate([sums[sharded], faults]), peers)
        sums[sharded] = totals[: len(sharded)]
        sums[replicated] += totals[len(sharded) :]
    *wholes, verdict = (_from_sums(*row) for row in sums.tolist())
    return wholes, math.isfinite(verdict.l1)


def reduce_norm(norm: float, peers: Peers) -> float:
    """Return the norm of all ranks' values together, given that of this rank's own."""
    return _from_sums(*_all_reduce(np.array(_to_sums(Magnitudes(0, norm))), peers).tolist()).norm


def _rows_by_dimension(tensors: Sequence[DTensor]) -> dict[Peers, tuple[list[int], list[int]]]:
    """Return, for the ranks along each mesh dimension, which tensors they shard and replicate."""
    by_layout = defaultdict(list)
    for row, tensor in enumerate(tensors):
        by_layout[tensor.device_mesh, tensor.placements].append(row)
    rows: dict[Peers, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for (mesh, placements), alike in by_layout.items():
        for dim, placement in enumerate(placements):
            if mesh.size(dim) > 1:
                sharded, replicated = rows[
                    Peers(mesh.get_group(dim), torch.device(mesh.device_type))
                ]
                # Not is_shard(): the strided shards of FSDP2 over tensor parallel deny it.
                (replicated if placement.is_replicate() else sharded).extend(alike)
    return rows


def _all_reduce(values: NDArray[np.float64], peers: Peers) -> NDArray[np.float64]:
    tensor = torch.from_numpy(values).to(peers.device)
    dist.all_reduce(tensor, group=peers.group)
    return tensor.cpu().numpy()


def _to_sums(part: Magnitudes) -> tuple[float, ...]:
    shrunk = part.norm * _SHRINK
    return part.l1, part.norm * part.norm, shrunk * shrunk, part.l1 * (part.mean_log / _LOG_BOUND)


def _from_sums(l1: float, squares: float, shrunk_squares: float, logs: float) -> Magnitudes:
    norm = math.sqrt(squares) if math.isfinite(squares) else math.sqrt(shrunk_squares) / _SHRINK
    return Magnitudes(l1, norm, _LOG_BOUND * (logs / l1) if l1 else 0.0)
