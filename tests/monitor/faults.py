"""Recorded healthy runs, faults to plant in them, and counts of what the rules make of both."""

from pathlib import Path

import numpy as np

from gradkeel import NormTracker

FOLDER = Path(__file__).with_name("runs")
HEAVY_TAILED = "bert", "mixture", "unbalanced_mixture"
_RAMP = 1000 ** (np.arange(1, 501) / 500)

# The kind of alert, and the factor on a norm at each of the steps in which it must come.
FAULTS = {
    "10x spike": ("exploding", np.array([10.0])),
    "1000x drop": ("vanishing", np.full(10, 1e-3)),
    "1000x decay": ("vanishing", 1 / _RAMP),
    "1000x growth": ("exploding", _RAMP),
}


def load_runs(folder=FOLDER):
    files = {path.stem: np.load(path) for path in sorted(folder.glob("*.npz"))}
    return {name: (file["names"].tolist(), file["norms"]) for name, file in files.items()}


def false_alerts(names, norms, **settings):
    tracker = NormTracker(names, **settings)
    return [alert for row in norms for alert in tracker.update(row)]


def count_caught(names, norms, trials, **settings):
    """Return for each fault in how many trials it is caught, at a random layer and step."""
    generator = np.random.default_rng(0)
    plan = {}
    for fault, (_, factors) in FAULTS.items():
        for _ in range(trials[fault]):
            start = generator.integers(100, len(norms) - len(factors))
            # An idle expert has no gradient to multiply.
            busy = np.flatnonzero(norms[start : start + min(len(factors), 10)].all(axis=0))
            plan.setdefault(start, []).append((fault, busy[generator.integers(len(busy))]))

    tracker, trial = NormTracker(names, **settings), NormTracker(names, **settings)
    caught = dict.fromkeys(FAULTS, 0)
    for step, row in enumerate(norms):
        for fault, layer in plan.get(step, ()):
            kind, factors = FAULTS[fault]
            rows = norms[step : step + len(factors)].astype(float)
            rows[:, layer] *= factors
            trial.load_state_dict(tracker.state_dict())
            alerts = (alert for row in rows for alert in trial.update(row))
            caught[fault] += any(a.kind == kind and names[layer] in a.layers for a in alerts)
        tracker.update(row)
    return caught
