"""One optimizer step: gather the parameters into batches, then measure and update them."""

from collections.abc import Sequence

from gradkeel._backends.gpu_report import Report
from gradkeel._backends.native import NativeBatch
from gradkeel._backends.rule import Reading, clip_factor, found_nonfinite
from gradkeel._compat.wrappers import Peers
from gradkeel.optim._batches import Batch, PartitionedBatch
from gradkeel.optim._gpu_step import step_on_gpus
from gradkeel.optim._observers import ObservedBatch
from gradkeel.optim._settings import Group, Policy, read_rule_of
from gradkeel.optim._sorting import Sorting, States, Unsorted


def run_step(
    groups: Sequence[Group],
    state: States,
    policy: Policy,
    partition_peers: Peers | None,
    observed: list[ObservedBatch] | None = None,
) -> Reading | Report:
    """Step every parameter that has a gradient, as far as the policy allows.

    If a list is given as ``observed``, it gets the batches, which take all figures on the way.
    """
    native = NativeBatch()
    unsorted = []
    for index, group in enumerate(groups):
        rule, params = read_rule_of(index, group, wait=False), group["params"]
        if params and params[0].is_cpu and policy.backend != "torch" and not rule.live:
            # After the first step, the kernels usually take everything here.
            params = native.add_group(rule, params, state)
        if params:
            unsorted.append(Unsorted(index, rule, params))

    batch: Batch = native
    sorting = None
    if unsorted:
        sorting = Sorting(native, groups, state, policy.backend)
        sorting.add(unsorted)
    if observed is not None:
        observed += filter(len, sorting.all_batches() if sorting else [native])
        for member in observed:
            member.observe()
    if sorting:
        on_host = sorting.on_host()
        wholes, shards = sorting.on_gpus(sharded=False), sorting.on_gpus(sharded=True)
        if wholes or shards:
            return step_on_gpus(wholes, shards, on_host, policy, partition_peers)
        if on_host is not None:
            batch = on_host
    if partition_peers:
        batch = PartitionedBatch(batch, partition_peers)

    if (max_norm := policy.max_norm) is None:
        return batch.update(1.0)
    norm, _, _ = reading = batch.measure()
    if not found_nonfinite(reading):
        batch.update(clip_factor(norm, max_norm))
    return reading
