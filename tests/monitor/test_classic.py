"""rules="classic" against the manual's statement of it, in plain Python."""

import math
from statistics import fmean, pstdev

import numpy as np
import pytest

from gradkeel import NormTracker


class Oracle:
    def __init__(self, history=()):
        self.lower, self.upper, self.norms = 1e-6, 10.0, list(history)[-50:]
        if len(history):
            self.lower, self.upper = self.goals(history)

    @staticmethod
    def goals(norms):
        return max(fmean(norms) - 2 * pstdev(norms), 1e-8), fmean(norms) + 3 * pstdev(norms)

    def update(self, norm):
        self.norms = [*self.norms, norm][-100:]
        if len(self.norms) >= 10:
            lower, upper = self.goals(self.norms)
            self.lower += 0.1 * (lower - self.lower)
            self.upper += 0.1 * (upper - self.upper)
        recent = self.norms[-10:]
        z = (norm - fmean(recent)) / pstdev(recent) if len(recent) >= 5 and pstdev(recent) else 0
        steps = np.diff(recent)
        oscillates = len(recent) >= 6 and sum(steps[1:] * steps[:-1] < 0) > len(recent) // 2
        stability = 1 / (1 + fmean((x - norm) ** 2 for x in recent)) if len(recent) >= 3 else 1
        holds = {
            "exploding": norm > self.upper,
            "vanishing": norm < self.lower,
            "oscillating": oscillates,
        }
        return {kind for kind in holds if holds[kind]}, {
            "vanishing_threshold": self.lower,
            "exploding_threshold": self.upper,
            "z_score": z,
            "anomaly_score": min(abs(z), 5) / 5,
            "stability_score": stability,
        }


@pytest.mark.parametrize("history_steps", [0, 5, 300])
def test_every_step_is_as_stated(history_steps):
    rows = np.random.default_rng(0).lognormal(size=(history_steps + 160, 3)) * [1e-7, 1, 30]
    rows[history_steps + 20 : history_steps + 35, 1] = 0.1
    history, rows = rows[:history_steps], rows[history_steps:]
    tracker = NormTracker(["a", "b", "c"], rules="classic", history=history, anomaly_threshold=0.4)
    oracles = dict(zip(tracker.names, map(Oracle, history.T.tolist()), strict=True))
    before = {name: set() for name in tracker.names}
    for step, row in enumerate(rows):
        alerts, results = tracker.update(row), tracker.results()
        for (name, oracle), norm in zip(oracles.items(), row.tolist(), strict=True):
            kinds, stats = oracle.update(norm)
            layer = results[name]
            assert {key: getattr(layer, key) for key in stats} == pytest.approx(stats, rel=1e-9)
            assert {(a.kind, a.step) for a in alerts if a.layer == name} == {
                (kind, step) for kind in kinds - before[name]
            }
            is_odd = kinds or stats["anomaly_score"] > 0.4
            assert layer.health == (
                "critical" if "exploding" in kinds else "warning" if is_odd else "healthy"
            )
            assert layer.is_oscillating == ("oscillating" in kinds)
            assert layer.is_stable == (stats["stability_score"] > 0.8)
            before[name] = kinds


@pytest.mark.parametrize("rules", ["classic", "robust"])
def test_a_nan_alerts_and_enters_no_window(rules):
    plain, poisoned = (NormTracker(["a"], rules=rules) for _ in range(2))
    for step, norm in enumerate(np.random.default_rng(0).lognormal(0, 0.1, 40)):
        if step == 20:
            (alert,) = poisoned.update([math.nan])
            assert (alert.kind, poisoned.results().health) == ("nonfinite", "critical")
            assert poisoned.update([math.inf]) == []
        plain.update([norm])
        poisoned.update([norm])
    ours, theirs = (x.results()["a"].to_dict() | {"timestamp": 0} for x in (plain, poisoned))
    np.testing.assert_equal(ours, theirs)
