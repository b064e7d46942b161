"""A plan that shards the model, followed on two ranks."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradkeel.graph._planning.setups import Setup
from tests.graph import plans


class StorageWatcher(TorchDispatchMode):
    """Torch's profiler misses what gloo's threads free, and FSDP2 resizes storages in place."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves((args, kwargs, result)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                self.storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def peak_of_storages(step, resident):
    watcher = StorageWatcher()
    watcher.storages.update(tensor.untyped_storage() for tensor in resident)
    with watcher:
        step()
    return watcher.peak


def follows_the_plan(make_model, batch_size, allowed):
    job = plans.Job(make_model, batch_size)
    plan = job.plan(1, max_ranks=2, exclude=set(Setup._fields) - {"sharding", *allowed})
    assert [change.kind for change in plan.changes] == [*allowed, "sharding"]
    assert job.measured_peak(plan, peak_of_storages) == pytest.approx(plan.planned_peak, rel=0.05)


@pytest.mark.parametrize(
    ("make_model", "batch_size", "allowed"),
    [
        # With fewer blocks, the buffers would take more than two ranks save.
        (partial(plans.llama, 8), 1, ["step_in_backward", "state_bits", "checkpointing"]),
        (plans.gpt2, 2, ["chunked_loss"]),
        (plans.gpt2, 2, ["accumulation"]),
    ],
)
def test_the_peak_of_each_rank_is_within_5_percent(ranks, make_model, batch_size, allowed):
    ranks.run(2, follows_the_plan, make_model, batch_size, allowed)
