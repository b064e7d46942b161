"""rules="robust": medians and spreads of log norms. docs/alerts.md states them.

Most of a healthy run's noise is common to all layers, and hides what happens to one. So the same
tests run on three kinds of series: each layer's own log norm, that less the model's level, and
the model's level. All arrays here hold them in that order.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats, Mask, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Finding, NormRules, Settings, beyond_thresholds
from gradkeel.monitor.rules.noise import ROUNDING_SHARE, Noise
from gradkeel.monitor.rules.spikes import SpikeHarm
from gradkeel.monitor.rules.windows import Windows, WindowStats

_MIN_PEERS = 3
_WARM_UP = 20
_MAD_TO_SIGMA = 1.4826

# For each kind of series. A spike must pass the median by so many sigmas and by this factor, and
# the window's third-highest value by the margin.
_SPIKE_SIGMAS = 6.0, 3.5, 5.0
_SPIKE_FACTOR = 6.0, 5.0, 6.0
_SPIKE_MARGIN = 3.0, 1.5, 3.0
# A runaway widens its own sigma, and may not wait for the warm-up. This rise is a spike anyway.
_RUNAWAY_FACTOR, _RUNAWAY_WARM_UP = 1000.0, 3
_MAX_LONE_LAYERS = 2

_DROP_SIGMAS = 3.0
_DROP_FACTOR = 50.0
_DROP_STEPS = 5
# A layer that vanished is back once its whole window is within this factor of its former level.
_RECOVERED_SHARE = 10.0

# Slow change is measured against the medians of the last _MARKS * _MARK_STEPS steps.
_MARK_STEPS, _MARKS = 50, 12
_FIRST_MARK = 100  # Layers that start at zero catch up before this.
_GROWTH_FACTOR = 100.0, 40.0, 50.0
_DECAY_FACTOR = 300.0, 40.0, 200.0
# A change against the peers is the layer's own only if it has itself moved this far.
_OWN_SHARE = 3.0
# A layer that has moved less than this against its peers is left to the test of the whole model.
_LONE_SHARE = 10.0
# With heavy tails, the median layer is an unreliable reference. There, a layer also counts as
# catching up if its norm is this many times smaller than the largest.
_FAR_BEHIND = 10.0

# As shares of the strongest layer's norm. The last stands in for a starved layer's usual one.
_STARVED_START, _STARVED_END, _FED_SHARE = 1e-5, 3e-5, 1e-2
_ALTERNATION_START, _ALTERNATION_END = -0.6, -0.3
_MIN_SWING = 0.02  # as a standard deviation of log norms
# An anomaly score of 0.7, the default threshold, is a departure that just reaches its limit.
_ANOMALY_SCALE = 3 / 7


class RobustRules(NormRules):
    quiet_steps = 10
    joins_findings = True

    def __init__(self, names: Sequence[str], settings: Settings) -> None:
        layers, self._settings = len(names), settings
        series = 2 * layers + 1
        self._own, self._relative = slice(layers), slice(layers, 2 * layers)
        # A bias before a normalization has no gradient but rounding, and is healthy.
        self._can_starve = np.array(["weight" in name.rpartition(".")[2] for name in names])
        self._warm_up = min(_WARM_UP, settings.history_window_size)

        def for_each_series(values: Sequence[float]) -> Floats:
            return np.repeat(values, (layers, layers, 1))

        self._spike_sigmas = for_each_series(_SPIKE_SIGMAS)
        self._spike_rise = np.log(for_each_series(_SPIKE_FACTOR))
        self._spike_margin = np.log(for_each_series(_SPIKE_MARGIN))
        self._growth = np.log(for_each_series(_GROWTH_FACTOR))
        self._decay = np.log(for_each_series(_DECAY_FACTOR))

        self.windows = Windows(series, settings.history_window_size, detailed=layers)
        self.memory = {
            "samples": np.zeros(series),
            "low_streak": np.zeros(series),
            "marks": np.full((_MARKS, series), np.nan),
            "mark_range": np.full((2, series), np.nan),
            "starves": np.zeros(layers),
            "alternates": np.zeros(layers),
            "vanished_from": np.full(layers, np.nan),
        }
        self._noise, self._harm = Noise(layers), SpikeHarm(layers)
        self.memory |= self._noise.memory | self._harm.memory

    def start_from(self, history: Floats) -> None:
        needed = self._settings.history_window_size + _FIRST_MARK + _MARKS * _MARK_STEPS
        for row in history[-needed:]:
            self.check({"usable_norm": row, "step": np.array(0)})
        self.memory["spike_ages"].fill(np.inf)

    def check(self, columns: Columns) -> list[Finding]:
        norms, own, before = columns["usable_norm"], self._own, self.windows.stats
        values = self._to_series(np.log(norms), before)
        stats = self.windows.push(values)

        # A step is judged by the window before it, which it has not yet disturbed.
        center = np.where(before.size >= self._warm_up, before.median, np.nan)
        sigma = _MAD_TO_SIGMA * before.mad
        rise = np.maximum(self._spike_sigmas * sigma, self._spike_rise)
        rise = np.maximum(rise, before.high - center + self._spike_margin)
        rise += self._noise.allowance()
        self._limit_runaways(center, rise, before)
        fall = np.clip(_DROP_SIGMAS * sigma, math.log(_DROP_FACTOR), math.log(_RUNAWAY_FACTOR))
        change = values - center
        spikes, drops = self._sudden_changes(change, rise, fall)
        is_ordinary = self._noise.excuse(spikes, values, before.median)
        lower, upper = self._limits(values, center, rise, fall)
        usual = np.exp(before.median[own])

        if self._settings.enable_adaptive_thresholds:
            lone_spike = None if math.isnan(values[-1]) else Cause.LONE_SPIKE
            slow = self._slow_changes(values, stats, columns["step"])
            sudden = self._findings(Cause.SPIKE, spikes, norms, upper, usual, lone_spike)
            low = [
                *self._findings(Cause.DROP, drops, norms, lower, usual),
                *self._starvation(stats),
            ]
            if (recovery := self._level_of_recovery([*slow, *low], stats)) is not None:
                upper = np.where(upper < recovery, recovery, upper)
                usual = np.fmax(usual, np.exp(self.memory["vanished_from"]))
                slow, sudden = (_beyond(recovery, x, upper, usual) for x in (slow, sudden))
            harmful = self._harm.check(columns, sudden, upper, usual, is_ordinary)
            findings = [*slow, *harmful, *sudden, *low]
        else:
            lower = np.full_like(norms, self._settings.vanishing_threshold)
            upper = np.full_like(norms, self._settings.exploding_threshold)
            findings = beyond_thresholds(norms, lower, upper, usual)

        self._noise.add(values)
        departures = np.fmax(np.fmax(change / rise, -change / fall), 0)
        departure, own_change = departures[own], change[own]
        if has_any(spikes):
            departure = np.maximum(departure, np.where(spikes, departures, 0)[self._relative])
        columns.update(
            vanishing_threshold=lower,
            exploding_threshold=upper,
            z_score=np.where(np.isnan(own_change), 0, own_change / np.maximum(sigma[own], 0.01)),
            anomaly_score=departure / (departure + _ANOMALY_SCALE),
            stability_score=np.where(stats.size[own] >= 3, 1 / (1 + stats.mean_square[own]), 1),
            trend=stats.slope[own],
        )
        return findings + self._alternation(stats)

    def _to_series(self, logs: Floats, before: WindowStats) -> Floats:
        logs[np.isinf(logs)] = np.nan  # The no_flow rule handles zero norms.
        offsets = logs - before.median[self._relative]
        offsets = offsets[~np.isnan(offsets)]
        offsets.sort()
        if len(offsets) >= _MIN_PEERS:
            level = (offsets[(len(offsets) - 1) // 2] + offsets[len(offsets) // 2]) / 2
            return np.concatenate([logs, logs - level - self._noise.excess(level), [level]])
        # With too few peers to go by, the model is taken to be at its usual level.
        level = before.median[-1] if before.size[-1] else 0.0
        return np.concatenate([logs, logs - level, [np.nan]])

    def _limit_runaways(self, center: Floats, rise: Floats, before: WindowStats) -> None:
        """Cap each rise. That of the model, or without one of each layer, needs no warm-up."""
        # A window that holds two levels has a sigma of several decades.
        np.minimum(rise, before.high - center + math.log(_RUNAWAY_FACTOR), out=rise)
        series = slice(-1, None) if before.size[-1] else self._own
        np.fmin(rise[series], math.log(_RUNAWAY_FACTOR), out=rise[series])
        if has_any(np.isnan(center)):
            is_known = before.size[series] >= _RUNAWAY_WARM_UP
            center[series] = np.where(is_known, before.median[series], np.nan)

    def _sudden_changes(self, change: Floats, rise: Floats, fall: Floats) -> tuple[Mask, Mask]:
        own, relative = self._own, self._relative
        spikes, is_low = change > rise, change < -fall
        streak = self.memory["low_streak"]
        if not (has_any(spikes) or has_any(is_low) or has_any(streak)):
            return spikes, is_low
        spikes[relative] &= change[own] > 0
        is_low[relative] &= change[own] < -math.log(_OWN_SHARE)
        streak += is_low
        streak *= is_low | np.isnan(change)
        return spikes, is_low & (streak >= _DROP_STEPS)

    def _limits(
        self, values: Floats, center: Floats, rise: Floats, fall: Floats
    ) -> tuple[Floats, Floats]:
        """Return the norms beyond which a layer is low, or spikes, at this step."""
        own, relative, level = self._own, self._relative, values[-1]
        low, high = center - fall, center + rise
        offset = values[own] - values[relative]
        relative_low = np.minimum(low[relative] + offset, center[own] - math.log(_OWN_SHARE))
        relative_high = np.maximum(high[relative] + offset, center[own])
        lower, upper = np.fmax(low[own], relative_low), np.fmin(high[own], relative_high)
        # When the model as a whole passes its limit, that is every layer's.
        if level > high[-1]:
            upper = np.fmin(upper, values[own] - (level - high[-1]))
        if level < low[-1]:
            lower = np.fmax(lower, values[own] - (level - low[-1]))
        return np.exp(lower), np.exp(upper)

    def _level_of_recovery(self, findings: list[Finding], stats: WindowStats) -> Floats | None:
        """Return the norms up to which any vanished layers are coming back, not exploding."""
        vanished_from = self.memory["vanished_from"]
        for finding in findings:
            if finding.cause.kind == "vanishing" and finding.usual is not None:
                has_vanished = finding.holds
                if finding.cause is Cause.DECAY:  # It may have faded only beside its peers.
                    has_vanished = has_vanished & (_DECAY_FACTOR[0] * finding.value < finding.usual)
                np.fmax(vanished_from, np.log(finding.usual), out=vanished_from, where=has_vanished)
        if has_any(np.isnan(vanished_from)) == len(vanished_from):
            return None
        has_recovered = stats.low[self._own] > vanished_from - math.log(_RECOVERED_SHARE)
        vanished_from[has_recovered] = np.nan
        recovery: Floats = _SPIKE_FACTOR[0] * np.exp(vanished_from)
        return recovery

    def _slow_changes(self, values: Floats, stats: WindowStats, step: Any) -> list[Finding]:
        own, relative = self._own, self._relative
        lowest, highest = self.memory["mark_range"]
        risen, fallen = stats.median - lowest, highest - stats.median
        grows, decays = risen > self._growth, fallen > self._decay
        if not (has_any(grows) or has_any(decays)):
            self._move_marks(values, stats, is_changing=grows)
            return []
        for holds, distance in ((grows, risen), (decays, fallen)):
            holds[relative] &= distance[own] > math.log(_OWN_SHARE)
            if not np.isnan(distance[-1]):
                holds[own] &= distance[relative] > math.log(_LONE_SHARE)
        is_lasting = grows
        if grows.any() and not np.isnan(risen[-1]):
            # A layer that rises towards its peers is catching up, as attention's queries do.
            level = stats.median[own]
            is_behind = level < np.nanmedian(level)
            is_heavy = self._noise.is_heavy_tailed()[relative]
            is_behind |= is_heavy & (level < np.nanmax(level) - math.log(_FAR_BEHIND))
            is_real = is_heavy | (lowest[own] > np.nanmax(level) + math.log(ROUNDING_SHARE))
            is_lasting = grows & ~np.append(np.tile(is_behind, 2), False)
            grows[:-1] &= ~np.tile(is_behind & is_real, 2)

        findings = []
        for cause, holds, excess, start in (
            (Cause.GROWTH, grows, risen - self._growth, lowest),
            (Cause.DECAY, decays, self._decay - fallen, highest),
        ):
            if holds.any():
                excess = np.where(holds, excess, np.nan)
                passed_by = np.where(holds[own], excess[own], excess[relative])
                passed_by = np.where(np.isnan(passed_by), excess[-1], passed_by)
                level = stats.median[own]
                evidence = np.exp(level), np.exp(level - passed_by), np.exp(start[own])
                (finding,) = self._findings(cause, holds, *evidence)
                since = np.maximum(step - self._steps_since_marks_near(start), 0)
                findings.append(finding._replace(details={"since": since}))
        self._move_marks(values, stats, is_changing=is_lasting | decays)
        return findings

    def _steps_since_marks_near(self, level: Floats) -> Floats:
        """Return how long ago each layer was last within a factor of 2 of this level."""
        own = self._own
        is_near = np.abs(self.memory["marks"][::-1, own] - level[own]) < math.log(2)
        steps: Floats = (is_near.argmax(axis=0) + 1) * float(_MARK_STEPS)
        return steps

    def _move_marks(self, values: Floats, stats: WindowStats, is_changing: Mask) -> None:
        """While a change lasts its marks stay, so that it does not become the new normal."""
        memory, has_value = self.memory, ~np.isnan(values)
        memory["samples"] += has_value
        is_due = memory["samples"].astype(np.int64) % _MARK_STEPS == 0
        if has_any(is_due):
            is_due &= has_value & ~is_changing & (memory["samples"] >= _FIRST_MARK)
        if has_any(is_due):
            marks = memory["marks"]
            marks[:, is_due] = np.vstack([marks[1:, is_due], stats.median[is_due]])
            memory["mark_range"] = np.stack([np.fmin.reduce(marks), np.fmax.reduce(marks)])

    def _findings(
        self,
        cause: Cause,
        holds: Mask,
        value: Floats,
        threshold: Floats,
        usual: Floats,
        lone: Cause | None = None,
    ) -> list[Finding]:
        """Turn a verdict on each series into verdicts on layers."""
        if not has_any(holds):
            return []
        anywhere = (holds[self._own] | holds[self._relative] | holds[-1]) & ~np.isnan(value)
        findings = [Finding(cause, anywhere, value, threshold, usual)]
        if lone and not holds[-1] and np.count_nonzero(anywhere) <= _MAX_LONE_LAYERS:
            findings.insert(0, Finding(lone, holds[self._relative], value, threshold, usual))
        return findings

    def _starvation(self, stats: WindowStats) -> list[Finding]:
        level = np.where(stats.size >= self._warm_up, stats.median, np.nan)[self._own]
        share, was_starved = np.exp(level - np.fmax.reduce(level)), self.memory["starves"]
        if not (has_any(was_starved) or has_any(share < _STARVED_START)):
            return []
        starves = self._can_starve & (share < np.where(was_starved, _STARVED_END, _STARVED_START))
        was_starved[:] = starves
        typical = np.exp(level)
        strongest = typical / share
        usual = _FED_SHARE * strongest
        return [Finding(Cause.STARVED, starves, typical, _STARVED_START * strongest, usual)]

    def _alternation(self, stats: WindowStats) -> list[Finding]:
        correlation = stats.autocorrelation[self._own]
        if not (has_any(self.memory["alternates"]) or has_any(correlation < _ALTERNATION_START)):
            return []
        # In a short window, noise alone reaches -0.6.
        limit = np.minimum(_ALTERNATION_START, -4 / np.sqrt(stats.size[self._own]))
        limit = np.where(self.memory["alternates"], _ALTERNATION_END, limit)
        alternates = (correlation < limit) & (stats.std[self._own] > _MIN_SWING)
        self.memory["alternates"][:] = alternates
        return [Finding(Cause.ALTERNATION, alternates, correlation, limit)]


def _beyond(
    recovery: Floats, findings: list[Finding], upper: Floats, usual: Floats
) -> list[Finding]:
    """Return the findings, with no layer exploding that is only coming back."""
    kept = []
    for finding in findings:
        if finding.cause.kind == "exploding":
            finding = finding._replace(holds=finding.holds & ~(finding.value <= recovery))
            if finding.cause is not Cause.GROWTH:
                finding = finding._replace(threshold=upper, usual=usual)
        kept.append(finding)
    return kept
