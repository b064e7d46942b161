"""A loss that is not finite, spikes, or rises and stays. docs/alerts.md states these rules."""

import math
import statistics

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Finding, Rule

_WINDOW = 100
# How many of the last losses give the level that a spike leaves, and the level that has risen.
_SPIKE_LEVEL, _RISE_LEVEL = 9, 21
_SPIKE_SIGMAS, _SPIKE_FACTOR, _SPIKE_MARGIN = 6.0, 1.25, 2.0
# Easy batches inflate the noise estimate, so this multiple of the recent peaks caps the limit.
_PEAK_FACTOR = 4.0
_RISE_SIGMAS, _RISE_FACTOR = 2.5, 1.15
# Until there are enough losses for a median, only a rise by this factor is a spike.
_RUNAWAY_FACTOR = 100.0
# Near 0, a loss can multiply and mean nothing. A change must undo this share of all progress.
_SPIKE_SHARE, _RISE_SHARE = 0.01, 0.1
# A smaller share will do for a rise by this factor.
_STEEP_FACTOR, _STEEP_SHARE = 10.0, 0.01
_GRAVE_FACTOR = 2.0
# A loss that has not fallen to this share of its start may swing by this factor, as a GAN's does.
_LEARNT_SHARE, _SWING_FACTOR = 0.7, 1.5
# Noise grows as a model learns, so the latest jumps count by themselves too.
_LATEST_JUMPS = 20
# The best level drifts up to the current one at this rate, so harder data does not alert forever.
_FORGETTING = 0.001
# The median distance between two normal values, in their standard deviations.
_MEDIAN_JUMP = 0.954
_HOLDS = np.ones(1, dtype=bool)


class Loss(Rule):
    def __init__(self, _: int) -> None:
        self.memory = {key: np.full(1, np.nan) for key in ("first", "best", "calm_step")}
        # The present rise, and the highest slight one that the loss has come back from.
        self.memory |= {key: np.zeros(1) for key in ("rise", "swing")}
        self.memory["recent"] = np.full(_WINDOW, np.nan)

    def check(self, columns: Columns) -> list[Finding]:
        loss, recent = float(columns["loss"][0]), self.memory["recent"]
        details = {"term": columns["term"]}
        if not math.isfinite(loss):
            return [Finding(Cause.NONFINITE_LOSS, _HOLDS, columns["loss"], None, None, details)]
        known = [x for x in recent[-_RISE_LEVEL:].tolist() if x == x]
        findings = []
        if len(known) == _RISE_LEVEL and (rise := self._rise(known, int(columns["step"]))):
            since = {"since": self.memory["calm_step"]}
            level, best, first = rise[0][0], rise[2], self.memory["first"][0]
            is_grave = level > (_GRAVE_FACTOR * best if best > 0 else 2 * first - best)
            causes = [*[Cause.LOSS_RISE] * int(is_grave), Cause.SLIGHT_LOSS_RISE]
            findings += [Finding(cause, _HOLDS, *rise, details | since) for cause in causes]
        if known and (spike := self._spike(loss, known[-_SPIKE_LEVEL:])):
            findings.append(Finding(Cause.LOSS_SPIKE, _HOLDS, *spike, details))
        recent[:-1], recent[-1] = recent[1:], loss
        return findings

    def _spike(self, loss: float, last: list[float]) -> tuple[Floats, float, float] | None:
        """Return the loss, its limit and its level, if it spikes."""
        level, first = statistics.median(last), self.memory["first"]
        if len(last) < _SPIKE_LEVEL:
            limit = _RUNAWAY_FACTOR * max(map(abs, last)) or math.inf
        else:
            if math.isnan(first[0]):
                first[0] = max(level, statistics.median(last[:3]))
            limit = level + max((_SPIKE_FACTOR - 1) * abs(level), _SPIKE_SHARE * (first[0] - level))
            if loss > limit:  # Only now is the noise worth working out.
                limit = max(limit, self._above_noise(level, _SPIKE_SIGMAS, _SPIKE_MARGIN))
        return (np.array([loss]), limit, level) if loss > limit else None

    def _rise(self, last: list[float], step: int) -> tuple[Floats, float, float] | None:
        """Return the level, its limit and the best level, if it has risen."""
        level, memory = statistics.median(last), self.memory
        best = memory["best"][0]
        best = memory["best"][0] = best + _FORGETTING * (level - best) if level > best else level
        progress = memory["first"][0] - best
        steep = max((_STEEP_FACTOR - 1) * abs(best), _STEEP_SHARE * progress)
        least = max((_RISE_FACTOR - 1) * abs(best), min(_RISE_SHARE * progress, steep))
        if best > _LEARNT_SHARE * memory["first"][0] > 0:
            least = max(least, (_SWING_FACTOR - 1) * best)
        memory["rise"][0] = max(memory["rise"][0], level - best)
        if level <= best + least / 2:
            if memory["rise"][0] < (_GRAVE_FACTOR - 1) * abs(best):
                memory["swing"][0] = max(memory["swing"][0], memory["rise"][0])
            memory["rise"][0] = 0
            memory["calm_step"][0] = max(step - _RISE_LEVEL // 2, 0)  # A median lags by this.
        memory["swing"] *= 1 - _FORGETTING
        if level <= best + (least := max(least, _SWING_FACTOR * memory["swing"][0])):
            return None
        limit = max(best + least, self._above_noise(best, _RISE_SIGMAS, 0))
        return (np.array([level]), limit, best) if level > limit else None

    def _above_noise(self, level: float, sigmas: float, margin: float) -> float:
        """Return what lies this many sigmas above a level, and ``margin`` times the usual jumps.

        Noise is taken from the jumps between steps, which a trend hardly changes. That of a
        positive loss grows with it.
        """
        values = self.memory["recent"]
        values = values[~np.isnan(values)]
        is_positive = level > 0 and values.min() > 0
        jumps = np.abs(np.diff(np.log(values) if is_positive else values))
        sigma = max(np.median(jumps), np.median(jumps[-_LATEST_JUMPS:])) / _MEDIAN_JUMP
        # Two spikes make four jumps, which are not yet a heavy tail.
        rise = max(sigmas * sigma, margin * np.sort(jumps)[-5])
        if not is_positive:  # Without a logarithm, the upper tail is longer.
            return float(level + max(rise, 2 * margin * np.sort(jumps)[-5]))
        return float(min(level * np.exp(rise), _PEAK_FACTOR * np.sort(values)[-3]))
