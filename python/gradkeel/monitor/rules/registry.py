"""The list of rules, and those that are too short for a module of their own."""

import numpy as np

from gradkeel.monitor._arrays import Columns, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.collect.dead_units import START_SHARE
from gradkeel.monitor.rules.base import Finding, NormRules, Rule

_NO_FLOW_STEPS = 10


def make_rules(layers: int, norm_rules: NormRules) -> list[Rule]:
    """Return all rules. They run, and their alerts come, in this order."""
    return [
        UnusableGradients(layers),
        norm_rules,
        NormDifferences(layers),
        DeadUnits(layers),
        NotOptimized(layers),
    ]


class UnusableGradients(Rule):
    """Finds gradients that are not finite, or that have long been absent or zero."""

    def __init__(self, layers: int) -> None:
        self.memory = {"idle_steps": np.zeros(layers)}

    def check(self, columns: Columns) -> list[Finding]:
        norms, has_gradient = columns["norm"], columns["has_gradient"]
        idle = self.memory["idle_steps"]
        if has_any(columns["usable_norm"] > 0) == len(norms):
            idle.fill(0)
            return []
        idle += 1
        idle *= (norms == 0) & columns["is_watched"]
        is_idle = idle >= _NO_FLOW_STEPS
        return [
            Finding(Cause.NONFINITE, ~np.isfinite(norms), norms, None),
            Finding(Cause.NO_GRADIENT, is_idle & ~has_gradient, idle, _NO_FLOW_STEPS),
            Finding(Cause.ZERO_GRADIENT, is_idle & has_gradient, idle, _NO_FLOW_STEPS),
        ]


class NormDifferences(Rule):
    """Adds velocity and acceleration. They pass over steps with no usable norm, and start at 0."""

    def __init__(self, layers: int) -> None:
        self.memory = {key: np.full(layers, np.nan) for key in ("last_norm", "last_velocity")}

    def check(self, columns: Columns) -> list[Finding]:
        norms, memory = columns["usable_norm"], self.memory
        velocity = norms - memory["last_norm"]
        acceleration = velocity - memory["last_velocity"]
        if has_any(np.isnan(acceleration)):
            has_norm = ~np.isnan(norms)
            np.copyto(memory["last_norm"], norms, where=has_norm)
            np.copyto(memory["last_velocity"], velocity, where=has_norm)
            velocity, acceleration = (np.where(np.isnan(x), 0, x) for x in (velocity, acceleration))
        else:
            memory["last_norm"][:], memory["last_velocity"][:] = norms, velocity
        columns["velocity"], columns["acceleration"] = velocity, acceleration
        return []


class DeadUnits(Rule):
    reads = frozenset({"dead_share", "feeds_relu"})

    def check(self, columns: Columns) -> list[Finding]:
        share = columns["dead_share"]
        return [
            Finding(Cause.DEAD_RELUS, (share > 0) & columns["feeds_relu"], share, START_SHARE),
            Finding(Cause.DEAD_UNITS, share > 0, share, START_SHARE),
        ]


class NotOptimized(Rule):
    reads = frozenset({"is_optimized"})

    def check(self, columns: Columns) -> list[Finding]:
        return [Finding(Cause.NOT_OPTIMIZED, ~columns["is_optimized"], columns["norm"], None)]
