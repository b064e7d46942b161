"""A step that involves GPUs, whose decisions stay on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from gradkeel._backends.cuda import CudaBatch
from gradkeel._backends.gpu_report import Report
from gradkeel._backends.rule import CLIP_EPS, Reading, found_nonfinite, name_of_mix
from gradkeel._compat.wrappers import Peers
from gradkeel._distributed import reduce_norm, reduce_shards
from gradkeel.optim._batches import Batch
from gradkeel.optim._settings import Policy


class GpuBatch(Protocol):
    """Parameters on one GPU, for one step. All tensors here are float64 and on that GPU."""

    name: str
    device: torch.device

    def __len__(self) -> int: ...

    def params(self) -> list[Tensor]: ...

    def measure(self) -> tuple[Tensor, Tensor]:
        """Return a row of Magnitudes for each parameter, and a report's REFUSED."""

    def update(self, magnitudes: Tensor, clip: Tensor) -> None:
        """Step on the gradients times ``clip``, or not at all if that is NaN."""


def step_on_gpus(
    wholes: Sequence[GpuBatch],
    shards: Sequence[GpuBatch],
    others: Batch | None,
    policy: Policy,
    partition_peers: Peers | None,
) -> Report:
    """Step whole tensors and shards on GPUs, and ``others`` elsewhere, under one policy."""
    first, *rest = *wholes, *shards
    if isinstance(first, CudaBatch) and not (rest or shards or partition_peers) and others is None:
        return Report(first.step(policy.max_norm), first.params(), first.name)
    with torch.no_grad():
        return _step_together(wholes, shards, others, policy, partition_peers)


def _step_together(
    wholes: Sequence[GpuBatch],
    shards: Sequence[GpuBatch],
    others: Batch | None,
    policy: Policy,
    partition_peers: Peers | None,
) -> Report:
    batches = [*wholes, *shards]
    device = batches[0].device
    params = [param for batch in batches for param in batch.params()]
    measured = [batch.measure() for batch in batches]
    magnitudes = torch.cat([rows.to(device) for rows, _ in measured])
    refused = torch.stack([flag.to(device) for _, flag in measured]).max()
    elsewhere: Reading = 0.0, [], None
    if others is not None:
        elsewhere = others.measure() if policy.skips_whole_step else others.update(1.0)
    other_norm, other_culprits, other_backend = elsewhere

    is_finite = magnitudes[:, 0].isfinite().all() & (not found_nonfinite(elsewhere))
    if shards:
        start = sum(map(len, wholes))
        distributed = cast("list[torch.distributed.tensor.DTensor]", params[start:])
        magnitudes[start:], is_finite = reduce_shards(magnitudes[start:], distributed, is_finite)
    norms = torch.cat([magnitudes[:, 1], magnitudes.new_full((1,), other_norm)])
    if shards or partition_peers:  # All ranks show the same norm, and learn of a fault by it.
        norms = torch.where(is_finite, norms, torch.nan)
    norm = reduce_norm(norms, partition_peers)
    is_finite &= ~norm.isnan()

    if policy.max_norm is None:
        clip = torch.ones_like(norm)
    else:
        clip = torch.where(
            norm + CLIP_EPS > policy.max_norm, policy.max_norm / (norm + CLIP_EPS), 1
        )
        clip = torch.where(is_finite, clip, torch.nan)
    for batch, rows in zip(batches, magnitudes.split(list(map(len, batches))), strict=True):
        batch.update(rows.to(batch.device), clip.to(batch.device))
    # Parameters that the host steps have to wait for the decision.
    if others is not None and policy.skips_whole_step and is_finite:
        others.update(float(clip))

    header = torch.stack([norm, clip, (~is_finite).double(), refused])
    backend = name_of_mix([other_backend, *(batch.name for batch in batches)])
    values = torch.cat([header, magnitudes.flatten()])
    return Report(values, params, cast(str, backend), tuple(other_culprits))
