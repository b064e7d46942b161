"""Outputs and attention logits that keep growing, or near the limit of their type."""

from typing import NamedTuple

import numpy as np

from gradkeel.monitor._arrays import Columns, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Finding, Rule

_SHARE_OF_LIMIT = 0.25
# One large value is a bad batch. Growth must show in this many samples in a row.
_SAMPLES = 2
# The blocks after the one at fault grow with it. The first that has come this close is blamed.
_SHARE_OF_WORST = 0.1


class _Growth(NamedTuple):
    """Small initial weights grow a lot in a healthy run, so a value must also be large."""

    cause: Cause
    column: str
    value: float
    factor: float


_GROWTHS = (
    _Growth(Cause.GROWING_LOGITS, "attention_logit", 150.0, 4.0),
    _Growth(Cause.GROWING_OUTPUT, "activation_rms", 50.0, 20.0),
)


class Activations(Rule):
    def __init__(self, modules: int) -> None:
        shape = len(_GROWTHS), modules
        self.memory = {key: np.zeros(shape) for key in ("calm_step", "streak")}
        self.memory["lowest"] = np.full(shape, np.nan)
        self._first = -np.arange(modules, dtype=float)

    def check(self, columns: Columns) -> list[Finding]:
        findings = []
        for what, name in (("attention logits", "attention_logit"), ("outputs", "activation_max")):
            value, limit = columns[name], columns[f"{name}_limit"]
            details = {"what": what, "dtype": columns[f"{name}_dtype"]}
            is_near = value > _SHARE_OF_LIMIT * limit
            findings.append(
                Finding(Cause.NEAR_OVERFLOW, is_near, value, limit, None, details, self._first)
            )
        return findings + [self._growth(columns, row) for row in range(len(_GROWTHS))]

    def _growth(self, columns: Columns, row: int) -> Finding:
        cause, name, large, factor = _GROWTHS[row]
        lowest, calm_step, streak = (self.memory[x][row] for x in ("lowest", "calm_step", "streak"))
        value = columns[name]
        is_known = (value > 0) & (value < np.inf)
        np.fmin(lowest, value, out=lowest, where=is_known)
        limit = np.maximum(large, factor * lowest)
        calm_step[value <= np.maximum(limit / 10, 2 * lowest)] = columns["step"]
        is_high = value > np.where(streak >= _SAMPLES, limit / 2, limit)
        np.copyto(streak, (streak + 1) * is_high, where=is_known)
        holds = streak >= _SAMPLES
        if has_any(holds & is_known):
            growth = np.where(is_known, value / lowest, 0)
            is_suspect = (growth > factor) & (value > limit / 10)
            holds = holds | (is_suspect & (growth >= _SHARE_OF_WORST * growth[holds].max()))
        return Finding(cause, holds, value, limit, lowest, {"since": calm_step}, self._first)
