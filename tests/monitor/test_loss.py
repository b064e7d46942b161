"""Recording the loss, its place in the log, and the alerts about it."""

import csv
import json
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from gradkeel import GradientMonitor, RunLog


def watch(losses, state=None, **settings):
    """Return a closed monitor that has seen these losses, with healthy gradients."""
    model = nn.Linear(2, 1, bias=False)
    with GradientMonitor(model, **settings) as monitor:
        if state:
            monitor.load_state_dict(state)
        for records in losses:
            for loss in records if isinstance(records, list) else [records]:
                monitor.record(loss=loss)
            model.weight.grad = torch.ones(1, 2)
            monitor.update()
    return monitor


def learning(steps, spread=0.05):
    noise = np.random.default_rng(0).lognormal(0, spread, steps)
    return (0.5 + 2 * np.exp(-np.arange(steps) / 40)) * noise


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (2, {"loss": 2}),
        (np.float32(0.5), {"loss": 0.5}),
        (torch.tensor([[1.5]], dtype=torch.bfloat16), {"loss": 1.5}),
        ([1.0, torch.tensor(2.0)], {"loss": 1.5}),
        ({"fit": torch.tensor(1.0), "kl": 2}, {"loss": 3, "loss/fit": 1, "loss/kl": 2}),
        ({"total": 5, "kl": 2}, {"loss": 5, "loss/kl": 2}),
    ],
    ids=str,
)
def test_each_form_of_a_loss(records, expected):
    scalars = watch([records]).results().scalars
    assert {name: x for name, x in scalars.items() if name.startswith("loss")} == expected


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (torch.ones(3), r"one real number.*shape \(3,\)"),
        ("0.3", "got str"),
        ({"kl": None}, "term 'kl'.*got NoneType"),
        ({}, "from 1 to"),
    ],
)
def test_a_bad_loss_is_named(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        watch([loss])


def test_the_graph_is_not_kept():
    monitor = GradientMonitor(model := nn.Linear(2, 1))
    monitor.record(loss=(loss := model(torch.ones(2))))
    alive = weakref.ref(loss)
    del loss
    assert alive() is None


@pytest.mark.parametrize("spread", [0, 0.05, 0.5])
@pytest.mark.parametrize("offset", [0, -3])
def test_a_noisy_loss_that_falls_is_healthy(spread, offset):
    assert watch(learning(500, spread) + offset).alerts == []


def test_a_spike_is_a_warning_that_has_a_size_and_names_its_term():
    losses = [{"fit": x, "kl": 0.1} for x in learning(200)]
    losses[180]["kl"] = 5.5
    (alert,) = (monitor := watch(losses)).alerts
    assert (alert.kind, alert.layer, alert.step, alert.severity) == ("loss", "loss", 180, "warning")
    assert alert.size == pytest.approx(6 / 0.62, rel=0.1)
    assert "its term 'kl'" in alert.message
    assert monitor.results().ok


@pytest.mark.parametrize(("offset", "expected"), [(0, ["warning", "critical"]), (-3, ["warning"])])
def test_a_lasting_rise_tells_when_it_began(offset, expected):
    losses = learning(400) + offset + np.clip(np.arange(400) - 250, 0, 100) / 50
    alerts = (monitor := watch(losses)).alerts
    assert [alert.severity for alert in alerts] == expected
    assert all(245 <= alert.since < alert.step < 300 for alert in alerts)
    assert (monitor.results().health, monitor.results().conditions) == (
        expected[-1],
        {"loss": ("loss",)},
    )


def test_a_loss_that_swings_about_its_start_is_healthy():
    assert watch(1.3 + 0.15 * np.cos(np.arange(1000) / 40)).alerts == []


def test_a_nan_at_a_step_that_is_not_looked_at_still_alerts():
    monitor = watch([1, math.nan, 1, 1], update_frequency=3)
    assert [(alert.kind, alert.step) for alert in monitor.alerts] == [("loss", 3)]
    assert monitor.results().scalars["loss"] == 1


@pytest.mark.parametrize(("loss", "kinds"), [(1.0, []), (math.nan, ["nonfinite", "loss"])])
def test_an_overflow_is_routine_only_if_the_loss_is_finite(loss, kinds):
    model, scaler = nn.Linear(2, 1, bias=False), torch.amp.GradScaler("cpu")
    monitor = GradientMonitor(model, optimizer := torch.optim.AdamW(model.parameters(), fused=True))
    monitor.record(loss=loss)
    scaler.scale(model(torch.full((2,), 1e37)).sum()).backward()
    scaler.step(optimizer)
    assert [alert.kind for alert in monitor.alerts] == kinds
    assert monitor.results().scalars.get("skipped") == (1 if kinds else None)


def test_nan_is_critical_although_the_gradients_are_finite():
    (alert,) = watch([{"fit": 1, "kl": 1}, {"fit": 1, "kl": math.nan}]).alerts
    assert (alert.kind, alert.step, alert.severity) == ("loss", 1, "critical")
    assert alert.message == "the loss is nan, from its term 'kl'"


def test_a_resumed_monitor_remembers_the_loss():
    (losses := learning(200))[151] *= 10
    assert [x.step for x in watch(losses[150:], watch(losses[:150]).state_dict()).alerts] == [151]


def test_the_log_and_its_exports_have_the_terms(tmp_path):
    watch([{"=fit": 1, "kl": 2}, [], {"=fit": math.inf, "kl": 3}], log_dir=tmp_path)
    log = RunLog(tmp_path)
    np.testing.assert_array_equal(log["loss"], [3, np.nan, np.inf])
    np.testing.assert_array_equal(log["loss/kl"], [2, np.nan, 3])
    log.to_csv(tmp_path / "run.csv")
    log.to_json(tmp_path / "export.json")
    with (tmp_path / "run.csv").open() as file:
        assert [float(row["loss/=fit"] or "nan") for row in csv.DictReader(file)][::2] == [
            1,
            np.inf,
        ]
    assert "loss/kl" in json.dumps(json.loads((tmp_path / "export.json").read_text()))


@pytest.mark.parametrize(
    "damage",
    [lambda data: data.replace(b'"loss": 2.0', b'"loss": 7.0'), lambda data: data[:-30]],
    ids=["changed", "cut"],
)
@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_a_damaged_line_costs_its_step_alone_and_the_log_can_go_on(tmp_path, damage):
    watch([1, 2], log_dir=tmp_path)
    (file := tmp_path / "scalars.jsonl").write_bytes(damage(file.read_bytes()))
    watch([3], log_dir=tmp_path)
    np.testing.assert_array_equal((log := RunLog(tmp_path))["loss"], [1, np.nan, 3])
    assert any("scalars.jsonl" in note for note in log.notes)


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_steps_that_are_run_again_replace_their_losses(tmp_path):
    state = watch([1], log_dir=tmp_path).state_dict()
    watch([2, 3], state, log_dir=tmp_path)
    watch([4], state, log_dir=tmp_path)
    assert RunLog(tmp_path)["loss"].tolist() == [1, 4]
