"""Narrow moments on shards and replicas, and their checkpoints across world sizes."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import Shard, distribute_tensor

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning
from tests.distributed.setups import alone, inner, mesh_of, spread, train, weights, whole
from tests.distributed.test_training import assert_same_on_all_ranks
from tests.helpers import assert_identical

MOMENTS = "exp_avg", "exp_avg_sq"


def make_model(dtype=torch.float32):
    """No shard ends where a block does, and the last row leaves other ranks nothing."""
    torch.manual_seed(0)
    layers = nn.Linear(7, 601), nn.Tanh(), nn.Linear(601, 7), nn.Linear(7, 4100), nn.Linear(4100, 1)
    return nn.Sequential(*layers).to(dtype)


def start(bits, kind="fsdp2", dtype=torch.float32):
    model, options = make_model(dtype), {"state_bits": bits, "single_pass": True}
    run = spread(kind, model, **options) if dist.is_initialized() else alone(model, **options)
    run[1].param_groups[0]["lr"] = 1e-4
    return run


def moments_of(run):
    saved = run[1].state_dict()["state"]
    return [whole(saved[index][key]).float() for index in sorted(saved) for key in MOMENTS]


def distance(actual, expected):
    return max((a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True))


def save(folder, bits, options):
    run = start(bits)
    train(run, range(3))
    model, optimizer = get_state_dict(*run[:2], options=options)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "dcp")
    saved = moments_of(run), weights(run)
    train(run, range(3, 6))
    expected = *saved, weights(run)
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")


def resume(folder, bits, options, is_exact=False, planner=None):
    run = start(bits)
    loaded = dict(
        zip(["model", "optimizer"], get_state_dict(*run[:2], options=options), strict=True)
    )
    dcp.load(loaded, checkpoint_id=folder / "dcp", planner=planner)
    set_state_dict(
        *run[:2],
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=options,
    )
    assert run[1].param_groups[0].get("state_bits", 32) == bits
    moments, before, after = torch.load(folder / "expected.pt")
    assert distance(moments_of(run), moments) <= (0 if is_exact else 0.02)
    train(run, range(3, 6))
    moves = ([x - y for x, y in zip(each, before, strict=True)] for each in (weights(run), after))
    assert distance(*moves) <= (0 if is_exact else 0.06)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("bits", "is_flat"), [(32, False), (16, False), (8, False), (8, True)])
def test_saved_on_2_ranks_it_resumes_on_any_number_and_at_any_width(ranks, tmp_path, bits, is_flat):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    ranks.run(2, save, tmp_path, bits, options)
    ranks.run(2, resume, tmp_path, bits, options, True)
    ranks.run(3, resume, tmp_path, bits, options)
    resume(tmp_path, bits, options)
    for width in {32, 16, 8} - {bits}:
        resume(tmp_path, width, options, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))


def replicas_agree_and_resume(kind, bits):
    run = start(bits, kind, torch.bfloat16)
    train(run, range(3))
    assert_same_on_all_ranks(weights(run))
    if kind == "zero":
        run[1].consolidate_state_dict(to=0)
    saved = [x.state_dict() if kind != "zero" or dist.get_rank() == 0 else None for x in run[:2]]
    if kind == "zero":
        dist.broadcast_object_list(saved)
    resumed = start(bits, kind, torch.bfloat16)
    for source, target in zip(saved, resumed[:2], strict=True):
        target.load_state_dict(copy.deepcopy(source))
    for each in run, resumed:
        train(each, range(3, 5))
    assert_identical(weights(resumed), weights(run))
    for width in 32, 16:
        other = start(width, kind, torch.bfloat16)
        other[1].load_state_dict(copy.deepcopy(saved[1]))
        train(other, [0])
        assert {state["exp_avg"].itemsize for state in inner(other).state.values()} == {width // 8}


@pytest.mark.parametrize(("kind", "size"), [("ddp", 2), ("zero", 2), ("hsdp", 4)])
def test_replicas_agree_and_resume(ranks, kind, size):
    ranks.run(size, replicas_agree_and_resume, kind, 8)


def shards_round_as_one_process(bits, backend):
    torch.manual_seed(0)
    single = nn.ParameterList([torch.randn(101, 64).bfloat16()])
    sharded = nn.ParameterList([distribute_tensor(single[0].detach(), mesh_of(2), [Shard(0)])])
    options = {"state_bits": bits, "single_pass": True, "backend": backend}
    optimizers = [BGEAdam(model.parameters(), **options) for model in (single, sharded)]
    monitor = GradientMonitor(sharded, optimizers[1])
    for step in range(4):
        single[0].grad = torch.randn_like(single[0])
        if step == 2:
            single[0].grad[-1, -1] = torch.nan  # Only the last rank holds it.
        sharded[0].grad = distribute_tensor(single[0].grad, mesh_of(2), [Shard(0)])
        for optimizer in optimizers:
            with pytest.warns(GradkeelWarning) if step == 2 else contextlib.nullcontext():
                optimizer.step()
    assert (whole(sharded[0]) == single[0]).double().mean() > 0.995
    assert optimizers[1].performance_stats().skips == 1
    assert monitor.results().layers["0"].norm == pytest.approx(optimizers[0].grad_norm, rel=1e-6)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_shards_round_as_one_process(ranks, bits, backend):
    ranks.run(2, shards_round_as_one_process, bits, backend)
