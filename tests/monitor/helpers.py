import numpy as np
import pytest
import torch
from torch import nn

from tests.oracle import entropy, to_numpy


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 3)
    )


def loss_of(model):
    x = torch.randn(32, 6)
    return (model(x) - x[:, :3]).square().mean()


def train(model, optimizer, steps, before_step=lambda: None):
    for _ in range(steps):
        model.zero_grad()
        loss_of(model).backward()
        before_step()
        optimizer.step()


def assert_stats(layer, grad):
    x = to_numpy(grad).ravel()
    expected = {
        "norm": np.linalg.norm(x),
        "mean": x.mean(),
        "std": x.std(),
        "min": x.min(),
        "max": x.max(),
        "zero_fraction": np.mean(x == 0),
        "entropy": entropy(x),
    }
    actual = {name: getattr(layer, name) for name in expected}
    assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6 * expected["norm"])


def assert_sees(monitor, grads):
    results = monitor.results()
    assert results.layers.keys() == grads.keys()
    for name, grad in grads.items():
        assert_stats(results[name], grad)


def grads_of(model):
    return {name: param.grad.clone() for name, param in model.named_parameters()}


def told(monitor):
    return [(alert.kind, alert.step, *alert.layers) for alert in monitor.alerts]


def of_kind(monitor, kind):
    return [alert for alert in monitor.alerts if alert.kind == kind]


def noise(steps, layers=8, seed=0):
    """Return healthy norms, which rise over two decades from the first layer to the last."""
    generator = np.random.default_rng(seed)
    common = generator.lognormal(0, 0.3, (steps, 1))
    return common * generator.lognormal(0, 0.1, (steps, layers)) * np.logspace(-2, 0, layers)


def assert_update(layer, before, after, rel=1e-5):
    before, after = to_numpy(before), to_numpy(after)
    weights, update = np.linalg.norm(after), np.linalg.norm(after - before)
    actual = layer.weight_norm, layer.update_norm, layer.update_ratio
    assert actual == pytest.approx((weights, update, update / weights), rel=rel)
    assert layer.unchanged_fraction == pytest.approx(np.mean(before == after), abs=rel)
