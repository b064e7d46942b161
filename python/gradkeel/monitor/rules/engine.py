"""Running the rules on each step's columns, and holding what they remember."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats, has_any
from gradkeel.monitor._results import HEALTHS, NUMBERS, Alert, LayerHealth, MonitorResults
from gradkeel.monitor.rules.base import Settings
from gradkeel.monitor.rules.classic import ClassicRules
from gradkeel.monitor.rules.conditions import Conditions
from gradkeel.monitor.rules.registry import make_rules
from gradkeel.monitor.rules.robust import RobustRules

_ANOMALY_ADVICE = "This norm is unusual for the layer. Nothing need be done unless it recurs."


class RuleEngine:
    """The rules for a fixed list of layers.

    Attributes:
        step: The last one, or -1.
        columns: Those of that step. A column of the results that nothing has filled is NaN.
    """

    def __init__(self, names: tuple[str, ...], settings: Settings) -> None:
        self.names, self.settings, layers = names, settings, len(names)
        self._norm_rules = (
            RobustRules(names, settings)
            if settings.rules == "robust"
            else ClassicRules(layers, settings)
        )
        self._rules = make_rules(layers, self._norm_rules)
        self._conditions = Conditions(names, self._norm_rules, settings.history_window_size)
        self._unknown: Columns = dict.fromkeys(NUMBERS, np.full(layers, np.nan))
        self.step, self._timestamp = -1, 0.0
        self.columns = self._unknown | {"is_watched": np.ones(layers, dtype=bool)}

    @np.errstate(all="ignore")
    def start_from(self, history: Floats) -> None:
        self._norm_rules.start_from(np.where(np.isfinite(history), history, np.nan))

    @np.errstate(all="ignore")
    def advance(self, step: int, timestamp: float, measured: Columns) -> list[Alert]:
        """Return the alerts that start at a step, given at least its norms and both masks."""
        columns, is_watched = self._unknown | measured, measured["is_watched"]
        columns["norm"] = norms = np.where(measured["has_gradient"], measured["norm"], 0)
        is_finite = np.isfinite(norms)
        is_usable = is_finite & measured["has_gradient"] & is_watched
        columns["usable_norm"] = np.where(is_usable, norms, np.nan)
        findings = []
        for rule in self._rules:
            if columns.keys() >= rule.reads:
                findings += rule.check(columns)
        if has_any(is_finite) < len(norms):
            columns["anomaly_score"][~is_finite], columns["stability_score"][~is_finite] = 1, 0
        self.step, self._timestamp, self.columns = step, timestamp, columns
        return self._conditions.update(findings, is_watched, step, timestamp)

    def healths(self) -> Floats:
        is_anomalous = self.columns["anomaly_score"] > self.settings.anomaly_threshold
        return self._conditions.healths(is_anomalous & self.columns["is_watched"])

    def results(self, notes: tuple[str, ...] = ()) -> MonitorResults:
        if self.step < 0:
            return MonitorResults(None, "healthy", {}, notes)
        columns = {name: self.columns[name].tolist() for name in NUMBERS}
        healths, layers = self.healths().astype(int), {}
        for index in np.flatnonzero(self.columns["is_watched"]).tolist():
            numbers = {name: column[index] for name, column in columns.items()}
            causes = self._conditions.causes_in(index)
            kinds = tuple(dict.fromkeys(cause.kind for cause in causes))
            advice = " ".join(cause.advice for cause in causes)
            layers[self.names[index]] = LayerHealth(
                health=HEALTHS[healths[index]],
                conditions=kinds,
                advice=advice or (_ANOMALY_ADVICE if healths[index] else ""),
                timestamp=self._timestamp,
                is_stable=bool(numbers["stability_score"] > self.settings.stability_threshold),
                is_oscillating="oscillating" in kinds,
                **numbers,
            )
        return MonitorResults(self.step, HEALTHS[healths.max()], layers, notes)

    def arrays(self) -> dict[str, Floats]:
        """Return the whole state, under the names that it is saved by."""
        return {
            "clock": np.array([self.step, self._timestamp]),
            "is_watched": self.columns["is_watched"].astype(float),
            **{f"fields.{name}": self.columns[name] for name in NUMBERS},
            **self._memory(),
            "windows": self._norm_rules.windows.values(),
        }

    def restore(self, arrays: Mapping[str, Floats]) -> None:
        """Take on a state that has the keys and shapes of ``arrays()``."""
        self.step, self._timestamp = int(arrays["clock"][0]), float(arrays["clock"][1])
        self.columns = {name: arrays[f"fields.{name}"].copy() for name in NUMBERS}
        self.columns["is_watched"] = arrays["is_watched"] > 0
        for key, array in self._memory().items():
            # Fixed thresholds are those of this run's settings.
            if self.settings.enable_adaptive_thresholds or key not in (
                "rules.lower",
                "rules.upper",
            ):
                array[...] = arrays[key]
        self._norm_rules.windows.restore(arrays["windows"])

    def rearranged(self, names: tuple[str, ...], sources: Sequence[int]) -> "RuleEngine":
        """Return an engine whose layers carry on from those at ``sources``, or afresh for -1."""
        engine, before, layers = (
            RuleEngine(names, self.settings),
            len(self.names),
            np.array(sources),
        )
        # The robust rules keep two series for each layer, and one for the model.
        series = np.r_[layers, np.where(layers >= 0, before + layers, -1), 2 * before]
        fresh, arrays = engine.arrays(), self.arrays()
        fresh["is_watched"][:] = 0  # A new layer has no results until its first step.
        for key in arrays.keys() - {"clock"}:
            places = layers if arrays[key].shape[-1] == before else series
            arrays[key] = np.where(places >= 0, arrays[key][..., places], fresh[key])
        engine.restore(arrays)
        return engine

    def _memory(self) -> dict[str, Floats]:
        groups = [(rule.state_prefix, rule.memory) for rule in self._rules]
        groups.append(("conditions.", self._conditions.memory))
        return {prefix + key: x for prefix, memory in groups for key, x in memory.items()}
