"""One step over batches of any back ends: measure, reduce, decide, update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor

from gradkeel._backends import CHANGE_COLUMNS, Batch, GradSummary, Table
from gradkeel._compat.wrappers import Peers
from gradkeel._distributed import add_up_shards, reduce_norm, reduce_table
from gradkeel.optim._muon.rounds import step_matrices
from gradkeel.optim._router import Batches
from gradkeel.optim._settings import Policy

# Indices into the tensor that StepResult.report() returns.
NORM, NONFINITE, INVALID, FIRST_L1 = range(4)
# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_CLIP_EPS = 1e-6
_measure_and_update = methodcaller("measure_and_update")
_CPU = torch.device("cpu")


class HasParams(Protocol):
    """The only method of a batch that is needed after its step."""

    def params(self) -> list[Tensor]: ...


@dataclass(slots=True)
class StepResult:
    """What a step found. The totals are scalars on a GPU if one took part, as in GradSummary.

    Attributes:
        summaries: A summary for each batch. A shard's row describes its whole tensor.
        applied: A table of APPLIED_COLUMNS for each batch, if the step took statistics.
        norm: The total norm of all gradients on all ranks.
        factor: What all gradients were multiplied by, or NaN if the whole step was skipped.
    """

    backend: str | None
    batches: Sequence[HasParams]
    summaries: Sequence[GradSummary]
    applied: Sequence[Table | None]
    norm: Any
    nonfinite: Any
    invalid: Any
    factor: float | Tensor = 1.0

    def report(self) -> tuple[Tensor, list[Tensor]]:
        """Return the totals and each GPU gradient's l1 in one GPU tensor, and those parameters."""
        pairs = zip(self.batches, self.summaries, strict=True)
        on_gpus = [(batch, x.table) for batch, x in pairs if isinstance(x.table, Tensor)]
        totals = _stack([self.norm, self.nonfinite, self.invalid], self.norm.device)
        values = torch.cat([totals, *(table[:, 0].to(totals.device) for _, table in on_gpus)])
        return values, [param for batch, _ in on_gpus for param in batch.params()]


def run_step(
    routed: Batches,
    policy: Policy,
    partition_peers: Peers | None,
    with_stats: bool = False,
    whole_norm: Tensor | None = None,
) -> StepResult:
    """Update the batches, clipping and skipping as the policy says.

    It synchronizes with a GPU only if parameters on the host depend on the GPU's results.

    Args:
        routed: Some or all of the optimizer's parameters. Clipping uses their total norm.
        policy: The settings that apply to the whole optimizer.
        partition_peers: The ranks that step the rest of the model, if any do.
        with_stats: Whether the read of the gradients should fill in all columns.
        whole_norm: The norm to clip and skip by, if other calls step the rest of the model.
    """
    whole, sharded = routed.whole, routed.sharded
    if not (policy.skips_whole_step or sharded or with_stats):
        # No tensor's update depends on another's sums.
        summaries = [*map(_measure_and_update, whole)]
        if routed.has_muon:
            step_matrices(whole, [None] * len(whole))
        return StepResult(
            routed.backend, whole, summaries, (), *totals_of(summaries, partition_peers)
        )

    batches = [*whole, *sharded]
    summaries = [batch.measure(with_stats, not policy.skips_whole_step) for batch in batches]
    if sharded:
        summaries[len(whole) :] = _reduce_shards(sharded, summaries)
    norm, nonfinite, invalid = totals_of(summaries, partition_peers, bool(sharded))
    if whole_norm is None:
        factor = _decide(norm, nonfinite, policy)
    else:
        whole_norm = whole_norm.to(_device_of(summaries), torch.float64)
        factor = _decide(whole_norm, ~whole_norm.isfinite() + nonfinite, policy)
    applied = [batch.update(summaries[i].table, factor) for i, batch in enumerate(batches)]
    if routed.has_muon:
        step_matrices(batches, applied)
    if sharded and with_stats:
        _reduce_changes(sharded, applied[len(whole) :], _device_of(summaries))
    return StepResult(routed.backend, batches, summaries, applied, norm, nonfinite, invalid, factor)


def _decide(norm: Any, nonfinite: Any, policy: Policy) -> float | Tensor:
    """Return the factor for the gradients: below 1 to clip them, and NaN to skip the step."""
    if not policy.skips_whole_step:
        return 1.0
    factor = (policy.max_grad_norm or math.inf) / (norm + _CLIP_EPS)
    if isinstance(factor, float):
        return math.nan if nonfinite else min(1.0, factor)
    return torch.where(nonfinite > 0, torch.nan, torch.where(factor < 1, factor, 1))


def _reduce_shards(sharded: Sequence[Batch], summaries: Sequence[GradSummary]) -> list[GradSummary]:
    """Reduce the shards' summaries, which come last, to summaries of their whole tensors."""
    device, others, own = (
        _device_of(summaries),
        summaries[: -len(sharded)],
        summaries[-len(sharded) :],
    )
    tables = [_as_tensor(summary.table).to(device) for summary in own]
    params: list[Any] = [param for batch in sharded for param in batch.params()]
    others_finite = _stack([summary.nonfinite for summary in others], device).sum() == 0
    joined, all_finite = reduce_table(torch.cat(tables), params, others_finite)
    reduced = []
    for summary, table in zip(own, joined.split(list(map(len, tables))), strict=True):
        norm, home = reduce_norm(table[:, 1], None), summary.table
        rows = table.to(home.device) if isinstance(home, Tensor) else table.cpu().numpy()
        reduced.append(GradSummary(rows, norm, ~all_finite, summary.invalid))
    return reduced


def _reduce_changes(sharded: Sequence[Batch], applied: Sequence[Any], device: torch.device) -> None:
    """Sum the shards' CHANGE_COLUMNS over ranks in place, so that they describe whole tensors."""
    own = [_as_tensor(table)[:, -len(CHANGE_COLUMNS) :] for table in applied]
    params: list[Any] = [param for batch in sharded for param in batch.params()]
    totals = add_up_shards(torch.cat([table.to(device) for table in own]), params)
    for table, total in zip(own, totals.split(list(map(len, own))), strict=True):
        table.copy_(total)


def totals_of(
    summaries: Sequence[GradSummary], peers: Peers | None, has_shards: bool = False
) -> tuple[Any, ...]:
    """Return the norm, ``nonfinite`` and ``invalid`` over all batches and all peer ranks."""
    if len(summaries) == 1 and not peers:
        return summaries[0][1:]
    device = _device_of(summaries)
    _, *columns = zip(*summaries, strict=True)
    norms, nonfinite, invalid = (_stack(column, device) for column in columns)
    if has_shards or peers:  # A NaN norm tells every rank of a non-finite gradient.
        norms = torch.where(nonfinite.max() > 0, torch.nan, norms)
    norm = reduce_norm(norms, peers)
    totals = norm, nonfinite.max() + norm.isnan(), invalid.max()
    return tuple(map(float, totals)) if device == _CPU else totals


def _device_of(summaries: Sequence[GradSummary]) -> torch.device:
    """Return where decisions are taken: on the first GPU that takes part, or else on the host."""
    return next((x.norm.device for x in summaries if _is_on_device(x.norm)), _CPU)


def _is_on_device(scalar: Any) -> TypeGuard[Tensor]:
    return isinstance(scalar, Tensor) and scalar.device != _CPU


def _as_tensor(table: Table) -> Tensor:
    return table if isinstance(table, Tensor) else torch.from_numpy(table)


def _stack(scalars: Sequence[Any], device: torch.device) -> Tensor:
    """Return a float64 vector. It uses ``full``, because a copy to a GPU would synchronize."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": device}
    if device == _CPU:
        return torch.tensor(list(map(float, scalars)), **options)
    return torch.stack(
        [
            x.to(**options) if isinstance(x, Tensor) else torch.full((), x, **options)
            for x in scalars
        ]
    )
