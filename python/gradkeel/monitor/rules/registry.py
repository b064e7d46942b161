"""The list of rules, and those that are too short for a module of their own."""

from collections.abc import Callable, Sequence

import numpy as np

from gradkeel.monitor._arrays import Columns, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.collect.clearing import PROBED_STEPS
from gradkeel.monitor.collect.dead_units import START_SHARE
from gradkeel.monitor.rules.activations import Activations
from gradkeel.monitor.rules.base import Finding, NormRules, Rule
from gradkeel.monitor.rules.flow import NO_FLOW_STEPS, UnusableGradients
from gradkeel.monitor.rules.loss import Loss
from gradkeel.monitor.rules.updates import LargeUpdates, Stalls

SUBJECT_RULES: dict[str, Callable[[int], Rule]] = {"loss": Loss, "activation": Activations}
# The tracks of the causes that the update's rules find.
UPDATE_TRACKS = "nonfinite_weights", "stalled", "large_update", "replicas", "discarded"


def make_gradient_rules(names: Sequence[str], norm_rules: NormRules) -> list[Rule]:
    """Return the rules that need no update. They run, and their alerts come, in this order."""
    layers = len(names)
    return [
        UnusableGradients(names),
        norm_rules,
        NormDifferences(layers),
        DeadUnits(layers),
        NotOptimized(layers),
        Uncleared(layers),
    ]


def make_update_rules(layers: int) -> list[Rule]:
    return [
        NonfiniteWeights(layers),
        NeverStepped(layers),
        DiscardedAfterLook(layers),
        Stalls(layers),
        LargeUpdates(layers),
        Replicas(layers),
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


class Uncleared(Rule):
    reads = frozenset({"uncleared_steps"})

    def check(self, columns: Columns) -> list[Finding]:
        steps = columns["uncleared_steps"]
        return [Finding(Cause.UNCLEARED, steps > 0, steps, PROBED_STEPS, blame=steps)]


class NonfiniteWeights(Rule):
    reads = frozenset({"has_nonfinite_weights"})

    def check(self, columns: Columns) -> list[Finding]:
        holds = columns["has_nonfinite_weights"]
        return [Finding(Cause.NONFINITE_WEIGHTS, holds, columns["weight_norm"], None)]


class NeverStepped(Rule):
    reads = frozenset({"unused_gradients"})

    def check(self, columns: Columns) -> list[Finding]:
        holds = columns["has_gradient"] & columns["is_optimized"]
        return [Finding(Cause.NEVER_STEPPED, holds, columns["unused_gradients"], None)]


class DiscardedAfterLook(Rule):
    reads = frozenset({"lost_steps"})

    def check(self, columns: Columns) -> list[Finding]:
        steps = columns["lost_steps"]
        return [Finding(Cause.DISCARDED_AFTER_LOOK, steps >= NO_FLOW_STEPS, steps, NO_FLOW_STEPS)]


class Replicas(Rule):
    reads = frozenset({"replica_distance"})

    def check(self, columns: Columns) -> list[Finding]:
        distance = columns["replica_distance"]
        details = {"ranks": columns["replica_ranks"], "percent": 100 * distance}
        first = -np.arange(len(distance), dtype=float)
        return [Finding(Cause.REPLICAS_DIFFER, distance > 0, distance, None, None, details, first)]
