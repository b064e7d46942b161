"""Loading a checkpoint whose parameters are in another order."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state

from gradkeel import BGEAdam, GradkeelWarning
from tests.helpers import assert_identical, train

RATES = {"a": 0.1, "b": 0.2, "c": 0.3}


def build(*groups, kind=BGEAdam, prefix=""):
    """Each group is a string of one-letter layer names, and has the rate of the first."""
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in "".join(groups)})
    specs = [
        {
            "params": [
                pair for name in group for pair in model[name].named_parameters(prefix + name)
            ],
            "lr": RATES[group[0]],
        }
        for group in groups
    ]
    return model, kind(specs)


def moments(model, optimizer):
    return {name: optimizer.state[param]["exp_avg"] for name, param in model.named_parameters()}


def rates(optimizer):
    return {name: group["lr"] for group in optimizer.param_groups for name in group["param_names"]}


@pytest.mark.parametrize("kind", [BGEAdam, torch.optim.AdamW])
@pytest.mark.parametrize(("saved", "now"), [(["abc"], ["cab"]), (["a", "bc"], ["cb", "a"])])
def test_the_same_names_are_matched_by_name(kind, saved, now):
    old, new = build(*saved, kind=kind), build(*now)
    names = [group["param_names"].copy() for group in new[1].param_groups]
    train(old[1], range(3))
    new[1].load_state_dict(old[1].state_dict())
    assert_identical(moments(*new), moments(*old))
    assert rates(new[1]) == rates(old[1])
    assert [group["param_names"] for group in new[1].param_groups] == names


def test_a_group_made_of_unlike_groups_gets_its_moments_and_a_warning():
    old, new = build("a", "bc"), build("abc")
    train(old[1], range(3))
    with pytest.warns(GradkeelWarning, match="differ in lr.*saved group 1"):
        new[1].load_state_dict(old[1].state_dict())
    assert_identical(moments(*new), moments(*old))


def test_reordered_groups_warn_that_a_scheduler_goes_by_position():
    old, new = build("a", "b"), build("b", "a")
    torch.optim.lr_scheduler.StepLR(old[1], 1)
    with pytest.warns(GradkeelWarning, match="scheduler"):
        new[1].load_state_dict(old[1].state_dict())


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "net.body."])
def test_other_names_load_by_position_and_warn_only_of_a_reordering(prefix):
    old, same, swapped = build("ab", prefix=prefix), build("ab"), build("ba")
    train(old[1], range(3))
    same[1].load_state_dict(old[1].state_dict())
    assert same[1].param_groups[0]["param_names"][0] == "a.weight"
    with pytest.warns(GradkeelWarning, match=f"'b.weight' got the state of '{prefix}a.weight'"):
        swapped[1].load_state_dict(old[1].state_dict())
    for loaded in (same, swapped):
        assert_identical(list(moments(*loaded).values()), list(moments(*old).values()))


def test_names_that_repeat_load_by_position():
    def make():
        return BGEAdam([{"params": nn.Linear(2, 2).named_parameters()} for _ in range(2)])

    old, new = make(), make()
    train(old, [0])
    new.load_state_dict(old.state_dict())
    assert_identical(new.state_dict()["state"], old.state_dict()["state"])


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_is_not_reordered_twice(tmp_path, flatten):
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flatten)
    old, new = build("ab"), build("ba")
    train(old[1], range(3))
    dcp.save(dcp_state.get_optimizer_state_dict(*old, options=options), checkpoint_id=tmp_path)
    loaded = copy.deepcopy(dcp_state.get_optimizer_state_dict(*new, options=options))
    dcp.load(loaded, checkpoint_id=tmp_path)
    dcp_state.set_optimizer_state_dict(*new, loaded, options=options)
    assert_identical(moments(*new), moments(*old))


def test_a_group_that_is_split_warns_and_shares_no_tensor():
    old, new = build("abc"), build("b", "ca")
    old[1].param_groups[0]["lr"] = torch.tensor(0.5)
    train(old[1], range(3))
    with pytest.warns(GradkeelWarning, match="now in groups that differ in lr"):
        new[1].load_state_dict(old[1].state_dict())
    assert_identical(moments(*new), moments(*old))
    new[1].param_groups[0]["lr"].zero_()
    assert new[1].param_groups[1]["lr"] == 0.5
