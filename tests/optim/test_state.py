"""Saving, loading and copying."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

from gradkeel import BGEAdam, GradkeelWarning
from tests.helpers import assert_identical, assert_matches, make_params, params_of, snapshot, train
from tests.oracle import Oracle

SHAPES = 3, (6, 7), 40_000


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def clones(optimizer):
    return [param.detach().clone().requires_grad_() for param in params_of(optimizer)]


def trained(kind=BGEAdam, **settings):
    optimizer = kind(make_params(*SHAPES), **settings)
    train(optimizer, range(3))
    return optimizer


def assert_same_future(optimizer, resumed):
    assert resumed.entropy_stats() == optimizer.entropy_stats()
    train(optimizer, range(10, 14))
    train(resumed, range(10, 14))
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize(
    "settings", [{}, {"entropy_mode": "absolute", "max_grad_norm": 0.1, "max_entropy_history": 2}]
)
def test_resume_is_bit_identical(backend, settings):
    optimizer = trained(lr=0.1, backend=backend, **settings)
    resumed = BGEAdam(clones(optimizer), backend=backend)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same_future(optimizer, resumed)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_work_like_the_original(duplicate):
    optimizer = trained(max_grad_norm=0.5, backend="torch")
    twin = duplicate(optimizer)
    assert twin.performance_stats() == optimizer.performance_stats()
    assert twin.grad_norm == optimizer.grad_norm
    twin.load_state_dict(optimizer.state_dict())
    assert_same_future(optimizer, twin)


def test_the_saved_form():
    saved = through_a_file(trained(lr=np.float64(0.1), betas=(np.float32(0.5), 0.9)).state_dict())
    assert set(saved) == {"state", "param_groups"}
    assert set(saved["state"][0]) == {"step", "exp_avg", "exp_avg_sq", "entropy_state"}
    assert saved["param_groups"][0]["format_version"] == 1


def test_loaded_state_is_a_copy():
    source = trained()
    before = snapshot(source)
    resumed = BGEAdam(clones(source))
    resumed.load_state_dict(source.state_dict())
    train(resumed, [5])
    assert_identical(snapshot(source), before)


def test_loading_keeps_the_back_end_and_the_names():
    resumed = BGEAdam(zip("abc", make_params(*SHAPES), strict=True), backend="torch")
    resumed.load_state_dict(trained(backend="native").state_dict())
    train(resumed, [0])
    assert resumed.performance_stats().backend == "torch"
    assert resumed.param_groups[0]["param_names"] == ["a", "b", "c"]


def test_a_group_added_after_loading_shares_the_loaded_policy():
    resumed = BGEAdam(make_params(*SHAPES))
    resumed.load_state_dict(trained(max_grad_norm=2.0).state_dict())
    resumed.add_param_group({"params": make_params(2)})
    assert resumed.param_groups[1]["max_grad_norm"] == 2.0


def test_a_contiguous_checkpoint_resumes_in_a_channels_last_model(backend):
    (param,) = make_params((8, 8, 3, 3))
    optimizer, oracle = BGEAdam([param], lr=0.1, backend=backend), Oracle(param, lr=0.1)
    train(optimizer, [0])
    oracle.step(param.grad)
    param = param.detach().contiguous(memory_format=torch.channels_last)
    resumed = BGEAdam([param], backend=backend)
    resumed.load_state_dict(optimizer.state_dict())
    train(resumed, [1])
    oracle.step(param.grad)
    assert_matches(resumed, param, oracle)


@pytest.mark.parametrize("flavor", [{}, {"fused": True}, {"foreach": True}])
@pytest.mark.parametrize("entropy", [False, True])
def test_it_carries_on_from_adamw(backend, flavor, entropy):
    adamw = trained(torch.optim.AdamW, lr=0.05, betas=(0.8, 0.95), weight_decay=0.2, **flavor)
    # Without a running mean to compare with, the first step's entropy must not move the betas.
    resumed = BGEAdam(
        clones(adamw), entropy_weighting=False, adaptive_parameters=entropy, backend=backend
    )
    resumed.load_state_dict(through_a_file(adamw.state_dict()))
    seeds = [4] if entropy else [4, 5, 6]
    train(adamw, seeds)
    train(resumed, seeds)
    torch.testing.assert_close(params_of(resumed), params_of(adamw))
    assert "fused" not in resumed.param_groups[0]


def test_adamw_state_that_arrives_by_torchs_own_loader(backend):
    adamw = trained(torch.optim.AdamW, lr=0.05)
    resumed = BGEAdam(clones(adamw), entropy_weighting=False, backend=backend)
    torch.optim.Optimizer.load_state_dict(resumed, copy.deepcopy(adamw.state_dict()))
    train(adamw, [4])
    train(resumed, [4])
    torch.testing.assert_close(params_of(resumed), params_of(adamw))


def test_a_subclass_may_keep_state_of_its_own():
    (param,) = make_params(3)
    optimizer = BGEAdam([param])
    average = optimizer.state[param]["average"] = torch.ones(3)
    train(optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    average.zero_()
    assert_identical(optimizer.state[param]["average"], torch.ones(3))


def test_an_overflowed_adamw_moment_does_no_harm(backend):
    saved = trained(torch.optim.AdamW).state_dict()
    saved["state"][1]["exp_avg_sq"][0] = float("inf")
    resumed = BGEAdam(make_params(*SHAPES), backend=backend)
    resumed.load_state_dict(saved)
    train(resumed, [0])
    assert params_of(resumed)[1].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (torch.optim.AdamW, {"amsgrad": True}, "amsgrad"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "L2 penalty"),
    ],
)
def test_settings_that_cannot_carry_over_are_announced(kind, settings, message):
    with pytest.warns(GradkeelWarning, match=message):
        BGEAdam(make_params(*SHAPES)).load_state_dict(trained(kind, **settings).state_dict())


DAMAGE = {
    r"'c'.*shape \(40000,\).*exp_avg has \(5,\)": lambda s: s["state"][2].update(
        exp_avg=torch.ones(5)
    ),
    "'b'.*no 'exp_avg_sq'": lambda s: s["state"][1].pop("exp_avg_sq"),
    "'b'.*not a dense": lambda s: s["state"][1].update(exp_avg="text"),
    "'a'.*not a valid step count": lambda s: s["state"][0].update(step=torch.tensor(-1.0)),
    "'a'.*entropy_state": lambda s: s["state"][0].update(entropy_state=torch.ones(2)),
    "'c'.*entropy_state": lambda s: s["state"][2]["entropy_state"].fill_(float("nan")),
    "version 2.*upgrade": lambda s: s["param_groups"][0].update(format_version=2),
    "'b'.*NaN": lambda s: s["state"][1]["exp_avg_sq"][0].fill_(float("nan")),
    "entry '0' that belongs to no parameter": lambda s: s["state"].update({"0": s["state"].pop(0)}),
    "lr must be": lambda s: s["param_groups"][0].update(lr=-1),
    r"sizes \[2\]": lambda s: s["param_groups"][0]["params"].pop(),
    "no 'betas'": lambda s: s["param_groups"][0].pop("betas"),
    "not an optimizer's state dict": lambda s: s.pop("state"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_checkpoint_that_does_not_fit_changes_nothing(message):
    optimizer = BGEAdam(zip("abc", make_params(*SHAPES), strict=True), lr=0.5)
    train(optimizer, [0])
    before = snapshot(optimizer)
    saved = trained().state_dict()
    DAMAGE[message](saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    "damage",
    [
        {"exp_avg": torch.ones(41)},
        {"exp_avg_sq": torch.ones(7, 6)},
        {"step": torch.tensor(float("nan"), dtype=torch.float64)},
        {"step": torch.tensor(-5.0, dtype=torch.float64)},
        {"entropy_state": torch.full((103,), float("nan"), dtype=torch.float64)},
        {"entropy_state": torch.ones(1, dtype=torch.float64)},
    ],
)
def test_state_that_bypassed_the_loader_is_checked_by_the_step(backend, damage):
    optimizer = trained(backend=backend)
    optimizer.state[params_of(optimizer)[1]].update(damage)
    before = clones(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0.*reset_state"):
        train(optimizer, [0])
    assert_identical(params_of(optimizer), before)


def test_users_load_hooks_see_real_state():
    source, seen = trained(), []
    resumed = BGEAdam(clones(source))
    resumed.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    resumed.register_load_state_dict_post_hook(lambda loaded: seen.append(snapshot(loaded)))
    resumed.load_state_dict({"wrapped": source.state_dict()})
    assert_identical(seen, [snapshot(source)])


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint_restores_everything(tmp_path, flatten):
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flatten)
    model = torch.nn.Linear(6, 7)
    optimizer = BGEAdam(model.parameters(), lr=0.1, max_grad_norm=1.0)
    train(optimizer, range(3))
    saved = dcp_state.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save(saved, checkpoint_id=tmp_path)

    twin = copy.deepcopy(model)
    resumed = BGEAdam(twin.parameters())
    loaded = dcp_state.get_optimizer_state_dict(twin, resumed, options=options)
    dcp.load(loaded, checkpoint_id=tmp_path)
    dcp_state.set_optimizer_state_dict(twin, resumed, loaded, options=options)
    assert_same_future(optimizer, resumed)


def test_state_made_under_inference_mode_works_outside_it(backend):
    optimizer = BGEAdam(make_params(5), backend=backend)
    with torch.inference_mode():
        train(optimizer, [0])
    train(optimizer, [1])
    assert optimizer.state[params_of(optimizer)[0]]["step"] == 2


def test_capturable_is_saved_only_when_on_and_never_loaded():
    plain, capturable = BGEAdam(make_params(5)), BGEAdam(make_params(5), capturable=True)
    for optimizer in (plain, capturable):
        train(optimizer, [0])
    assert_identical(snapshot(capturable), snapshot(plain))
    saved_plain, saved_capturable = plain.state_dict(), capturable.state_dict()
    plain.load_state_dict(saved_capturable)
    capturable.load_state_dict(saved_plain)
    assert "capturable" not in plain.state_dict()["param_groups"][0]
    assert capturable.param_groups[0]["capturable"] is True
    with pytest.raises(ValueError, match="capturable must be True or False"):
        BGEAdam(make_params(5), capturable="yes")
