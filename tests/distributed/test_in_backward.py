"""Steps in the backward pass on several ranks."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, RunLog
from tests.distributed import setups
from tests.helpers import assert_identical


def make_run(kind, **settings):
    model = setups.make_model()
    if kind == "fsdp2 by layer":
        for index in range(2):
            model[index] = checkpoint_wrapper(model[index])
            fully_shard(model[index], mesh=setups.mesh_of(dist.get_world_size()))
    return setups.spread(kind.split()[0], model, **settings)


def _gives_the_same_bits(kind, settings, folder):
    ours, ordinary = make_run(kind, **settings), make_run(kind, **settings)
    with GradientMonitor(*ours[:2], log_dir=folder / "ours"):
        for seed in range(12):
            with ours[1].step_in_backward():
                setups.backward(ours, seed)
            assert all(param.grad is None for param in ours[0].parameters())
            ours[1].step()
    with GradientMonitor(*ordinary[:2], log_dir=folder / "ordinary"):
        setups.train(ordinary, range(12))
    assert_identical(setups.weights(ours), setups.weights(ordinary))
    assert ours[1].performance_stats() == ordinary[1].performance_stats()
    assert ours[1].grad_norm == pytest.approx(ordinary[1].grad_norm, rel=1e-14)
    if dist.get_rank() == 0:
        for field in (expected := RunLog(folder / "ordinary")).fields:
            np.testing.assert_array_equal(RunLog(folder / "ours")[field], expected[field], field)


@pytest.mark.parametrize(
    ("size", "kind", "settings"),
    [
        (2, "fsdp2", {"spike_clip": 1.2}),
        (2, "fsdp2 by layer", {"single_pass": True, "state_bits": 16}),
        (2, "tp", {}),
        (4, "hsdp", {}),
    ],
    ids=str,
)
def test_shards_get_the_bits_of_an_ordinary_step(ranks, tmp_path, size, kind, settings):
    ranks.run(size, _gives_the_same_bits, kind, settings, tmp_path)


def _clips_spikes_of_whole_tensors():
    runs = make_run("fsdp2", spike_clip=1.1), setups.alone(setups.make_model(), spike_clip=1.1)
    for run in runs:
        setups.train(run, range(16))
    torch.testing.assert_close(*map(setups.weights, runs))


def test_spike_clip_goes_by_whole_tensors(ranks):
    ranks.run(2, _clips_spikes_of_whole_tensors)


def _skips_together():
    model, optimizer, _ = run = make_run("fsdp2 by layer")
    before = setups.weights(run)
    with optimizer.step_in_backward():
        model(torch.full((2, 7), torch.nan if dist.get_rank() else 1.0)).sum().backward()
    with pytest.warns(GradkeelWarning, match="NaN or inf"):
        optimizer.step()
    assert optimizer.performance_stats().skips == 1
    assert_identical(setups.weights(run)[:-3], before[:-3])  # The last two biases' are finite.


def test_one_ranks_nan_is_one_skip_on_all(ranks):
    ranks.run(2, _skips_together)


def _refuses_ddp():
    model, optimizer, _ = run = make_run("ddp")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"DDP.*Use FSDP2"), optimizer.step_in_backward():
        setups.backward(run, 0)
    assert_identical(model.state_dict(), before)


def test_ddp_is_refused(ranks):
    ranks.run(2, _refuses_ddp)


def _refuses_ddp_that_comes_later(is_composable):
    wrap = replicate if is_composable else torch.nn.parallel.DistributedDataParallel
    model, x = setups.make_model(), torch.ones(2, 7)
    optimizer = BGEAdam(model.parameters())
    with optimizer.step_in_backward():
        model(x).sum().backward()
    optimizer.step()
    before, wrapped = copy.deepcopy(model.state_dict()), wrap(model)
    with pytest.raises(RuntimeError, match=r"DDP.*Use FSDP2"), optimizer.step_in_backward():
        wrapped(x).sum().backward()
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("is_composable", [False, True])
def test_ddp_that_comes_after_the_first_step_is_refused(ranks, is_composable):
    ranks.run(2, _refuses_ddp_that_comes_later, is_composable)
