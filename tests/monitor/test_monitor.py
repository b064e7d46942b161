"""The monitor on real models and optimizers."""

import copy
import gc
import io
import logging
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

from bench.training_runs import SICK, start
from gradkeel import BGEAdam, GradientMonitor, NonFiniteGradientError, RunLog
from gradkeel._backends import cpu
from gradkeel._dry_run import dry_run
from tests.helpers import assert_identical, snapshot
from tests.monitor.helpers import (
    assert_sees,
    assert_stats,
    grads_of,
    loss_of,
    make_model,
    told,
    train,
)
from tests.oracle import Oracle

OPTIMIZERS = {
    "BGEAdam": BGEAdam,
    "clipping": partial(BGEAdam, max_grad_norm=1e-3),
    "torch path": partial(BGEAdam, backend="torch"),
    "AdamW": optim.AdamW,
    "fused AdamW": partial(optim.AdamW, fused=True),
    "SGD that writes to .grad": partial(
        optim.SGD, lr=0.01, momentum=0.9, nesterov=True, foreach=True
    ),
}


def watched(kind=BGEAdam, **settings):
    model = make_model()
    optimizer = kind(model.parameters())
    return model, optimizer, GradientMonitor(model, optimizer, **settings)


@pytest.mark.parametrize("use_closure", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_sees_each_step_s_gradients(kind, use_closure):
    model, optimizer, monitor = watched(OPTIMIZERS[kind])
    grads = {}

    def closure():
        model.zero_grad()
        (loss := loss_of(model)).backward()
        grads.update(grads_of(model))
        return loss

    for step in range(3):
        optimizer.step(closure) if use_closure else (closure(), optimizer.step())
        assert monitor.results().step == step
        assert_sees(monitor, grads)


def test_lbfgs_counts_once_for_all_its_evaluations():
    model, optimizer, monitor = watched(partial(optim.LBFGS, max_iter=4))
    seen = []

    def closure():
        model.zero_grad()
        (loss := loss_of(model)).backward()
        seen.append(grads_of(model))
        return loss

    optimizer.step(closure=closure)
    assert len(seen) > 1
    assert monitor.results().step == 0
    assert_sees(monitor, seen[0])


@pytest.mark.parametrize("max_grad_norm", [None, 0.1])
def test_bgeadam_shares_its_read_and_trains_to_the_same_bits(
    backend, monkeypatch, tmp_path, max_grad_norm
):
    def measure(tensors, real=cpu.measure):
        assert all(isinstance(tensor, nn.Parameter) for tensor in tensors)  # and no gradient
        return real(tensors)

    monkeypatch.setattr(cpu, "measure", measure)
    results = []
    for is_watched in (False, True):
        model = make_model()
        optimizer = BGEAdam(model.parameters(), max_grad_norm=max_grad_norm, backend=backend)
        oracle = Oracle(model[0].weight)
        if is_watched:
            GradientMonitor(model, optimizer, log_dir=tmp_path)
        train(model, optimizer, 5, lambda: oracle.step(model[0].weight.grad))  # noqa: B023
        results.append(snapshot(optimizer))
    assert_identical(*results)
    log = RunLog(tmp_path)
    np.testing.assert_allclose(
        np.c_[log["beta1"][:, 0], log["beta2"][:, 0]], oracle.betas, rtol=1e-6
    )


def test_update_by_hand_takes_the_place_of_the_next_step():
    model, optimizer, monitor = watched(optim.AdamW)
    for step in range(2):
        model.zero_grad()
        loss_of(model).backward()
        grads = grads_of(model)
        assert monitor.update() == []
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        assert monitor.results().step == step
        assert_sees(monitor, grads)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("kind", ["BGEAdam", "AdamW", "fused AdamW"])
def test_under_a_scaler_gradients_are_unscaled_and_overflows_are_routine(
    kind, unscales_first, by_hand
):
    scaler, model = torch.amp.GradScaler("cpu", init_scale=1024), make_model()
    optimizer = OPTIMIZERS[kind](model.parameters())
    monitor = (
        GradientMonitor(model, scaler=scaler) if by_hand else GradientMonitor(model, optimizer)
    )
    for overflows in (False, True, False):
        model.zero_grad()
        scaler.scale(loss_of(model)).backward()
        grads = {name: grad / scaler.get_scale() for name, grad in grads_of(model).items()}
        if overflows:
            model[0].bias.grad[0] = torch.inf
        if unscales_first:
            scaler.unscale_(optimizer)
        if by_hand:
            monitor.update()
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            assert_sees(monitor, grads)
    assert monitor.alerts == []


def test_overflows_that_never_end_do_alert():
    scaler, model = torch.amp.GradScaler("cpu"), make_model()
    monitor = GradientMonitor(model, scaler=scaler)
    scaler.scale(loss_of(model) * torch.nan).backward()
    for _ in range(25):
        monitor.update()
    assert told(monitor) == [("nonfinite", 20, *monitor.names)]


def test_a_compiled_model_keeps_one_graph_and_its_names():
    graphs, model = [], make_model()
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    optimizer = optim.AdamW(compiled.parameters())
    train(compiled, optimizer, 1)
    with GradientMonitor(compiled, optimizer) as monitor:
        train(compiled, optimizer, 3)
    assert len(graphs) == 1
    assert_sees(monitor, grads_of(model))


def test_sparse_complex_strided_empty_and_lazy_parameters():
    model = nn.ModuleDict({"sparse": nn.Embedding(50, 4, sparse=True), "lazy": nn.LazyLinear(2)})
    model.complex = nn.Parameter(torch.randn(5, dtype=torch.complex64))
    model.strided, model.empty = nn.Parameter(torch.ones(4, 3).half()), nn.Parameter(torch.ones(0))
    monitor = GradientMonitor(model)
    loss = model["lazy"](model["sparse"](torch.tensor([1, 7, 7]))).sum() + model.complex.abs().sum()
    (loss + model.empty.sum()).backward()
    model.strided.grad = torch.randn(4, 6).half()[:, ::2]
    for _ in range(12):
        monitor.update()
    grads = grads_of(model) | {"complex": torch.view_as_real(model.complex.grad)}
    del grads["empty"]
    assert_sees(monitor, {name: grad.to_dense() for name, grad in grads.items()})
    assert monitor.alerts == []


@pytest.mark.parametrize("kind", [BGEAdam, optim.AdamW])
def test_unused_forgotten_and_frozen_parameters(kind):
    model = make_model()
    model.unused = nn.Parameter(torch.ones(3))
    model[0].weight.requires_grad_(False)
    optimizer = kind([p for name, p in model.named_parameters() if name != "4.bias"])
    monitor = GradientMonitor(model, optimizer)
    train(model, optimizer, 30)
    assert told(monitor) == [("not_optimized", 0, "4.bias"), ("no_flow", 9, "unused")]
    assert "0.weight" not in monitor.results().layers
    assert_stats(monitor.results()["4.bias"], model[4].bias.grad)

    optimizer.add_param_group({"params": [model[4].bias]})
    model.unused.requires_grad_(False)
    model[0].weight.requires_grad_(True)
    train(model, optimizer, 1)
    assert monitor.results().health == "healthy"
    assert "0.weight" in monitor.results().layers


def test_dead_units_alert_once_and_unused_embedding_rows_never():
    model = make_model()
    model[0].bias.data[:28] = -100
    model.table = nn.Embedding(100, 6)
    monitor = GradientMonitor(model)
    for _ in range(100):
        model.zero_grad()
        model[:5](model.table(torch.arange(5)) + torch.randn(32, 5, 6)).square().mean().backward()
        monitor.update()
    ((kind, _, layer),) = told(monitor)
    assert (kind, layer, monitor.alerts[0].value) == ("dead_units", "0.weight", pytest.approx(0.7))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardtanh])
def test_dead_units_are_blamed_on_a_relu_only_if_one_follows(activation):
    model = make_model()
    model[0].bias.data[:28], model[1], model[3] = -100, activation(), nn.ReLU()
    monitor = GradientMonitor(model, optimizer := optim.SGD(model.parameters(), lr=0))
    train(model, optimizer, 40)
    (alert,) = [x for x in monitor.alerts if (x.kind, x.layer) == ("dead_units", "0.weight")]
    assert ("ReLU" in alert.advice) == (activation is nn.ReLU)
    assert alert.advice in monitor.results()["0.weight"].advice


@pytest.mark.parametrize("kind", [BGEAdam, optim.AdamW])
def test_what_a_tool_runs_and_undoes_is_not_seen(kind, tmp_path):
    model, optimizer, monitor = watched(kind, log_dir=tmp_path)
    train(model, optimizer, 2)
    before = monitor.results().to_json()
    with dry_run():
        train(model, optimizer, 1)
        optimizer.step(lambda: None)
        for _ in range(25):  # as many as would pass for a stalled GradScaler
            model.zero_grad()
            (loss_of(model) * torch.nan).backward()
        assert monitor.update() == []
    assert monitor.results().to_json() == before
    train(model, optimizer, 1)
    assert (RunLog(tmp_path).steps.tolist(), monitor.alerts) == ([0, 1, 2], [])


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        ("rate too high", "exploding"),
        ("deep sigmoid net", "vanishing"),
        ("dying ReLUs", "dead_units"),
    ],
)
def test_real_sick_runs(run, kind):
    model, optimizer, step = start(SICK[run])
    monitor = GradientMonitor(model, optimizer)
    for _ in range(300):
        step()
    assert kind in {alert.kind for alert in monitor.alerts}
    assert monitor.results().health != "healthy"


@pytest.mark.parametrize("is_real_time", [True, False])
def test_alerts_reach_the_callback_and_logging_before_the_optimizer_raises(caplog, is_real_time):
    heard = []
    model, optimizer, monitor = watched(
        partial(BGEAdam, nonfinite="raise"),
        on_alert=heard.append,
        enable_real_time_monitoring=is_real_time,
    )
    with pytest.raises(NonFiniteGradientError):
        train(model, optimizer, 1, lambda: model[2].bias.grad.fill_(torch.inf))
    assert told(monitor) == [("nonfinite", 0, "2.bias")]
    assert heard == monitor.alerts * is_real_time
    assert [(r.name, r.levelno) for r in caplog.records] == [
        ("gradkeel.monitor", logging.ERROR)
    ] * is_real_time


def test_a_callback_may_stop_the_run_and_loses_nothing(tmp_path):
    model, optimizer, _ = watched(on_alert=lambda alert: 1 / 0, log_dir=tmp_path)
    with pytest.raises(ZeroDivisionError):
        train(model, optimizer, 20, lambda: model[4].bias.grad.zero_())
    assert optimizer.performance_stats().steps == len(RunLog(tmp_path).steps) == 10
    assert len(RunLog(tmp_path).alerts) == 1


@pytest.mark.parametrize(
    "name_filter", [r"^[02]\.w", lambda name: name in ("0.weight", "2.weight")]
)
def test_the_name_filter_and_the_frequency(tmp_path, name_filter):
    model, optimizer, monitor = watched(
        name_filter=name_filter, update_frequency=3, log_dir=tmp_path
    )
    train(model, optimizer, 7)
    assert RunLog(tmp_path).steps.tolist() == [0, 3, 6]
    assert_sees(monitor, {name: grads_of(model)[name] for name in ("0.weight", "2.weight")})


@pytest.mark.parametrize("kind", [BGEAdam, optim.AdamW])
def test_closing_stops_it_and_copies_of_the_optimizer_are_not_watched(kind):
    model, optimizer, monitor = watched(kind)
    with monitor:
        train(model, optimizer, 2)
        copy.deepcopy(optimizer).step()
        pickle.dumps((model, optimizer))
    train(model, optimizer, 2)
    monitor.close()
    assert monitor.results().step == 1
    with pytest.raises(RuntimeError, match="closed"):
        monitor.update()


def test_its_state_carries_on_without_repeating_an_alert():
    model, optimizer, monitor = watched()
    model[0].bias.data[:30] = -100
    train(model, optimizer, 40, lambda: model[4].bias.grad.zero_())
    monitor.close()
    torch.save(monitor.state_dict(), file := io.BytesIO())
    resumed = GradientMonitor(model, optimizer)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.results().to_json() == monitor.results().to_json()
    train(model, optimizer, 50, lambda: model[4].bias.grad.zero_())
    assert resumed.results().step == 89
    assert resumed.alerts == monitor.alerts
    assert {alert.kind for alert in resumed.alerts} == {"no_flow", "dead_units"}
    with pytest.raises(ValueError, match="not a complete GradientMonitor state dict"):
        resumed.load_state_dict(monitor.state_dict() | {"steps": -1})
    assert resumed.results().step == 89


def test_an_earlier_run_starts_the_thresholds(tmp_path):
    model, optimizer, first = watched(log_dir=tmp_path)
    train(model, optimizer, 30)
    first.close()
    second = GradientMonitor(model, optimizer, history=tmp_path)
    train(model, optimizer, 1, lambda: model[2].weight.grad.mul_(20))
    assert told(second) == [("exploding", 0, "2.weight")]


def test_memory_does_not_grow_with_steps_or_alerts():
    model = nn.Linear(1, 1)
    monitor = GradientMonitor(model, rules="classic", enable_real_time_monitoring=False)

    def run(steps):
        for step in range(steps):
            for param in model.parameters():
                param.grad = torch.full_like(param, torch.nan if step % 2 else 1)
            monitor.update()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = run(1100), run(1100)
    finally:
        tracemalloc.stop()
    assert len(monitor.alerts) == 1000
    assert after - before < 40 * 1100  # less than one small object for each step


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": [1]}, "a single Optimizer"),
        ({"name_filter": "("}, "not a regular expression"),
        ({"name_filter": "absent"}, "accepts none"),
        ({"update_frequency": 0}, "update_frequency"),
        ({"on_alert": "print"}, "on_alert"),
        ({"history": "nowhere"}, "not a monitor's log_dir"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(tmp_path, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GradientMonitor(make_model(), log_dir=tmp_path / "log", **settings)
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("kind", [BGEAdam, optim.AdamW])
@pytest.mark.parametrize("factor", [torch.nan, 1])
def test_nan_is_found_while_a_scaler_keeps_the_optimizer_from_stepping(kind, factor):
    (model, optimizer, monitor), scaler = watched(kind), torch.amp.GradScaler("cpu")
    for _ in range(45):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        if factor != 1:
            scaler.step(optimizer)
            scaler.update()
    assert told(monitor) == ([] if factor == 1 else [("nonfinite", 0, *monitor.names)])
