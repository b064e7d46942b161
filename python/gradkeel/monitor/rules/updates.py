"""Weights that move too little or too much. docs/alerts.md states these rules.

A learning rate belongs to a parameter group, so a verdict is on a whole group.
"""

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats, Indices, Mask, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.collect.weights.rounding import WINDOW
from gradkeel.monitor.rules.base import Finding, Rule

_STREAKS = "warm_up_steps", "still_steps", "unchanged_steps"
_STILL_STEPS, _LONG_EPOCH = 25, 1000
# A decay may rightly end near 0, but not spend this long and this share of the run there.
_DECAYED_STEPS, _DECAYED_SHARE = 50, 0.25
# A rate that changes at least this often is following its schedule.
_SCHEDULE_STEPS = 3

_WARM_UP_SHARE, _WARM_UP_RATIO = 0.05, 1e-3
_TINY_RATE, _TINY_16_BIT_RATE = 1e-5, 1e-7
# For the whole model, and for a group beside others that move, as under layer-wise decay.
_STILL_RATIO, _LONE_STILL_RATIO = 1e-6, 2e-8
# Plain SGD would move the weights by this much, which float32 cannot round away.
_VISIBLE_RATIO = 1e-5
# If more than _HOPELESS_SHARE of the weights are stuck, doubling the rate would not help either.
_STUCK_SHARE, _HOPELESS_SHARE = 0.5, 0.9

_LARGE_START, _LARGE_END = 0.2, 0.05
_PACE_WEIGHT, _SCALE_WEIGHT = 0.1, 0.002
_HEAD_ALLOWANCE = 3.0
# One step can ruin trained weights long before a running mean shows it.
_SUDDEN_SHARE, _SUDDEN_FACTOR = 0.01, 30.0
# Weights that have moved less than this are still at the start of a warm-up.
_LEAST_PEAK = 1e-5
# Until it has had gradients for a while, a matrix may have moved by weight decay alone. That
# happens behind a layer that starts at zero, as in LoRA.
_LEAST_GRADIENTS = 10
# A matrix below this share of torch's default initialization was meant to start at zero.
_ZERO_START = 0.05


def _in_most_of_group(holds: Mask, weights: Floats, groups: Indices) -> Mask:
    """Return the layers of each group in which this holds for more than half of the weight."""
    held, total = np.bincount(groups, weights * holds), np.bincount(groups, weights)
    verdicts: Mask = (2 * held > total)[groups]
    return verdicts


class Stalls(Rule):
    """Finds weights that do not move although gradients flow, and says why."""

    reads = frozenset({"group"})
    state_prefix = "stalls."

    def __init__(self, layers: int) -> None:
        # The rate has been the same for `flat_steps`, and was so for `pause` steps before that.
        keys = "age", "peak_lr", "flat_steps", "pause", "rounds_away", *_STREAKS
        self.memory = {key: np.zeros(layers) for key in keys}
        self.memory["last_lr"] = np.full(layers, np.nan)
        self.memory["steps_since_rise"] = np.full(layers, np.inf)

    def check(self, columns: Columns) -> list[Finding]:
        self._follow_rates(columns)
        memory, ratio = self.memory, columns["update_ratio"]
        streaks = [memory[key] for key in _STREAKS]
        may_be_stuck = has_any(columns["lr"] <= _WARM_UP_SHARE * columns["planned_lr"])
        if not (may_be_stuck or has_any(ratio < _STILL_RATIO) or "stuck_fraction" in columns):
            for streak in streaks:
                streak.fill(0)
            return []

        flows = (columns["usable_norm"] > 0) & columns["is_optimized"] & (ratio >= 0)
        weights, groups = np.where(flows, columns["elements"], 0), columns["group"]
        verdicts = self._is_stuck_in_warm_up, self._has_no_rate, self._is_unchanged
        for streak, verdict in zip(streaks, verdicts, strict=True):
            # A group without gradients at this step is neither better nor worse.
            holds = _in_most_of_group(verdict(columns, weights), weights, groups)
            is_judged = _in_most_of_group(flows, weights, groups)
            np.copyto(streak, (streak + 1) * holds, where=is_judged)
        findings = self._findings(columns, *streaks)
        if "stuck_fraction" in columns:
            findings.append(self._rounding(columns, weights))
        return [x._replace(holds=x.holds & columns["is_optimized"]) for x in findings]

    def _follow_rates(self, columns: Columns) -> None:
        memory, lr = self.memory, columns["lr"]
        if "earlier_steps" in columns:
            # A run that was resumed without this state may be late in its schedule.
            is_resumed = (memory["age"] == 0) & (columns["earlier_steps"] > 0)
            np.copyto(memory["age"], columns["earlier_steps"], where=is_resumed)
            np.fmax(lr, columns["planned_lr"], out=memory["peak_lr"], where=is_resumed)
        for key in ("age", "flat_steps", "steps_since_rise"):
            memory[key] += 1
        if has_any(has_changed := lr != memory["last_lr"]):
            np.copyto(memory["pause"], memory["flat_steps"] - 1, where=has_changed)
            memory["flat_steps"][has_changed] = 0
            memory["steps_since_rise"][lr > memory["last_lr"]] = 0
            np.fmax(memory["peak_lr"], lr, out=memory["peak_lr"])
            memory["last_lr"][:] = lr

    def _is_scheduled(self) -> Mask:
        """Whether the rate changes at every step or so, unlike one that is stepped by the epoch."""
        return np.maximum(self.memory["flat_steps"], self.memory["pause"]) < _SCHEDULE_STEPS

    def _is_stuck_in_warm_up(self, columns: Columns, weights: Floats) -> Mask:
        memory, planned = self.memory, columns["planned_lr"]
        # With a base rate of 1, a schedule gives the rate itself.
        is_early = (memory["peak_lr"] <= _WARM_UP_SHARE * planned) & (planned < 1)
        # A schedule may hold some groups down on purpose.
        is_early &= is_early[weights > 0].all()
        holds: Mask = is_early & ~self._is_scheduled() & (columns["update_ratio"] < _WARM_UP_RATIO)
        return holds

    def _has_no_rate(self, columns: Columns, weights: Floats) -> Mask:
        ratio = columns["update_ratio"]
        is_tiny = columns["lr"] < np.where(columns["may_round"], _TINY_16_BIT_RATE, _TINY_RATE)
        is_all_still = 2 * weights[ratio < _STILL_RATIO].sum() > weights.sum()
        is_still = ratio < (_STILL_RATIO if is_all_still else _LONE_STILL_RATIO)
        is_warming_up = self._is_scheduled() & (self.memory["steps_since_rise"] < _SCHEDULE_STEPS)
        holds: Mask = is_tiny & is_still & ~is_warming_up
        return holds

    def _is_unchanged(self, columns: Columns, _: Floats) -> Mask:
        # Without an optimizer there is no rate, and the user may be looking at gradients alone.
        is_visible = columns["lr"] * columns["norm"] > _VISIBLE_RATIO * columns["weight_norm"]
        # A NaN anywhere makes an optimizer skip the step, which has an alert of its own.
        is_visible &= np.isfinite(columns["norm"]).all() & ~columns["may_round"]
        holds: Mask = is_visible & (columns["update_norm"] == 0)
        return holds

    def _findings(
        self, columns: Columns, warm_up: Floats, still: Floats, unchanged: Floats
    ) -> list[Finding]:
        if max(warm_up.max(), still.max(), unchanged.max()) < _STILL_STEPS:
            return []  # Formatting the messages below is slow.
        memory, lr, step = self.memory, columns["lr"], columns["step"]
        peak, has_decayed = memory["peak_lr"], memory["peak_lr"] > 2 * lr
        patience = np.maximum(_DECAYED_STEPS, _DECAYED_SHARE * memory["age"] * (lr > 0))
        pace = np.where(
            np.isinf(memory["steps_since_rise"]),
            "has never raised it",
            "raises it only now and then",
        )
        history = np.where(has_decayed, np.char.mod(", down from %.3g", peak), "")
        size = columns["elements"]
        details = {"pace": pace, "since": np.maximum(step - warm_up - _SCHEDULE_STEPS + 1, 0)}
        planned, is_stuck = columns["planned_lr"], warm_up >= _STILL_STEPS
        stuck = Finding(Cause.STUCK_IN_WARM_UP, is_stuck, lr, planned, planned, details, size)
        # The first epoch of a warm-up that is meant to take a few of them looks the same.
        may_be_meant = (lr > 0) & np.isinf(memory["steps_since_rise"]) & (warm_up < _LONG_EPOCH)
        return [
            stuck._replace(holds=is_stuck & ~may_be_meant),
            stuck._replace(cause=Cause.WAITING_IN_WARM_UP, holds=is_stuck & may_be_meant),
            Finding(
                Cause.RATE_NEAR_ZERO,
                still >= np.where(has_decayed, patience, _STILL_STEPS + _SCHEDULE_STEPS),
                lr,
                None,
                np.where(has_decayed, peak, np.nan),
                {"steps": still, "history": history, "since": step - still + 1},
                size,
            ),
            Finding(
                Cause.NOT_MOVING,
                unchanged >= _STILL_STEPS,
                columns["update_norm"],
                None,
                details={"steps": unchanged, "since": step - unchanged + 1},
                blame=size,
            ),
        ]

    def _rounding(self, columns: Columns, weights: Floats) -> Finding:
        memory, stuck = self.memory, columns["stuck_fraction"]
        # Both ends of a schedule make small updates on purpose, and a tiny rate is its own cause.
        is_at_full_rate = ~(2 * columns["lr"] < memory["peak_lr"])
        is_near_plan = (2 * columns["lr"] >= columns["planned_lr"]) & (stuck > _HOPELESS_SHARE)
        is_at_full_rate &= (memory["steps_since_rise"] >= 2 * WINDOW) | is_near_plan
        is_at_full_rate &= (memory["still_steps"] == 0) & (memory["warm_up_steps"] == 0)
        is_stuck = (stuck > _STUCK_SHARE) & (is_at_full_rate | (memory["rounds_away"] > 0))
        # Gains of 1 in a normalization seldom move in bfloat16, and a model learns all the same.
        is_stuck &= _in_most_of_group(is_stuck, weights, np.zeros_like(columns["group"]))
        memory["rounds_away"][:] = is_stuck
        details = {"steps": WINDOW, "dtype": columns["dtype"]}
        return Finding(Cause.ROUNDED_AWAY, is_stuck, stuck, _STUCK_SHARE, None, details, weights)


class LargeUpdates(Rule):
    """Compares updates with the size that the weights had, because large ones soon inflate that."""

    reads = frozenset({"group"})
    state_prefix = "large_updates."

    def __init__(self, layers: int) -> None:
        keys = "scale", "pace", "holds", "peak", "gradients"
        self.memory = {key: np.zeros(layers) for key in keys}

    def check(self, columns: Columns) -> list[Finding]:
        scale, pace, held = (self.memory[key] for key in ("scale", "pace", "holds"))
        default = columns["default_norm"]  # NaN for what is not a matrix
        if "initial_norm" in columns:
            initial = columns["initial_norm"]
            is_evidence = (scale == 0) & (initial > _ZERO_START * default) & (initial < np.inf)
            np.copyto(scale, np.maximum(initial, default), where=is_evidence)
        share = columns["update_norm"] / scale
        np.add(pace, _PACE_WEIGHT * (share - pace), out=pace, where=share < np.inf)
        goal = np.maximum(columns["weight_norm"], default)
        follows = (share < np.inf) & (goal < np.inf) & (pace < _LARGE_START)
        np.add(scale, _SCALE_WEIGHT * (goal - scale), out=scale, where=follows)
        peak = self._earlier_peak(share, columns["norm"] > 0)
        sudden_limit = np.maximum(_SUDDEN_FACTOR * peak, _SUDDEN_SHARE)
        is_sudden = (share > sudden_limit) & (share < np.inf)
        if not (pace.max() > _LARGE_START or has_any(held) or has_any(is_sudden)):
            return []

        groups = columns["group"]
        is_evidence = (scale > 0) & columns["is_watched"] & columns["is_optimized"]
        limit = np.where(held, _LARGE_END, _LARGE_START)
        if np.count_nonzero(is_evidence) > 1:
            limit[np.flatnonzero(is_evidence)[-1]] *= self._head_allowance(groups[is_evidence])
        held[:] = holds = _in_most_of_group(pace > limit, is_evidence.astype(float), groups)
        holds &= columns["is_optimized"]
        where = np.char.mod(", at a learning rate of %.3g", columns["lr"])
        where = np.char.add(where, np.char.mod(" in parameter group %d", groups - 1))
        details = {"group": np.where(np.isnan(columns["lr"]), "", where)}
        jumps = _in_most_of_group(is_sudden, is_evidence.astype(float), groups)
        jumps &= columns["is_optimized"]
        blame = np.where(is_sudden & is_evidence, share, 0)
        return [
            Finding(Cause.LARGE_UPDATE, holds, pace, limit, None, details, pace * is_evidence),
            Finding(Cause.SUDDEN_UPDATE, jumps, share, sudden_limit, peak, details, blame),
        ]

    def _earlier_peak(self, share: Floats, has_gradient: Mask) -> Floats:
        """Record this step, and return the largest earlier share, or NaN if it means nothing."""
        peak, gradients = self.memory["peak"], self.memory["gradients"]
        earlier = np.where((peak > _LEAST_PEAK) & (gradients >= _LEAST_GRADIENTS), peak, np.nan)
        np.maximum(peak, share, out=peak, where=share < np.inf)
        gradients += has_gradient
        return earlier

    @staticmethod
    def _head_allowance(groups: Indices) -> float:
        """The last matrix may have a group of its own, so that it can have a higher rate."""
        return _HEAD_ALLOWANCE if groups[-1] not in groups[:-1] else 1
