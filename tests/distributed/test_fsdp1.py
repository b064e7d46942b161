"""FSDP1, whose checkpoints carry only what AdamW's state has."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from gradkeel import BGEAdam, GradkeelWarning
from tests.helpers import assert_identical, snapshot


def build(use_orig_params, kind, **settings):
    torch.manual_seed(0)
    # The table's later rows, on the second rank, never get a gradient.
    layers = nn.Sequential(nn.Embedding(40, 6), nn.Linear(6, 3)).to(kind)
    return wrap(layers, use_orig_params, **settings)


def wrap(layers, use_orig_params, **settings):
    model = FSDP(layers, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    # Offloading from the CPU copies nothing, so torch would save exp_avg_sq as both moments.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
    with pytest.warns(GradkeelWarning, match="FSDP1.*cannot carry.*Use FSDP2"):
        return model, BGEAdam(model.named_parameters(), lr=0.01, **settings)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(3) + step + dist.get_rank()).square().mean().backward()
        optimizer.step()


def saves_and_resumes(use_orig_params, kind, is_adaptive):
    run, by_fsdp, by_rank = (
        build(use_orig_params, kind, adaptive_parameters=is_adaptive) for _ in range(3)
    )
    train(*run, [7])
    run[1].reset_state()
    train(*run, range(3))
    gathered = FSDP.optim_state_dict(*run)
    assert {int(state["step"]) for state in gathered["state"].values()} == {3}
    by_fsdp[1].load_state_dict(FSDP.optim_state_dict_to_load(*by_fsdp, gathered))
    assert_identical(FSDP.optim_state_dict(*by_fsdp)["state"], gathered["state"])
    by_rank[1].load_state_dict(copy.deepcopy(run[1].state_dict()))
    for model, _ in (by_fsdp, by_rank):
        model.load_state_dict(run[0].state_dict())
    for each in (run, by_fsdp, by_rank):
        train(*each, range(3, 5))
    assert_identical(snapshot(by_rank[1]), snapshot(run[1]))
    if kind == torch.float32 and not is_adaptive:  # Then nothing that was left out has an effect.
        assert_identical(by_fsdp[0].state_dict(), run[0].state_dict())
    assert {int(state["step"]) for state in FSDP.optim_state_dict(*by_fsdp)["state"].values()} == {
        5
    }


@pytest.mark.parametrize(
    ("kind", "is_adaptive"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]
)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_it_saves_and_resumes(ranks, use_orig_params, kind, is_adaptive):
    ranks.run(2, saves_and_resumes, use_orig_params, kind, is_adaptive)


def narrow_state_saves_and_resumes(use_orig_params):
    def build_wide():
        torch.manual_seed(0)
        # The second rank's slice of the table is too small for 8 bits.
        layers = nn.Sequential(nn.Embedding(1000, 6), nn.Linear(6, 600))
        return wrap(layers, use_orig_params, state_bits=8, single_pass=True)

    run, by_fsdp, by_rank = (build_wide() for _ in range(3))
    train(*run, range(3))
    gathered = FSDP.optim_state_dict(*run)
    by_fsdp[1].load_state_dict(FSDP.optim_state_dict_to_load(*by_fsdp, gathered))
    assert_identical(FSDP.optim_state_dict(*by_fsdp)["state"], gathered["state"])
    by_rank[1].load_state_dict(copy.deepcopy(run[1].state_dict()))
    by_rank[0].load_state_dict(run[0].state_dict())
    for each in (run, by_rank):
        train(*each, range(3, 5))
    assert_identical(snapshot(by_rank[1]), snapshot(run[1]))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_narrow_state_saves_and_resumes(ranks, use_orig_params):
    ranks.run(2, narrow_state_saves_and_resumes, use_orig_params)


def refuses_muon(use_orig_params):
    layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))
    model = FSDP(layers, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    with pytest.raises(ValueError, match=r"FSDP1 flattens them\. Use FSDP2"):
        BGEAdam.with_muon(model)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_muon_is_refused(ranks, use_orig_params):
    ranks.run(2, refuses_muon, use_orig_params)
