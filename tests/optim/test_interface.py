"""What code written for torch's optimizers relies on, and BGEAdam's own methods."""

import json

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim import optimizer as torch_optimizer

from gradkeel import BGEAdam
from tests.helpers import assert_identical, assert_matches, make_params, set_grads, snapshot, train
from tests.oracle import DEFAULTS, Oracle


def test_defaults():
    assert BGEAdam(make_params(1)).defaults == DEFAULTS | {
        "max_entropy_history": 100,
        "max_grad_norm": None,
        "nonfinite": "skip_tensor",
        "backend": "auto",
        "max_consecutive_skips": 100,
    }


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        (BGEAdam.for_large_models, [1e-4, 0.1, 0.05, 0.02, 0.02, 50]),
        (BGEAdam.for_vision, [2e-4, 0.05, 0.15, 0.08, 0.08, 75]),
        (BGEAdam.for_high_performance, [1e-3, 0.01, 0.08, 0.03, 0.03, 32]),
    ],
)
def test_presets(preset, expected):
    names = ["lr", "weight_decay", "entropy_scaling", "beta1_adaptation", "beta2_adaptation"]
    defaults = preset(make_params(1)).defaults
    assert [defaults[name] for name in [*names, "max_entropy_history"]] == expected
    overrides = {"lr": 0.5, "entropy_scaling": 1.0, "maximize": True}
    assert preset(make_params(1), **overrides).defaults == defaults | overrides


def test_groups_have_their_own_settings(backend):
    settings = [{"lr": 0.1}, {"entropy_mode": "absolute", "weight_decay": 1.0}, {"maximize": True}]
    params = make_params(20, 30, 40)
    groups = [{"params": [param], **own} for param, own in zip(params, settings, strict=True)]
    optimizer = BGEAdam(groups[:2], backend=backend)
    optimizer.add_param_group(groups[2])
    oracles = [Oracle(param, **own) for param, own in zip(params, settings, strict=True)]
    for seed in range(3):
        train(optimizer, [seed])
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(param.grad)
            assert_matches(optimizer, param, oracle)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6),
    ],
)
@pytest.mark.filterwarnings("error")
def test_schedulers_move_the_rate_and_the_betas(backend, schedule, as_tensor):
    (param,) = make_params(40)
    optimizer = BGEAdam([param], lr=torch.tensor(0.1) if as_tensor else 0.1, backend=backend)
    scheduler, oracle, group = schedule(optimizer), Oracle(param), optimizer.param_groups[0]
    for seed in range(8):
        train(optimizer, [seed])
        oracle.settings.update(lr=float(group["lr"]), betas=group["betas"])
        oracle.step(param.grad)
        scheduler.step()
    assert_matches(optimizer, param, oracle)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_any_setting_may_change_between_steps(as_tensor):
    (param,) = make_params(40)
    optimizer, oracle, decay = BGEAdam([param], lr=0.1), Oracle(param, lr=0.1), torch.zeros(())
    for seed, value in enumerate([0.5, 0.25, 0.5]):
        optimizer.param_groups[0]["weight_decay"] = decay.fill_(value) if as_tensor else value
        oracle.settings["weight_decay"] = value
        train(optimizer, [seed])
        oracle.step(param.grad)
    assert_matches(optimizer, param, oracle)


def test_the_closure_runs_first_with_gradients_on():
    param = torch.nn.Parameter(torch.ones(3))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert BGEAdam([param]).step(closure) == 3
    assert (param < 1).all()


@pytest.mark.parametrize(
    ("register", "steps_seen"),
    [
        (BGEAdam.register_step_pre_hook, [0]),
        (BGEAdam.register_step_post_hook, [1]),
        (lambda _, hook: torch_optimizer.register_optimizer_step_pre_hook(hook), [0]),
        (lambda _, hook: torch_optimizer.register_optimizer_step_post_hook(hook), [1]),
    ],
)
def test_step_hooks(register, steps_seen):
    optimizer, seen = BGEAdam(make_params(3)), []
    with register(optimizer, lambda stepped, *_: seen.append(stepped.performance_stats().steps)):
        train(optimizer, [0])
    train(optimizer, [1])
    assert seen == steps_seen


def test_the_profiler_sees_the_step():
    optimizer = BGEAdam(make_params(3))
    with torch.profiler.profile() as profile:
        train(optimizer, [0])
    assert "Optimizer.step#BGEAdam.step" in {event.name for event in profile.events()}


def test_parameters_without_gradients_get_no_state(backend):
    optimizer = BGEAdam(make_params(3), backend=backend)
    optimizer.step()
    assert not optimizer.state
    assert optimizer.grad_norm == 0


@pytest.mark.parametrize("sizes", [[4] * 9, [100] * 9, [2, 2, 2, 5, 5, 5, 5, 5, 3]])
def test_entropy_stats_cover_the_last_steps(backend, sizes):
    params = make_params(10, 500)
    optimizer, oracles = BGEAdam(params, backend=backend), [Oracle(param) for param in params]
    assert optimizer.entropy_stats().mean is None
    for seed, size in enumerate(sizes):
        optimizer.param_groups[0]["max_entropy_history"] = size
        train(optimizer, [seed])
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(param.grad)
    recent = [entropy for oracle in oracles for entropy in oracle.entropies[-sizes[-1] :]]
    expected = {"min": min(recent), "max": max(recent), "mean": sum(recent) / len(recent)}
    assert optimizer.entropy_stats().to_dict() == pytest.approx(expected, abs=1e-5)


def test_the_history_can_be_turned_off(backend):
    optimizer = BGEAdam(make_params(10), max_entropy_history=0, backend=backend)
    train(optimizer, range(2))
    assert json.loads(optimizer.entropy_stats().to_json())["mean"] is None


def test_memory_usage():
    optimizer = BGEAdam(make_params(10, 20) + make_params(5, dtype=torch.float64))
    assert optimizer.memory_usage().total_bytes == 0
    train(optimizer, [0])
    assert optimizer.memory_usage().to_dict() == {
        "tensors": 3,
        "parameters": 35,
        "moment_bytes": 320,
        "total_bytes": 320 + 3 * 104 * 8,
    }


def test_performance_stats(instruction_set):
    torch.set_num_threads(2)
    optimizer = BGEAdam(make_params(3))
    train(optimizer, range(2))
    assert optimizer.performance_stats().to_dict() == {
        "steps": 2,
        "skips": 0,
        "backend": "native",
        "instruction_set": instruction_set,
        "threads": 2,
    }


def test_reset_state_starts_afresh():
    params = make_params(30)
    optimizer = BGEAdam(params, lr=0.1)
    train(optimizer, range(3))
    optimizer.reset_state()
    fresh = BGEAdam([params[0].detach().clone()], lr=0.1)
    assert optimizer.performance_stats() == fresh.performance_stats()
    train(optimizer, range(2))
    train(fresh, range(2))
    assert_identical(snapshot(optimizer), snapshot(fresh))


BAD_SETTINGS = [
    ("lr", -1e-3),
    ("lr", float("nan")),
    ("lr", "1e-3"),
    ("lr", torch.ones(2)),
    ("betas", (1.0, 0.999)),
    ("betas", (0.9, -0.1)),
    ("betas", 0.9),
    ("betas", (0.9, 0.9, 0.9)),
    ("eps", -1.0),
    ("weight_decay", float("inf")),
    ("entropy_mode", "relative"),
    ("entropy_scaling", -0.1),
    ("beta1_adaptation", None),
    ("beta2_adaptation", float("nan")),
    ("min_entropy", -1.0),
    ("bias_correction", "false"),
    ("maximize", torch.ones(2)),
    ("max_entropy_history", -1),
    ("max_entropy_history", 2.5),
    ("max_entropy_history", 10**12),
    ("max_grad_norm", 0),
    ("max_grad_norm", float("nan")),
    ("nonfinite", "ignore"),
    ("backend", "cuda"),
    ("max_consecutive_skips", 0),
]


@pytest.mark.parametrize(("name", "value"), BAD_SETTINGS)
def test_bad_settings_are_refused_wherever_they_come_in(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        BGEAdam(make_params(3), **{name: value})

    optimizer = BGEAdam([{"params": make_params(3)}, {"params": make_params(4)}])
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": make_params(5), name: value})
    assert len(optimizer.param_groups) == 2

    train(optimizer, [0])
    before = snapshot(optimizer)
    optimizer.param_groups[1][name] = value
    with pytest.raises(ValueError, match=rf"group 1.*{name}|{name}.*group 1"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_groups_cannot_disagree_about_clipping():
    with pytest.raises(ValueError, match="max_grad_norm applies to the whole optimizer"):
        BGEAdam([{"params": make_params(1)}, {"params": make_params(1), "max_grad_norm": 1.0}])


def with_grad(param, grad=None):
    param.grad = torch.ones_like(param) if grad is None else grad
    return param


def with_stale_grad():
    param = with_grad(torch.ones(4))
    param.data = torch.ones(9)
    return param


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_grad(torch.ones(3), torch.ones(3).to_sparse()), "sparse.*SparseAdam"),
        (
            lambda: with_grad(torch.ones(3).to_sparse(), torch.ones(3).to_sparse()),
            "sparse.*to_dense",
        ),
        (lambda: with_grad(torch.ones(3, dtype=torch.complex64)), "complex.*view_as_complex"),
        (lambda: with_grad(torch.ones(1).expand(3)), "share memory.*clone"),
        (lambda: with_grad(torch.ones(3, dtype=torch.float8_e5m2)), "float8.*convert"),
        (lambda: with_grad(torch.ones(6).unfold(0, 3, 1)), "share memory.*clone"),
        (with_stale_grad, r"\(9,\).*\(4,\).*None"),
    ],
)
def test_a_parameter_that_cannot_be_stepped_is_named_before_any_write(backend, make, message):
    (good,) = make_params(5)
    optimizer = BGEAdam([("good", good)], backend=backend)
    train(optimizer, [0])
    before = snapshot(optimizer)
    optimizer.add_param_group({"params": [("odd.weight", make())]})
    set_grads([good], 1)
    with pytest.raises(RuntimeError, match=rf"'odd\.weight'.*{message}"):
        optimizer.step()
    assert len(optimizer.state) == 1
    del optimizer.param_groups[1]
    assert_identical(snapshot(optimizer), before)
