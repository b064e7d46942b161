"""What users and other libraries do to the weights and the state between steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW

from gradkeel import BGEAdam
from gradkeel._backends import state as description
from tests.helpers import assert_identical, make_params, params_of, set_grads, snapshot, train

KINDS = torch.float32, torch.float64, torch.bfloat16, torch.float16
MOMENTS = "exp_avg", "exp_avg_sq"


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_infinite_weights_stay_and_leave_the_others_alone(
    backend, kind, weight_decay, earlier_steps
):
    (masked,), (plain,) = (make_params(101, dtype=kind) for _ in range(2))
    mask = torch.tensor([-torch.inf, torch.inf] * 20, dtype=kind)
    for param in (masked, plain):
        optimizer = BGEAdam([param], lr=0.01, weight_decay=weight_decay, backend=backend)
        train(optimizer, range(earlier_steps))
        if param is masked:
            param.detach()[-40:] = mask
        train(optimizer, range(3, 6))
    assert_identical(masked.detach(), torch.cat([plain.detach()[:-40], mask]))


RESIZES = {
    "pruned": lambda x: x[torch.arange(10) % 3 > 0],
    "grown": lambda x: F.pad(x, (0, 0, 0, 3)),
}


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("change", RESIZES)
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_parameter_is_resized_with_its_moments(backend, kind, change, is_reloaded):
    def run(make, dtype):
        start = torch.randn(10, 4, generator=torch.Generator().manual_seed(0)).bfloat16() / 4
        optimizer = make([table := nn.Parameter(start.to(dtype))])
        for step in range(10):
            if step == 5:
                state = optimizer.state.pop(table)
                table = nn.Parameter(RESIZES[change](table.detach()))
                state.update({key: RESIZES[change](state[key]) for key in MOMENTS})
                optimizer.param_groups[0]["params"], optimizer.state[table] = [table], state
                if is_reloaded:
                    optimizer.load_state_dict(optimizer.state_dict())
            table.grad = table.detach() - 2
            optimizer.step()
        return table.detach().double()

    like_adamw = {"entropy_weighting": False, "adaptive_parameters": False, "backend": backend}
    ours = run(lambda params: BGEAdam(params, lr=0.02, **like_adamw), kind)
    expected = run(lambda params: AdamW(params, lr=0.02), torch.float64)
    torch.testing.assert_close(ours, expected, rtol=0, atol=max(torch.finfo(kind).eps, 1e-6))


def by_checkpoint(source, target):
    target.load_state_dict(copy.deepcopy(source.state_dict()))


def by_torchs_loader(source, target):
    torch.optim.Optimizer.load_state_dict(target, copy.deepcopy(source.state_dict()))


def by_adamws_keys(source, target):
    for param, state in source.state.items():
        target.state[param].update({key: state[key].clone() for key in MOMENTS})
        target.state[param]["step"] = state["step"].float()


def by_sharing(source, target):
    target.state = source.state


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
@pytest.mark.parametrize(
    ("hand_over", "adamw_steps"),
    [(by_checkpoint, 5), (by_torchs_loader, 5), (by_adamws_keys, 5), (by_sharing, 60)],
)
def test_after_steps_of_adamw_our_own_state_starts_afresh(backend, kind, hand_over, adamw_steps):
    if kind == torch.bfloat16 and hand_over in (by_adamws_keys, by_sharing):
        pytest.skip("AdamW cannot step on float32 moments of a bfloat16 weight")
    params = make_params(50, dtype=kind)
    ours, adamw = BGEAdam(params, backend=backend), AdamW(params)
    train(ours, range(3))
    hand_over(ours, adamw)
    train(adamw, range(adamw_steps))
    clean = BGEAdam(copy.deepcopy(params), backend=backend)
    state = adamw.state[params[0]]
    clean.state[params_of(clean)[0]] = {key: state[key].clone() for key in ("step", *MOMENTS)}
    hand_over(adamw, ours)
    for optimizer in (ours, clean):
        train(optimizer, [7, 8])
    assert_identical(params_of(ours), params_of(clean))


def test_torchs_loader_keeps_our_own_state_if_no_one_else_has_stepped():
    source = BGEAdam(make_params(50, dtype=torch.float64))
    train(source, range(3))
    resumed = BGEAdam(copy.deepcopy(params_of(source)))
    by_torchs_loader(source, resumed)
    train(source, [4])
    train(resumed, [4])
    assert_identical(snapshot(resumed), snapshot(source))


@pytest.mark.parametrize("before", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("after", KINDS, ids=str)
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_converting_the_model_moves_no_weight(backend, before, after, is_reloaded):
    model = nn.Linear(40, 40).to(before)
    optimizer = BGEAdam(model.parameters(), lr=0.01, backend=backend)
    train(optimizer, range(3))
    model.to(after)
    if is_reloaded:
        optimizer.load_state_dict(optimizer.state_dict())
    expected, optimizer.param_groups[0]["lr"] = copy.deepcopy(model.state_dict()), 0.0
    train(optimizer, [3])
    assert_identical(model.state_dict(), expected)


def test_a_device_without_float64_gets_no_such_state_but_the_step(monkeypatch):
    reference = BGEAdam(make_params(50), backend="torch")
    train(reference, range(3))
    monkeypatch.setattr(description, "has_float64", lambda _: False)
    resumed = BGEAdam(params := copy.deepcopy(params_of(reference)), backend="torch")
    resumed.load_state_dict(reference.state_dict())
    set_grads(params, 3)
    resumed.step()
    wide = [key for key, value in resumed.state[params[0]].items() if value.dtype == torch.float64]
    assert wide == ["step"]
    assert resumed.state_dict()["state"][0]["entropy_state"].dtype == torch.float64
    monkeypatch.undo()
    train(reference, [3])
    torch.testing.assert_close(params, params_of(reference))


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_an_optimizer_built_from_adamws_groups_keeps_its_own_state(kind):
    source = BGEAdam(AdamW(make_params(50, dtype=kind)).param_groups)
    train(source, range(3))
    resumed = BGEAdam(copy.deepcopy(params_of(source)))
    resumed.load_state_dict(source.state_dict())
    for other in resumed, copy.deepcopy(source):
        assert_identical(snapshot(other), snapshot(source))
    if kind != torch.float64:  # The first release saved torch's keys with the groups.
        saved = source.state_dict()
        saved["param_groups"][0]["differentiable"] = False
        resumed.load_state_dict(saved)
        assert_identical(snapshot(resumed), snapshot(source))


def test_a_checkpoint_that_was_cast_to_float32_keeps_its_history():
    train(source := BGEAdam(make_params(50)), range(3))
    saved = source.state_dict()
    saved["state"][0] = {key: value.float() for key, value in saved["state"][0].items()}
    (resumed := BGEAdam(make_params(50))).load_state_dict(saved)
    assert resumed.entropy_stats().mean == pytest.approx(source.entropy_stats().mean)
