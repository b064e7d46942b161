"""One optimizer step: sort the parameters among the back ends, check them all, then write."""

import math
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkeel._backends import shards
from gradkeel._backends.native import NativeBatch
from gradkeel._backends.plain import PlainBatch
from gradkeel._backends.rule import Part, Reading, Rule, State, found_nonfinite
from gradkeel._backends.tensors import has_values
from gradkeel._backends.wrappers import Peers
from gradkeel.optim._batches import Batch, MixedBatch, PartitionedBatch, ShardedBatch
from gradkeel.optim._parameters import ParameterFault, check_steppable, describe, takes_kernel
from gradkeel.optim._settings import Group, Policy, read_rule_of
from gradkeel.optim._state import check_state, fit_state

# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_CLIP_EPS = 1e-6

_States = MutableMapping[Tensor, State]


class _Checked(NamedTuple):
    rule: Rule
    param: Tensor
    grad: Tensor
    is_native: bool


def run_step(
    groups: Sequence[Group], state: _States, policy: Policy, partition_peers: Peers | None
) -> Reading:
    """Step every parameter that has a gradient, as far as the policy allows."""
    native = NativeBatch()
    unprepared = []
    for index, group in enumerate(groups):
        rule, params = read_rule_of(index, group), group["params"]
        if policy.backend != "torch":
            # After the first step, the kernels usually take everything here.
            params = native.add_group(rule, params, state)
        if params:
            unprepared.append((rule, params))
    batch: Batch = native
    if unprepared:
        batch = _prepare(_check(unprepared, groups, state, policy.backend), native, state)
    if partition_peers:
        batch = PartitionedBatch(batch, partition_peers)

    if not policy.skips_whole_step:
        return batch.update(1.0)
    norm, _, _ = reading = batch.measure()
    if not found_nonfinite(reading):
        max_norm = policy.max_grad_norm or math.inf
        batch.update(min(1.0, max_norm / (norm + _CLIP_EPS)))
    return reading


def _check(
    unprepared: list[tuple[Rule, list[Tensor]]],
    groups: Sequence[Group],
    state: _States,
    backend: str,
) -> list[_Checked]:
    checked = []
    for rule, params in unprepared:
        for param in params:
            if (grad := param.grad) is None or shards.is_elsewhere(param):
                continue
            try:
                check_steppable(param, grad)
                check_state(param, state.get(param, {}))
                checked.append(_Checked(rule, param, grad, takes_kernel(param, grad, backend)))
            except ParameterFault as fault:
                raise RuntimeError(f"cannot step {describe(groups, param)}: {fault}") from None
    return checked


@torch.no_grad()
def _prepare(checked: list[_Checked], native: NativeBatch, state: _States) -> Batch:
    plain, native_shards, plain_shards = PlainBatch(), NativeBatch(), PlainBatch()
    sharded = defaultdict(list)
    grads = shards.finish_reductions([item.grad for item in checked])
    for (rule, param, _, is_native), grad in zip(checked, grads, strict=True):
        param_state = state.setdefault(param, {})
        fit_state(param, param_state, rule)
        values = shards.local(param)
        if not has_values(values):
            continue
        if shards.is_distributed(param):
            batch = native_shards if is_native else plain_shards
            sharded[batch].append(param)
        else:
            batch = native if is_native else plain
        local_state = {key: shards.local(value) for key, value in param_state.items()}
        batch.add(Part(rule, param, values, shards.shard_like(param, grad), local_state))
    wholes = MixedBatch(native, plain)
    return ShardedBatch(wholes, sharded) if sharded else wholes
