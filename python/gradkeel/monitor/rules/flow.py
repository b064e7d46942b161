"""Gradients that are not finite, or that have long been absent or zero."""

import re
from collections.abc import Sequence

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Finding, Rule

NO_FLOW_STEPS = 10
# A router may rest an expert for a good while, and then come back to it.
_IDLE_EXPERT_STEPS = 200
# A layer that has come back from this many pauses may pause for this many times its longest.
_PAUSES, _PATIENCE = 3, 3
_EXPERT_NUMBER = re.compile(r"(experts?[._]?)\d+", re.IGNORECASE)


class UnusableGradients(Rule):
    def __init__(self, names: Sequence[str]) -> None:
        # The same parameter of all the experts in a mixture is one family.
        patterns = [_EXPERT_NUMBER.sub(r"\1#", name) for name in names]
        self._families = np.unique(patterns, return_inverse=True)[1]
        self.memory = {
            key: np.zeros(len(names)) for key in ("idle_steps", "pauses", "longest_pause")
        }

    def check(self, columns: Columns) -> list[Finding]:
        norms, has_gradient = columns["norm"], columns["has_gradient"]
        idle, longest_pause = self.memory["idle_steps"], self.memory["longest_pause"]
        flows = columns["usable_norm"] > 0
        if has_any(idle):
            # A long pause was an alert, and is no reason to be patient with the next.
            is_pause = flows & (idle > 0) & (idle < self._limit())
            self.memory["pauses"] += is_pause
            np.maximum(longest_pause, idle, out=longest_pause, where=is_pause)
        if has_any(flows) == len(norms):
            idle.fill(0)
            return []
        idle += 1
        idle *= (norms == 0) & columns["is_watched"]
        findings = [Finding(Cause.NONFINITE, ~np.isfinite(norms), norms, None)]
        if idle.max() < NO_FLOW_STEPS:
            return findings
        is_resting = np.isin(self._families, self._families[flows])
        limit = self._limit()
        is_idle = (idle >= limit) & ~is_resting
        is_discarded = (idle >= NO_FLOW_STEPS) & columns.get("is_discarded", False)
        is_unused = is_resting & (idle >= _IDLE_EXPERT_STEPS)
        return [
            *findings,
            Finding(Cause.DISCARDED, is_discarded, idle, NO_FLOW_STEPS),
            Finding(Cause.IDLE_EXPERT, is_unused, idle, _IDLE_EXPERT_STEPS),
            Finding(Cause.NO_GRADIENT, is_idle & ~has_gradient, idle, limit),
            Finding(Cause.ZERO_GRADIENT, is_idle & has_gradient, idle, limit),
        ]

    def _limit(self) -> Floats:
        patience = _PATIENCE * self.memory["longest_pause"] * (self.memory["pauses"] >= _PAUSES)
        return np.clip(patience, NO_FLOW_STEPS, _IDLE_EXPERT_STEPS)
