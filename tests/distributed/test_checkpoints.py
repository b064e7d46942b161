"""Checkpoints across world sizes."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from tests.distributed.setups import alone, make_model, spread, train, weights, whole
from tests.helpers import assert_identical

SETTINGS = {"max_grad_norm": 0.5}


def checkpoint_of(run):
    model, optimizer = get_state_dict(*run[:2])
    return {"model": model, "optimizer": optimizer}


def all_state(run):
    saved = run[1].state_dict()["state"]
    return [{key: whole(value) for key, value in saved[i].items()} for i in sorted(saved)]


def save(folder, dtype):
    run = spread("fsdp2", make_model(dtype=dtype), **SETTINGS)
    train(run, range(3))
    dcp.save(checkpoint_of(run), checkpoint_id=folder / "dcp")
    saved = all_state(run)
    train(run, range(3, 6))
    expected = saved, weights(run)
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")


def resume(folder, dtype):
    model = make_model(dtype=dtype)
    run = spread("fsdp2", model) if dist.is_initialized() else alone(model)
    loaded = checkpoint_of(run)
    dcp.load(loaded, checkpoint_id=folder / "dcp")
    set_state_dict(*run[:2], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    saved, final = torch.load(folder / "expected.pt")
    assert_identical(all_state(run), saved)
    train(run, range(3, 6))
    if dist.is_initialized() and dist.get_world_size() == 2:
        assert_identical(weights(run), final)
    elif dtype == torch.float32:  # Gradients in bfloat16 depend on how the batch is split.
        torch.testing.assert_close(weights(run), final, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_saved_on_2_ranks_it_resumes_on_1_2_and_3(ranks, tmp_path, kind):
    ranks.run(2, save, tmp_path, kind)
    resume(tmp_path, kind)
    ranks.run(2, resume, tmp_path, kind)
    ranks.run(3, resume, tmp_path, kind)


def whole_state_goes_both_ways(dtype):
    single, sharded = (
        alone(make_model(dtype=dtype), **SETTINGS),
        spread("fsdp2", make_model(dtype=dtype)),
    )
    train(single, range(3))
    sharded[1].load_state_dict(single[1].state_dict())
    assert_identical(all_state(sharded), all_state(single))

    again, options = (
        spread("fsdp2", make_model(dtype=dtype)),
        StateDictOptions(full_state_dict=True),
    )
    gathered = get_optimizer_state_dict(*sharded[:2], options=options)
    set_optimizer_state_dict(*again[:2], gathered, options=options)
    back = alone(make_model(dtype=dtype))
    back[1].load_state_dict(again[1].state_dict())
    assert_identical(all_state(back), all_state(single))


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_state_moves_between_one_process_and_shards(ranks, kind):
    ranks.run(2, whole_state_goes_both_ways, kind)


def zero_resumes(folder, dtype):
    run = spread("zero", make_model(dtype=dtype), **SETTINGS)
    train(run, range(3))
    run[1].consolidate_state_dict(to=0)
    if dist.get_rank() == 0:
        torch.save([run[0].state_dict(), run[1].state_dict()], folder / "saved.pt")
    dist.barrier()
    resumed = spread("zero", make_model(dtype=dtype))
    for target, saved in zip(resumed[:2], torch.load(folder / "saved.pt"), strict=True):
        target.load_state_dict(saved)
    train(run, range(3, 6))
    train(resumed, range(3, 6))
    assert_identical(weights(resumed), weights(run))


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_zero_resumes_exactly_through_its_own_loader(ranks, tmp_path, kind):
    ranks.run(2, zero_resumes, tmp_path, kind)
