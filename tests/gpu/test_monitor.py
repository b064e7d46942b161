"""The monitor on a GPU."""

import numpy as np
import pytest
import torch

from gradkeel import BGEAdam, GradientMonitor, RunLog
from gradkeel._backends import choice, cuda
from tests.gpu.helpers import (
    DTYPES,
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
from tests.monitor.helpers import assert_sees, assert_update, told


def make_model():
    params = [param for kind in DTYPES for param in make_params(7, (90, 100), dtype=kind)]
    return torch.nn.ParameterList(params), params


def on_host(model):
    return {name: param.grad.cpu() for name, param in model.named_parameters()}


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_it_shares_the_read_without_a_wait_or_a_change(backend, tmp_path, max_grad_norm):
    (model, params), (_, twins) = make_model(), make_model()
    optimizer, unwatched = (
        BGEAdam(x, max_grad_norm=max_grad_norm, backend=backend) for x in (params, twins)
    )
    monitor, oracles = GradientMonitor(model, optimizer, log_dir=tmp_path), Oracles(params)
    for seed in range(2):
        set_grads(params, seed)
        with no_waiting():
            optimizer.step()
        train(unwatched, [seed])
        oracles.step()
    assert_sees(monitor, on_host(model))
    assert_identical(snapshot(optimizer), snapshot(unwatched))
    expected = [oracle.betas[-1][0] for oracle in oracles.each]
    np.testing.assert_allclose(RunLog(tmp_path)["beta1"][-1], expected, rtol=1e-6)


def test_each_gradient_is_summed_once(emulated):
    model, params = make_model()
    optimizer = BGEAdam(params, max_grad_norm=1.0)
    GradientMonitor(model, optimizer)
    train(optimizer, [0])  # The first step also reads the weights.
    before = emulated.launches
    train(optimizer, [1])
    assert emulated.launches - before == 5 + 1  # one more table, and no more passes


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
@pytest.mark.parametrize("has_kernels", [True, False])
def test_by_hand_it_does_not_wait_and_alerts_come_later(monkeypatch, request, has_kernels):
    if not has_kernels:
        monkeypatch.setattr(cuda, "WHY_ABSENT", "none were built")
        choice.why_no_kernels_on.cache_clear()
        request.addfinalizer(choice.why_no_kernels_on.cache_clear)
    model, params = make_model()
    model.append(*make_params(5, device="cpu"))
    monitor = GradientMonitor(model)
    set_grads([*model], 0)
    params[1].grad = torch.randn(90, 200).to(GPU)[:, ::2]
    with no_waiting():
        monitor.update()
    assert_sees(monitor, on_host(model))
    poison(params[2])
    with no_waiting():
        monitor.update()
    assert told(monitor) == [("nonfinite", 1, "2")]


def test_dead_units_are_sampled_without_a_wait():
    layer = torch.nn.Linear(8, 10, bias=False)
    (layer.weight,) = make_params((10, 8))
    monitor = GradientMonitor(layer)
    layer.weight.grad = torch.ones_like(layer.weight)
    layer.weight.grad[:6].zero_()
    for _ in range(40):
        with no_waiting():
            monitor.update()
        torch.cuda.synchronize()
    assert [alert.kind for alert in monitor.alerts] == ["dead_units"]


@pytest.mark.parametrize("settings", [{}, {"single_pass": True}, {"state_bits": 8}], ids=str)
def test_updates_and_the_loss_are_seen_without_a_wait(backend, settings):
    params = make_params(3, (33, 5), 30_001) + make_params(8193, dtype=torch.float64)
    optimizer = BGEAdam(params, lr=0.05, backend=backend, **settings)
    monitor = GradientMonitor(torch.nn.ParameterList(params), optimizer)
    for seed in range(2):
        before, loss = [x.detach().cpu() for x in params], torch.full((), 2.5, device=GPU)
        set_grads(params, seed)
        with no_waiting():
            monitor.record(loss=loss)
            optimizer.step()
    results = monitor.results()
    for layer, old, param in zip(results.layers.values(), before, params, strict=True):
        assert_update(layer, old, param.cpu(), rel=1e-4)
    assert results.scalars["loss"] == 2.5
    assert results.scalars["global_norm"] == pytest.approx(optimizer.grad_norm)


def test_another_optimizers_updates_are_sampled_without_a_wait():
    (param,) = make_params(500)
    optimizer, before = torch.optim.SGD([param], lr=0.1, foreach=False), param.detach().cpu()
    monitor = GradientMonitor(torch.nn.ParameterList([param]), optimizer)
    set_grads([param], 0)
    with no_waiting():
        optimizer.step()
    assert_update(monitor.results()["0"], before, param.cpu(), rel=1e-4)
