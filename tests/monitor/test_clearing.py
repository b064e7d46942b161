"""zero_grad() that is called too seldom, or too soon."""

import pytest
import torch
from torch.optim import SGD, AdamW

from gradkeel import BGEAdam, GradientMonitor
from tests.monitor.helpers import loss_of, make_model, of_kind

optimizers = pytest.mark.parametrize("make", [BGEAdam, AdamW, SGD])


def run(make, step, steps=35, **settings):
    model = make_model()
    optimizer = make(model.parameters(), lr=1e-3)
    with GradientMonitor(model, optimizer, **settings) as monitor:
        for _ in range(steps):
            step(model, optimizer)
    assert not any(param._backward_hooks for param in model.parameters())
    return monitor


@optimizers
@pytest.mark.parametrize("frequency", [1, 3])
def test_a_loop_without_zero_grad(make, frequency):
    def step(model, optimizer):
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    monitor = run(make, step, update_frequency=frequency)
    (alert,) = of_kind(monitor, "uncleared")
    assert (alert.layers, alert.severity) == (monitor.names, "critical")
    assert alert.step <= 5 * frequency
    assert "zero_grad()" in alert.message
    assert monitor.results().health == "critical"


@pytest.mark.parametrize("set_to_none", [True, False])
def test_only_the_layers_that_zero_grad_misses_are_named(set_to_none):
    def step(model, optimizer):
        model[:3].zero_grad(set_to_none)
        loss_of(model).backward()
        optimizer.step()

    (alert,) = of_kind(run(BGEAdam, step), "uncleared")
    assert alert.layers == ("4.weight", "4.bias")


@optimizers
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_is_healthy(make, set_to_none):
    def step(model, optimizer):
        for _ in range(3):
            loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    assert run(make, step).alerts == []


def test_another_loss_may_pass_through_before_zero_grad_as_in_a_gan():
    def step(model, optimizer):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model).backward()
        optimizer.step()
        loss_of(model).backward()

    assert run(AdamW, step).alerts == []


@optimizers
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_between_backward_and_step_is_named(make, set_to_none):
    def step(model, optimizer):
        loss_of(model).backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step()

    (alert,) = (monitor := run(make, step)).alerts
    assert (alert.kind, alert.step, alert.layers) == ("no_flow", 9, monitor.names)
    assert "zero_grad() runs between" in alert.message
    assert "does not depend" not in alert.advice


def test_a_loop_that_sets_gradients_to_none_gets_no_probe():
    def step(model, optimizer):
        optimizer.zero_grad()
        # One parameter has the hook that notices backward passes without a step.
        assert sum(bool(param._backward_hooks) for param in model.parameters()) <= 1
        loss_of(model).backward()
        optimizer.step()

    assert run(AdamW, step).alerts == []


@optimizers
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_between_update_and_step_is_named(make, set_to_none):
    monitor = GradientMonitor(model := make_model(), optimizer := make(model.parameters()))
    for _ in range(12):
        loss_of(model).backward()
        monitor.update()
        optimizer.zero_grad(set_to_none)
        optimizer.step()
    (alert,) = monitor.alerts
    assert (alert.kind, alert.step, alert.layers) == ("no_flow", 9, monitor.names)
    assert "zero_grad() runs between" in alert.message
