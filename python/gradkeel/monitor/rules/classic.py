"""rules="classic": means and deviations of the raw norms. docs/alerts.md states them."""

import warnings

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Finding, NormRules, Settings, beyond_thresholds
from gradkeel.monitor.rules.windows import Windows

_RECENT = 10
_ADAPTATION_RATE = 0.1
_NORMS_KEPT_FROM_HISTORY = 50


class ClassicRules(NormRules):
    quiet_steps = 1
    joins_findings = False

    def __init__(self, layers: int, settings: Settings) -> None:
        self._is_adaptive = settings.enable_adaptive_thresholds
        self.windows = Windows(layers, settings.history_window_size, detailed=layers)
        self.memory = {
            "lower": np.full(layers, float(settings.vanishing_threshold)),
            "upper": np.full(layers, float(settings.exploding_threshold)),
        }

    def check(self, columns: Columns) -> list[Finding]:
        norms = columns["usable_norm"]
        stats, has_norm = self.windows.push(norms), ~np.isnan(norms)
        if self._is_adaptive:
            self._move_thresholds(
                has_norm & (stats.size >= 10), stats.mean, stats.std, _ADAPTATION_RATE
            )
        lower, upper = self.memory["lower"], self.memory["upper"]

        most_turns = np.minimum(stats.size, _RECENT) // 2
        zigzags = has_norm & (stats.size >= 6) & (stats.sign_changes > most_turns)
        z_score = np.where(stats.size >= 5, stats.z_score, 0)
        columns.update(
            vanishing_threshold=lower,
            exploding_threshold=upper,
            z_score=z_score,
            anomaly_score=np.fmin(np.abs(z_score), 5) / 5,
            stability_score=np.where(stats.size >= 3, 1 / (1 + stats.mean_square), 1),
            trend=stats.slope,
        )
        zigzag = Finding(Cause.ZIGZAG, zigzags, stats.sign_changes, most_turns)
        return [*beyond_thresholds(norms, lower, upper, stats.median), zigzag]

    def start_from(self, history: Floats) -> None:
        is_known = ~np.isnan(history)
        if self._is_adaptive:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # about layers with no history
                mean, std = np.nanmean(history, axis=0), np.nanstd(history, axis=0)
            self._move_thresholds(~np.isnan(mean), mean, std, 1.0)
        is_kept = is_known[::-1].cumsum(axis=0)[::-1] <= _NORMS_KEPT_FROM_HISTORY
        self.windows.restore(np.where(is_kept, history, np.nan)[(is_kept & is_known).any(axis=1)])

    def _move_thresholds(self, moves: np.ndarray, mean: Floats, std: Floats, rate: float) -> None:
        goals = {"lower": np.maximum(mean - 2 * std, 1e-8), "upper": mean + 3 * std}
        for name, goal in goals.items():
            old = self.memory[name]
            self.memory[name] = np.where(moves, (1 - rate) * old + rate * goal, old)
