"""Running the rules on each step's columns, and holding what they remember."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats, Subjects, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor._results import (
    HEALTHS,
    MODULE_STATISTICS,
    NUMBERS,
    Alert,
    LayerHealth,
    MonitorResults,
)
from gradkeel.monitor.rules.base import Finding, Rule, Settings
from gradkeel.monitor.rules.classic import ClassicRules
from gradkeel.monitor.rules.conditions import Conditions, rows_of
from gradkeel.monitor.rules.registry import (
    SUBJECT_RULES,
    UPDATE_TRACKS,
    make_gradient_rules,
    make_update_rules,
)
from gradkeel.monitor.rules.robust import RobustRules

_ANOMALY_ADVICE = "The gradient norm is unusual for this parameter. Act only if it happens again."
_UPDATE_ROWS = np.flatnonzero(rows_of(*UPDATE_TRACKS))
_GRADIENT_ROWS = np.flatnonzero(~rows_of(*UPDATE_TRACKS))


class SubjectRules:
    """Runs the rule for the loss or for modules, whose names take the place of layer names."""

    def __init__(self, kind: str, names: tuple[str, ...]) -> None:
        self.names, self.conditions = names, Conditions(names)
        self._rule, self._all = SUBJECT_RULES[kind](len(names)), np.ones(len(names), dtype=bool)

    def advance(self, step: int, timestamp: float, columns: Columns) -> list[Alert]:
        self.conditions.start_step()
        findings = self._rule.check(columns | {"step": np.array(step)})
        return self.conditions.update(findings, self._all, step, timestamp)

    def arrays(self) -> dict[str, Floats]:
        return _memory_of([self._rule], self.conditions)


class RuleEngine:
    """The rules for a fixed list of layers.

    A step has two halves, so that an alert about gradients can come before the update.

    Attributes:
        step: The last one, or -1.
        columns: Those of that step. A column of the results that nothing has filled is NaN.
        scalars: Those of that step, and the latest of each module.
        subjects: The rules for what is not a layer, by their kind of alert.
    """

    def __init__(self, names: tuple[str, ...], settings: Settings) -> None:
        self.names, self.settings, layers = names, settings, len(names)
        self._norm_rules = rules = (
            RobustRules(names, settings)
            if settings.rules == "robust"
            else ClassicRules(layers, settings)
        )
        self._gradient_rules = make_gradient_rules(names, rules)
        self._update_rules = make_update_rules(layers)
        # Once a jump fills half of the window, it also looks like slow change. That is the same
        # event, so it must not alert a second time.
        echo_steps = 0.7 * settings.history_window_size
        self._conditions = Conditions(names, rules.quiet_steps, rules.joins_findings, echo_steps)
        self._unknown: Columns = dict.fromkeys(NUMBERS, np.full(layers, np.nan))
        self.step, self._timestamp = -1, 0.0
        self.columns = self._unknown | {"is_watched": np.ones(layers, dtype=bool)}
        self.scalars: dict[str, float] = {}
        self.subjects: dict[str, SubjectRules] = {}

    @np.errstate(all="ignore")
    def start_from(self, history: Floats) -> None:
        self._norm_rules.start_from(np.where(np.isfinite(history), history, np.nan))

    @np.errstate(all="ignore")
    def advance(self, step: int, timestamp: float, measured: Columns) -> list[Alert]:
        """Return the alerts about a step's gradients, given at least its norms and both masks."""
        columns, is_watched = self._unknown | measured, measured["is_watched"]
        columns["norm"] = norms = np.where(measured["has_gradient"], measured["norm"], 0)
        is_finite = np.isfinite(norms)
        is_usable = is_finite & measured["has_gradient"] & is_watched
        columns["usable_norm"] = np.where(is_usable, norms, np.nan)
        columns["step"] = np.array(step)
        if (loss := self.subjects.get("loss")) and {*loss.conditions.causes_in(0)} - {
            Cause.LOSS_SPIKE
        }:
            columns["is_loss_harmed"] = np.array(True)
        findings = _check(self._gradient_rules, columns)
        if has_any(is_finite) < len(norms):
            columns["anomaly_score"][~is_finite], columns["stability_score"][~is_finite] = 1, 0
        self.step, self._timestamp, self.columns = step, timestamp, columns
        self._conditions.start_step(_GRADIENT_ROWS)
        return self._conditions.update(findings, is_watched, step, timestamp)

    @np.errstate(all="ignore")
    def complete(
        self, measured: Columns, scalars: dict[str, float], subjects: Subjects
    ) -> list[Alert]:
        """Return the alerts about the rest of that step, given the columns that came later."""
        columns, now = self.columns, (self.step, self._timestamp)
        columns.update(measured)
        findings = _check(self._update_rules, columns)
        self._conditions.start_step(_UPDATE_ROWS)
        alerts = self._conditions.update(findings, columns["is_watched"], *now)
        for kind, (names, own_columns) in subjects.items():
            if kind not in self.subjects or self.subjects[kind].names != names:
                self.subjects[kind] = SubjectRules(kind, names)
            alerts += self.subjects[kind].advance(*now, own_columns)
        earlier = {} if "activation" in subjects else self.scalars
        self.scalars = scalars | {
            name: value for name, value in earlier.items() if name.startswith(MODULE_STATISTICS)
        }
        return alerts

    def healths(self) -> Floats:
        """Return each layer's index into HEALTHS. An anomaly alone makes a warning."""
        is_anomalous = self.columns["anomaly_score"] > self.settings.anomaly_threshold
        return np.maximum(self._conditions.healths(), is_anomalous & self.columns["is_watched"])

    def global_health(self, healths: Floats) -> int:
        others = (subject.conditions.healths().max() for subject in self.subjects.values())
        return int(max([healths.max(), *others]))

    def results(self, notes: tuple[str, ...] = (), stories: tuple[str, ...] = ()) -> MonitorResults:
        if self.step < 0:
            return MonitorResults(None, "healthy", {}, notes)
        columns = {name: self.columns[name].tolist() for name in NUMBERS}
        healths, layers = self.healths(), {}
        for index in np.flatnonzero(self.columns["is_watched"]).tolist():
            numbers = {name: column[index] for name, column in columns.items()}
            causes = self._conditions.causes_in(index)
            kinds = tuple(dict.fromkeys(cause.kind for cause in causes))
            advice = " ".join(cause.advice for cause in causes)
            layers[self.names[index]] = LayerHealth(
                health=HEALTHS[int(healths[index])],
                conditions=kinds,
                advice=advice or (_ANOMALY_ADVICE if healths[index] else ""),
                timestamp=self._timestamp,
                is_stable=bool(numbers["stability_score"] > self.settings.stability_threshold),
                is_oscillating="oscillating" in kinds,
                **numbers,
            )
        conditions: dict[str, tuple[str, ...]] = {}
        for kind, subject in self.subjects.items():
            for index in np.flatnonzero(subject.conditions.healths()).tolist():
                name = subject.names[index]
                conditions[name] = (*conditions.get(name, ()), kind)
        health = HEALTHS[self.global_health(healths)]
        return MonitorResults(
            self.step, health, layers, notes, dict(self.scalars), conditions, stories
        )

    def arrays(self) -> dict[str, Floats]:
        """Return the layers' whole state, under the names that it is saved by."""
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
        # Fixed thresholds are those of this run's settings.
        fixed = () if self.settings.enable_adaptive_thresholds else ("rules.lower", "rules.upper")
        for key, array in self._memory().items():
            if key not in fixed:
                array[...] = arrays[key]
        self._norm_rules.windows.restore(arrays["windows"])

    def rearranged(self, names: tuple[str, ...], sources: Sequence[int]) -> "RuleEngine":
        """Return an engine whose layers carry on from those at ``sources``, or afresh for -1."""
        engine = RuleEngine(names, self.settings)
        before, layers = len(self.names), np.array(sources)
        # The robust rules keep two series for each layer, and one for the model.
        series = np.r_[layers, np.where(layers >= 0, before + layers, -1), 2 * before]
        fresh, arrays = engine.arrays(), self.arrays()
        fresh["is_watched"][:] = 0  # A new layer has no results until its first step.
        for key in arrays.keys() - {"clock"}:
            places = layers if arrays[key].shape[-1] == before else series
            arrays[key] = np.where(places >= 0, arrays[key][..., places], fresh[key])
        engine.restore(arrays)
        engine.scalars, engine.subjects = self.scalars, self.subjects
        return engine

    def _memory(self) -> dict[str, Floats]:
        return _memory_of([*self._gradient_rules, *self._update_rules], self._conditions)


def _check(rules: Sequence[Rule], columns: Columns) -> list[Finding]:
    findings = []
    for rule in rules:
        if columns.keys() >= rule.reads:
            findings += rule.check(columns)
    return findings


def _memory_of(rules: Sequence[Rule], conditions: Conditions) -> dict[str, Floats]:
    groups = [(rule.state_prefix, rule.memory) for rule in rules]
    groups.append(("conditions.", conditions.memory))
    return {prefix + key: x for prefix, memory in groups for key, x in memory.items()}
