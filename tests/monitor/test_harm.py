"""Which alerts are critical, and how they are told as events."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from gradkeel import Alert, GradientMonitor, NormTracker
from gradkeel.cli import main
from gradkeel.monitor._causes import Cause
from gradkeel.monitor._stories import stories
from tests.monitor.faults import false_alerts
from tests.monitor.helpers import noise

NAMES = [f"layer{index}.weight" for index in range(8)]


def with_spikes(steps, factor, layers=3):
    rows = noise(600)
    rows[steps, layers] *= factor
    return rows


@pytest.mark.parametrize("layers", [3, slice(None)], ids=["one", "all"])
@pytest.mark.parametrize(
    ("steps", "factor", "expected"),
    [
        ([200], 20, [(200, "warning")]),
        ([200], 200, [(200, "critical")]),
        ([200, 400], 200, [(200, "critical"), (400, "critical")]),
        (slice(200, 220), 20, [(200, "warning"), (204, "critical")]),
        ([200, 230, 260], 20, [(200, "warning"), (230, "warning"), (260, "critical")]),
        ([150, 350, 550], 20, [(150, "warning"), (350, "warning"), (550, "warning")]),
    ],
    ids=["small", "large", "large twice", "lasting", "recurring", "far apart"],
)
def test_a_spike_is_critical_if_it_is_large_lasts_or_recurs(layers, steps, factor, expected):
    alerts = false_alerts(NAMES, with_spikes(steps, factor, layers))
    assert [(alert.step, alert.severity) for alert in alerts] == expected
    assert all(factor / 2.5 < alert.size < factor * 2.5 for alert in alerts)


def watch(rows, losses, **settings):
    model = nn.ModuleDict({name[:-7]: nn.Linear(1, 1, bias=False) for name in NAMES})
    with GradientMonitor(model, **settings) as monitor:
        for row, loss in zip(rows, losses, strict=True):
            for param, norm in zip(model.parameters(), row, strict=True):
                param.grad = torch.full((1, 1), norm)
            monitor.record(loss=loss)
            monitor.update()
    return monitor


def test_a_small_spike_becomes_critical_when_the_loss_rises_after_it():
    monitor = watch(with_spikes([212], 20), np.where(np.arange(600) < 215, 1.0, 3.0))
    spikes = [alert for alert in monitor.alerts if alert.kind == "exploding"]
    assert [alert.severity for alert in spikes] == ["warning", "critical"]
    assert "at step 212, and the loss has risen since" in spikes[1].message
    (story,) = monitor.results().stories
    assert story.startswith("gradients in layer3.weight spiked at step 212; the loss")
    assert "the loss rose from step 21" in story


def test_summaries_lead_with_the_worst_event(tmp_path, capsys):
    rows = with_spikes([175], 200)
    rows[500, 6] = math.nan
    monitor = watch(rows, np.ones(600), log_dir=tmp_path)
    worst = "gradients in layer6.weight became NaN or inf at step 500"
    assert monitor.results().stories == (worst, "gradients in layer3.weight spiked at step 175")
    assert worst in str(monitor.results())
    main(["report", str(tmp_path)])
    printed = capsys.readouterr().out
    assert printed.index("step 500") < printed.index("step 175")


def test_a_slow_build_up_opens_the_story_of_its_consequences():
    def alert(kind, step, headline, **others):
        return Alert(kind, "x", step, 1.0, None, ("x",), headline=headline, **others)

    alerts = [
        alert("oscillating", 10, "gradients oscillated"),
        alert("activation", 120, "attention logits in blocks.0 grew", since=60),
        alert("exploding", 212, "gradients spiked"),
        alert("loss", 226, "the loss rose", since=215),
    ]
    worst, other = stories(alerts)
    assert str(worst) == (
        "attention logits in blocks.0 grew from step 60; gradients spiked at step 212; "
        "the loss rose from step 215"
    )
    assert (worst.origin, other.alerts) == (alerts[1], alerts[:1])


def test_a_nan_loss_with_finite_gradients_is_not_blamed_for_what_follows():
    nan_loss = Alert("loss", "loss", 14, np.nan, None, severity="critical")
    update = Alert("large_update", "x", 40, 0.07, None)
    spike = Alert("exploding", "x", 45, 5.0, None, severity="critical")
    worst, other = stories([nan_loss, update, spike])
    assert (worst.origin, other.alerts) == (update, [nan_loss])
    (story,) = stories([nan_loss, Alert("nonfinite", "x", 14, np.nan, None), update, spike])
    assert story.origin.step == 14


def test_large_updates_open_the_story_of_the_layers_that_they_kill():
    kinds = {0: "large_update", 57: "no_flow", 160: "dead_units"}
    (story,) = stories(Alert(kind, "x", step, 1.0, None) for step, kind in kinds.items())
    assert (story.origin.kind, story.worst.kind) == ("large_update", "no_flow")


def test_a_layer_that_comes_back_from_vanishing_does_not_explode():
    rows, tracker = noise(700), NormTracker(NAMES)
    rows[200:400, 5] *= 1e-9
    rows[350, 5] *= 1e4
    for row in rows:
        assert all(alert.kind == "vanishing" for alert in tracker.update(row))
        layer = tracker.results()[NAMES[5]]
        assert not layer.vanishing_threshold < 1e-14
        assert not layer.exploding_threshold > 1e4


def test_a_layer_that_feels_no_hard_batch_is_judged_by_its_own_small_noise():
    hardness = np.random.default_rng(1).normal(0, 0.8, (1500, 1))
    rows = noise(1500) * np.exp(hardness * np.linspace(2.5, 0, 8))
    rows[1400, 7] *= 10
    assert [x.step for x in false_alerts(NAMES, rows) if NAMES[7] in x.layers] == [1400]


def test_an_expert_may_rest_but_not_for_ever():
    rows = noise(400, 2).astype(object)
    rows[50:90, 0] = rows[150:, 0] = None
    (alert,) = false_alerts(["experts.0.weight", "experts.1.weight"], rows)
    assert (alert.kind, alert.step, alert.severity) == ("no_flow", 349, "warning")
    assert "router" in alert.advice


@pytest.mark.parametrize(
    "message",
    [Cause.NONFINITE_WEIGHTS.evidence, "the weights hold NaN or inf, or are too large to square"],
)
def test_nan_weights_lead_their_story_however_a_saved_alert_words_its_advice(message):
    def nonfinite(message, advice):
        return Alert("nonfinite", "a", 3, np.nan, None, ("a",), message, advice)

    gradient = nonfinite(Cause.NONFINITE.evidence, Cause.NONFINITE.advice)
    weights = nonfinite(message, "Go back to a checkpoint.")
    (story,) = stories([gradient, weights])
    assert story.origin is weights
