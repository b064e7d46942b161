"""The robust rules, and what both sets of rules share."""

import io
import json
from collections import Counter

import numpy as np
import pytest
import torch

from gradkeel import NormTracker
from tests.monitor.faults import FAULTS, HEAVY_TAILED, count_caught, false_alerts, load_runs
from tests.monitor.helpers import noise

RUNS = load_runs()
NAMES = [f"{index}.weight" for index in range(8)]
both_rules = pytest.mark.parametrize("rules", ["robust", "classic"])


def told(alerts):
    return [(alert.kind, alert.step, *alert.layers) for alert in alerts]


def test_false_alerts_on_recorded_healthy_runs():
    alerts = {name: false_alerts(*run) for name, run in RUNS.items()}
    counts = {name: len(own) for name, own in alerts.items()}
    for name, (_, norms) in RUNS.items():
        assert sum(x.severity == "critical" for x in alerts[name]) <= len(norms) / 1000, name
    assert all(counts[name] <= norms.size / 1000 for name, (_, norms) in RUNS.items())
    assert sum(counts.values()) <= 0.25 * sum(norms.size for _, norms in RUNS.values()) / 1000


def test_faults_planted_in_those_runs_are_caught():
    trials = dict(zip(FAULTS, (20, 5, 1, 1), strict=True))
    runs = [run for name, run in RUNS.items() if name not in HEAVY_TAILED]
    caught = sum((Counter(count_caught(*run, trials)) for run in runs), Counter())
    assert all(caught[fault] >= 0.9 * count * len(runs) for fault, count in trials.items())


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_nothing_depends_on_scale(scale):
    rows = noise(200)
    rows[150, 3] *= 10
    trackers = NormTracker(NAMES), NormTracker(NAMES)
    for row in rows:
        assert told(trackers[0].update(row)) == told(trackers[1].update(row * scale))
    plain, scaled = (tracker.results()[NAMES[3]] for tracker in trackers)
    for field in ("z_score", "anomaly_score", "stability_score", "trend"):
        assert getattr(scaled, field) == pytest.approx(getattr(plain, field))
    assert scaled.exploding_threshold == pytest.approx(plain.exploding_threshold * scale)


@pytest.mark.parametrize("layers", [1, 2, 8])
def test_a_large_spike_is_critical_for_its_step_and_passes_its_threshold(layers):
    tracker, rows = NormTracker(NAMES[:layers]), noise(102, layers)
    rows[100, 0] *= 100
    assert not any([tracker.update(row) for row in rows[:100]])  # noqa: C419
    (alert,) = tracker.update(rows[100])
    layer = tracker.results()[NAMES[0]]
    assert (alert.kind, alert.layer, alert.step) == ("exploding", NAMES[0], 100)
    assert alert.value == rows[100, 0] > alert.threshold == layer.exploding_threshold
    assert ("rest of the model did not spike" in alert.message) == (layers >= 3)
    assert (layer.health, layer.advice, layer.is_stable) == ("critical", alert.advice, False)
    assert 0.7 < layer.anomaly_score < 1
    tracker.update(rows[101])
    assert tracker.results().health == "healthy"


@pytest.mark.parametrize("victims", [slice(2, 3), slice(None)], ids=["one", "all"])
@pytest.mark.parametrize("fault", ["1000x drop", "1000x decay", "1000x growth"])
def test_a_lasting_condition_is_one_alert_and_stays_in_the_health(fault, victims):
    kind, factors = FAULTS[fault]
    tracker, rows = NormTracker(NAMES), noise(1800)
    rows[300:, victims] *= np.pad(factors, (0, 1500 - len(factors)), "edge")[:, None]
    (alert,) = (alert for row in rows for alert in tracker.update(row))
    assert (alert.kind, alert.layers) == (kind, tuple(NAMES[victims]))
    assert (alert.value > alert.threshold) == (kind == "exploding")
    assert tracker.results()[alert.layer].conditions == (kind,)


def test_a_condition_that_ends_and_returns_alerts_again():
    rows = noise(300)
    rows[100:120, 0] *= 1e-3
    rows[250:270, 0] *= 1e-3
    assert told(false_alerts(NAMES, rows)) == [("vanishing", s, NAMES[0]) for s in (104, 254)]


def test_one_low_step_is_no_alert():
    rows = noise(200)
    rows[100, 0] *= 1e-6
    assert false_alerts(NAMES, rows) == []


def test_alternation_is_oscillation_and_noise_is_not():
    rows = noise(2000)
    rows[1000::2, 5] *= 4
    assert [(a.kind, a.layer) for a in false_alerts(NAMES, rows)] == [("oscillating", NAMES[5])]


def test_a_tiny_weight_starves_and_a_tiny_bias_is_healthy():
    rows = noise(100) * [1e-8, 1e-8, *[1] * 6]
    assert told(false_alerts(["conv.bias", *NAMES[1:]], rows)) == [("vanishing", 19, NAMES[1])]


@both_rules
@pytest.mark.parametrize(("norm", "words"), [(0, "exactly zero"), (None, "no gradient")])
def test_no_flow_comes_at_the_tenth_step(rules, norm, words):
    rows = [[norm, 1.0]] * 9 + [[1.0, 1.0]] + [[norm, 1.0]] * 30
    alerts = false_alerts(["a", "b"], rows, rules=rules)
    (alert,) = (alert for alert in alerts if alert.kind == "no_flow")
    assert (alert.layer, alert.step) == ("a", 19)
    assert words in alert.message


@both_rules
def test_nan_everywhere_is_one_alert(rules):
    assert told(false_alerts(NAMES, np.full((5, 8), np.nan), rules=rules)) == [
        ("nonfinite", 0, *NAMES)
    ]


@both_rules
def test_fixed_thresholds(rules):
    rows = [[1.0, 50.0, 1e-7]] * 200
    alerts = false_alerts(["a", "b", "c"], rows, rules=rules, enable_adaptive_thresholds=False)
    assert [(a.kind, a.layer, a.threshold) for a in alerts] == [
        ("exploding", "b", 10),
        ("vanishing", "c", 1e-6),
    ]


def test_a_history_makes_the_first_step_count():
    rows = noise(101)
    rows[100, 0] *= 10
    assert told(NormTracker(NAMES, history=rows[:100]).update(rows[100])) == [
        ("exploding", 0, NAMES[0])
    ]


@both_rules
def test_differences_and_trend(rules):
    tracker = NormTracker(["a"], rules=rules)
    assert str(tracker.results()) == "the monitor has not seen a step yet"
    for norm in (1, 2, 4, 8):
        tracker.update(torch.tensor([norm]))
    layer = tracker.results()["a"]
    assert (layer.norm, layer.velocity, layer.acceleration) == (8, 4, 2)
    assert layer.trend == pytest.approx(np.log(2) if rules == "robust" else 2.3)
    assert json.loads(tracker.results().to_json())["layers"]["a"]["mean"] == "nan"


@both_rules
def test_a_saved_tracker_carries_on_exactly(rules):
    rows = noise(900)
    rows[200:700, 1] *= FAULTS["1000x decay"][1]
    first, second, file = (
        NormTracker(NAMES, rules=rules),
        NormTracker(NAMES, rules=rules),
        io.BytesIO(),
    )
    for row in rows[:420]:
        first.update(row)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert second.results().to_json() == first.results().to_json()
    for row in rows[420:]:
        assert told(second.update(row)) == told(first.update(row))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade gradkeel"),
        ({"names": NAMES[::-1]}, "other parameters"),
        ({"rules": "classic"}, "rules='classic'"),
        ({"arrays": {}}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    tracker = NormTracker(NAMES)
    state = tracker.state_dict() | change
    tracker.update(noise(1)[0])
    with pytest.raises(ValueError, match=message):
        tracker.load_state_dict(state)
    assert tracker.results().step == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NormTracker("abc"), "list of names"),
        (lambda: NormTracker([]), "no parameters"),
        (lambda: NormTracker(["a", "a"]), "'a' is there twice"),
        (lambda: NormTracker(["a"], rules="new"), "rules must be"),
        (lambda: NormTracker(["a"], history_window_size=0), "history_window_size"),
        (lambda: NormTracker(["a"], anomaly_threshold=7), "from 0 to 1"),
        (
            lambda: NormTracker(["a"], vanishing_threshold=20),
            "vanishing_threshold < exploding_threshold",
        ),
        (lambda: NormTracker(["a"], history=[[1, 2]]), r"shape \(steps, 1\)"),
        (lambda: NormTracker(["a"]).update([1, 2]), r"shape \(1,\)"),
        (lambda: NormTracker(["a"]).update([-1]), "negative"),
        (lambda: NormTracker(["a"]).update(["x"]), "numbers"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("layers", [1, 8])
@pytest.mark.parametrize("factor", [1.5, 10])
def test_a_runaway_from_the_first_step(layers, factor):
    rows = noise(60, layers) * float(factor) ** np.arange(60)[:, None]
    *warnings, alert = false_alerts(NAMES[:layers], rows)
    assert [x.severity for x in warnings] in ([], ["warning"])
    assert (alert.kind, alert.severity) == ("exploding", "critical")
    assert factor**alert.step < 1e8


def test_a_lasting_jump_is_told_once_and_does_not_hide_the_next():
    rows = noise(800)
    rows[300:, 2] *= 1000
    rows[700, 2] *= 100
    assert told(false_alerts(NAMES, rows)) == [("exploding", s, NAMES[2]) for s in (300, 700)]


def test_a_layer_that_catches_up_with_its_peers_is_healthy():
    rows = noise(900)
    rows[:, 0] *= np.pad(np.geomspace(0.005, 1, 500), (200, 200), "edge")
    assert false_alerts(NAMES, rows) == []
