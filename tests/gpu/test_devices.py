"""State and parameters that move between devices, or are spread over them."""

import pytest
import torch

from gradkeel import BGEAdam, GradkeelWarning
from tests.gpu.helpers import (
    GPU,
    Oracles,
    make_params,
    no_waiting,
    poison,
    set_grads,
    snapshot,
    train,
)
from tests.helpers import assert_identical

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("source", "target"), [(CPU, GPU), (GPU, CPU), (GPU, GPU)], ids=str)
def test_a_checkpoint_moves_between_devices(backend, kind, source, target):
    params = make_params(7, 9000, dtype=kind, device=source)
    first, oracles = BGEAdam(params, lr=0.1, backend=backend), Oracles(params, lr=0.1)
    for seed in range(2):
        train(first, [seed])
        oracles.step()

    oracles.params = [param.detach().to(target, copy=True) for param in params]
    second = BGEAdam(oracles.params, backend=backend)
    second.load_state_dict(first.state_dict())
    assert_identical(snapshot(second), snapshot(first))
    assert {value.device for state in second.state.values() for value in state.values()} == {target}
    train(second, [2])
    oracles.step()
    oracles.check(second)


def test_state_follows_parameters_that_move(backend):
    params = make_params(7, 9000, device=CPU)
    optimizer, oracles = BGEAdam(params, backend=backend), Oracles(params)
    for seed, device in enumerate([CPU, GPU, GPU, CPU]):
        for param in params:
            param.grad, param.data = None, param.data.to(device)
        train(optimizer, [seed])
        oracles.step()
    oracles.check(optimizer)
    assert optimizer.performance_stats().steps == 4
    assert optimizer.grad_norm == pytest.approx(oracles.norm, rel=1e-6)


def test_a_damaged_checkpoint_is_refused_at_once():
    optimizer = BGEAdam(make_params(5))
    train(optimizer, [0])
    saved = optimizer.state_dict()
    saved["state"][0] = saved["state"][0] | {"step": -saved["state"][0]["step"]}
    with pytest.raises(ValueError, match="not a valid step count"):
        optimizer.load_state_dict(saved)


def spread_params(other):
    if other == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return [*make_params(9000), *make_params(50, 70, device=other), *make_params(9)]


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_one_optimizer_spans_devices(backend, other, max_grad_norm):
    params = spread_params(other)
    lr = torch.full((), 0.125, device=GPU)
    optimizer = BGEAdam(params, lr, max_grad_norm=max_grad_norm, backend=backend)
    oracles = Oracles(params, lr=0.125, max_grad_norm=max_grad_norm)
    for seed in range(3):
        train(optimizer, [seed])
        oracles.step()
    oracles.check(optimizer)
    assert optimizer.grad_norm == pytest.approx(oracles.norm, rel=1e-6)


@pytest.mark.parametrize("bad", [0, 1])
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_nan_on_one_device_stops_the_other(backend, other, bad):
    params = spread_params(other)
    optimizer = BGEAdam(params, nonfinite="skip_step", backend=backend)
    train(optimizer, [0])
    before = snapshot(optimizer)
    poison(params[bad])
    with pytest.warns(GradkeelWarning, match=f"gradient of parameter {bad} of"):  # noqa: PT031
        optimizer.step()
        optimizer.performance_stats()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("other", "max_grad_norm"), [("cpu", None), ("cuda:1", 1.0)])
def test_only_a_decision_for_the_host_makes_it_wait(backend, other, max_grad_norm):
    params = spread_params(other)
    optimizer = BGEAdam(params, max_grad_norm=max_grad_norm, backend=backend)
    set_grads(params, 0)
    with no_waiting():
        optimizer.step()
        optimizer.step()
    assert [state["step"] for state in snapshot(optimizer)] == [2] * 4
