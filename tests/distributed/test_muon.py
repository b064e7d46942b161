"""Muon on shards: each matrix is orthogonalized whole and once, and the result is one process's."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning
from gradkeel.optim._muon import newton_schulz
from tests.distributed.setups import (
    alone,
    backward,
    make_model,
    mesh_of,
    spread,
    train,
    weights,
    whole,
)
from tests.helpers import assert_identical, make_params, set_grads


def trains_as_one_process(kind, settings):
    make = functools.partial(make_model, dtype=torch.float64)
    runs = spread(kind, make(), True, **settings), alone(make(), True, **settings)
    for run in runs:
        train(run, range(3))
    torch.testing.assert_close(*map(weights, runs), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "size"),
    [("ddp", 2), ("zero", 2), ("fsdp2", 2), ("fsdp2", 3), ("tp", 2), ("hsdp", 4), ("fsdp2+tp", 4)],
)
def test_training_matches_one_process(ranks, kind, size):
    for settings in {"max_grad_norm": 0.5}, {"backend": "torch"}:
        ranks.run(size, trains_as_one_process, kind, settings)


def steps_as_one_process(mesh_shape, placements):
    # Uneven, with empty shards, filters, and fewer experts than ranks.
    shapes = [(7, 9)] * 4 + [(1, 5), (9, 2), (6, 3, 2, 2), (3, 5, 4), (1, 4, 6), (257, 300)]
    plain, mesh = make_params(*shapes), mesh_of(*mesh_shape)
    place = functools.partial(distribute_tensor, device_mesh=mesh, placements=placements)
    shards = [nn.Parameter(place(param.detach().clone())) for param in plain]
    optimizers = [BGEAdam(params, lr=0.1, update="muon") for params in (plain, shards)]
    counts = []
    for seed in range(2):
        set_grads(plain, seed)
        for shard, param in zip(shards, plain, strict=True):
            shard.grad = place(param.grad)
        for optimizer in optimizers:
            batch = newton_schulz._orthogonalize_batch
            with mock.patch.object(newton_schulz, batch.__name__, wraps=batch) as spy:
                optimizer.step()
            counts.append(sum(len(call.args[0]) for call in spy.call_args_list))
    assert_identical(list(map(whole, shards)), plain)
    dist.all_reduce(total := torch.tensor(counts[1]))
    assert counts[0] == total == 12
    assert counts[1] < 12


@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [
        ((2,), [Shard(0)]),
        ((3,), [Shard(1)]),
        ((2,), [Replicate()]),
        ((2, 2), [Shard(0), Shard(1)]),
        ((2, 2), [Shard(0), Shard(0)]),
        ((2, 2), [Shard(1), Replicate()]),
        ((2, 2), [Replicate(), Shard(0)]),
    ],
    ids=str,
)
def test_any_placement_gives_the_same_bits_and_shares_the_work(ranks, mesh_shape, placements):
    ranks.run(torch.Size(mesh_shape).numel(), steps_as_one_process, mesh_shape, placements)


def watched_with_a_nan_on_one_rank():
    runs = spread("fsdp2", make_model(), True), alone(make_model(), True)
    ratios = []
    for run in runs:
        with GradientMonitor(*run[:2]) as monitor:
            train(run, [0])
        ratios.append(monitor.results()["0.up.weight"].update_ratio)
    assert ratios[0] == pytest.approx(ratios[1], rel=1e-3)
    (model, optimizer, _), before = runs[0], weights(runs[0])
    if dist.get_rank() == 1:
        model[0].up.weight.grad.to_local()[0, 0] = torch.nan
    with pytest.warns(GradkeelWarning, match="0.up.weight"):
        optimizer.step()
    pairs = zip(model.named_parameters(), weights(runs[0]), before, strict=True)
    assert [name for (name, _), new, old in pairs if new.equal(old)] == ["0.up.weight"]


def test_the_monitor_and_skips_go_by_whole_matrices(ranks):
    ranks.run(2, watched_with_a_nan_on_one_rank)


def steps_in_backward():
    ordinary, early = (spread("fsdp2", make_model(), True) for _ in range(2))
    train(ordinary, range(2))
    for seed in range(2):
        with early[1].step_in_backward():
            backward(early, seed)
        early[1].step()
    assert_identical(weights(early), weights(ordinary))


def test_shards_step_in_backward(ranks):
    ranks.run(2, steps_in_backward)


def save_or_resume(folder, options, tolerance=None):
    run = spread("fsdp2", make_model(), True)
    if tolerance is None:
        train(run, range(2))
    state = dict(
        zip(("model", "optimizer"), get_state_dict(*run[:2], options=options), strict=True)
    )
    (dcp.save if tolerance is None else dcp.load)(state, checkpoint_id=folder / "dcp")
    set_state_dict(
        *run[:2],
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )
    train(run, range(2, 4))
    result = weights(run)
    if tolerance is not None:
        torch.testing.assert_close(result, torch.load(folder / "end.pt"), rtol=0, atol=tolerance)
    elif dist.get_rank() == 0:
        torch.save(result, folder / "end.pt")


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_distributed_checkpoint_resumes_on_any_number_of_ranks(ranks, tmp_path, is_flat):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    ranks.run(2, save_or_resume, tmp_path, options)
    ranks.run(2, save_or_resume, tmp_path, options, 0)
    ranks.run(3, save_or_resume, tmp_path, options, 1e-5)
