"""NormTracker: from rows of norms to alerts and health."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from gradkeel._errors import reading_saved_data
from gradkeel.monitor import _saved_state
from gradkeel.monitor._causes import Cause
from gradkeel.monitor._classic import ClassicRules
from gradkeel.monitor._conditions import Conditions
from gradkeel.monitor._results import HEALTHS, Alert, LayerHealth, MonitorResults
from gradkeel.monitor._robust import RobustRules
from gradkeel.monitor._rules import Finding, Mask, Rules, has_any
from gradkeel.monitor._settings import Settings
from gradkeel.monitor._windows import Floats

NO_FLOW_STEPS = 10
ELEMENT_FIELDS = ("mean", "std", "min", "max", "zero_fraction", "entropy")
_ASSESSED_FIELDS = (
    "vanishing_threshold",
    "exploding_threshold",
    "z_score",
    "anomaly_score",
    "stability_score",
    "trend",
)
_FIELDS = ("norm", "velocity", "acceleration", *ELEMENT_FIELDS, *_ASSESSED_FIELDS)
_THRESHOLD_KEYS = "rules.lower", "rules.upper"
_ANOMALY_ADVICE = "This norm is unusual for the layer. Nothing need be done unless it recurs."


class NormTracker:
    """The monitor's rules alone, for gradient norms from anywhere.

    Args:
        names: One for each layer.
        rules: ``"robust"``, which is free of scale, or ``"classic"``.
        history: Norms of an earlier run to start the thresholds from, with a row for each step.
        enable_adaptive_thresholds: Off, the next two hold for all layers and steps.
        vanishing_threshold: The fixed lower limit of a norm; the classic rules start from it.
        exploding_threshold: Likewise, the upper limit.
        stability_threshold: ``is_stable`` means a stability score above this.
        anomaly_threshold: An anomaly score above this makes a layer's health a warning.
        history_window_size: How many steps the thresholds go by.

    Example:
        >>> tracker = NormTracker(["a", "b"])
        >>> [alert for _ in range(50) for alert in tracker.update([1.0, 0.01])]
        []
        >>> print(*tracker.update([1.0, 0.2]))
        step 50: exploding in b: the norm jumped to 0.2, past its limit of 0.05
    """

    __module__ = "gradkeel"

    def __init__(
        self,
        names: Sequence[str],
        *,
        rules: Literal["robust", "classic"] = "robust",
        history: ArrayLike | None = None,
        enable_adaptive_thresholds: bool = True,
        vanishing_threshold: float = 1e-6,
        exploding_threshold: float = 10.0,
        stability_threshold: float = 0.8,
        anomaly_threshold: float = 0.7,
        history_window_size: int = 100,
    ) -> None:
        self.names = _check_names(names)
        self._settings = settings = Settings(
            rules,
            enable_adaptive_thresholds,
            vanishing_threshold,
            exploding_threshold,
            stability_threshold,
            anomaly_threshold,
            history_window_size,
        )
        layers = len(self.names)
        self._rules: Rules = (
            RobustRules(self.names, settings)
            if rules == "robust"
            else ClassicRules(layers, settings)
        )
        self._conditions = Conditions(self.names, self._rules, history_window_size)
        self._fields = {name: np.full(layers, np.nan) for name in _FIELDS}
        self._memory = {
            "clock": np.array([-1.0, 0.0]),  # the last step, and its time
            "is_watched": np.ones(layers),
            "idle_steps": np.zeros(layers),
            "last_norm": np.full(layers, np.nan),
            "last_velocity": np.full(layers, np.nan),
        }
        if history is not None:
            rows = self._to_norms(history, "history", dimensions=2)
            with np.errstate(all="ignore"):
                self._rules.start_from(np.where(np.isfinite(rows), rows, np.nan))

    def update(self, norms: ArrayLike) -> list[Alert]:
        """Take one step's norms, in the order of ``names``. Return the alerts that start with it.

        None stands for a layer that has no gradient.
        """
        row = self._to_norms(norms, "norms", dimensions=1)
        has_gradient = np.ones(len(row), dtype=bool)
        if np.isnan(row).any() and isinstance(norms, Sequence | np.ndarray):
            has_gradient[:] = [norm is not None for norm in norms]
        return self._advance(int(self._memory["clock"][0]) + 1, time.time(), row, has_gradient)

    def results(self) -> MonitorResults:
        """Return every layer's figures and health at the last step."""
        step, timestamp = self._memory["clock"].tolist()
        if step < 0:
            return MonitorResults(None, "healthy", {})
        columns = {name: values.tolist() for name, values in self._fields.items()}
        healths = self._healths()
        layers = {}
        for index in np.flatnonzero(self._memory["is_watched"]).tolist():
            fields = {name: column[index] for name, column in columns.items()}
            causes = self._conditions.causes_in(index)
            kinds = tuple(dict.fromkeys(cause.kind for cause in causes))
            advice = " ".join(cause.advice for cause in causes)
            layers[self.names[index]] = LayerHealth(
                health=HEALTHS[healths[index]],
                conditions=kinds,
                advice=advice or (_ANOMALY_ADVICE if healths[index] else ""),
                timestamp=timestamp,
                is_stable=bool(fields["stability_score"] > self._settings.stability_threshold),
                is_oscillating="oscillating" in kinds,
                **fields,
            )
        return MonitorResults(int(step), HEALTHS[healths.max()], layers)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in a form that ``torch.load(weights_only=True)`` accepts."""
        return _saved_state.pack(self.names, self._settings, self._arrays())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from ``state_dict()`` of the same layers, rules and window size.

        Raises:
            FormatError: The state does not fit. Nothing was changed.
        """
        self._restore(self._check_state(state))

    @reading_saved_data(is_unchecked=True)
    def _check_state(self, state: Mapping[str, Any]) -> dict[str, Floats]:
        return _saved_state.unpack(state, self.names, self._settings, self._arrays())

    def _restore(self, saved: Mapping[str, Floats]) -> None:
        for key, array in self._arrays().items():
            is_fixed = key in _THRESHOLD_KEYS and not self._settings.enable_adaptive_thresholds
            if not is_fixed:
                array[...] = saved[key]
        self._rules.windows.restore(saved["windows"])

    def _blank(self, names: Sequence[str]) -> NormTracker:
        return NormTracker(names, **dataclasses.asdict(self._settings))

    def _rearranged(self, names: Sequence[str], sources: Sequence[int]) -> NormTracker:
        """Return a tracker whose layers carry on from those at ``sources``, or afresh for -1."""
        tracker, before, now = self._blank(names), len(self.names), len(names)
        tracker._memory["is_watched"][:] = 0  # A new layer has no results until its first step.
        new = np.flatnonzero(np.array(sources) >= 0)
        old = np.array(sources)[new]
        arrays = tracker._arrays()
        for key, values in self._arrays().items():
            if key == "clock":
                arrays[key][:] = values
            elif values.shape[-1] == before:
                arrays[key][..., new] = values[..., old]
            else:  # The robust rules keep two series for each layer, and one for the model.
                arrays[key][..., np.r_[new, now + new, -1]] = values[
                    ..., np.r_[old, before + old, -1]
                ]
        tracker._restore(arrays)
        return tracker

    def _arrays(self) -> dict[str, Floats]:
        groups = {
            "": self._memory,
            "fields.": self._fields,
            "rules.": self._rules.memory,
            "conditions.": self._conditions.memory,
        }
        arrays = {prefix + key: x for prefix, group in groups.items() for key, x in group.items()}
        return arrays | {"windows": self._rules.windows.values()}

    @np.errstate(all="ignore")
    def _advance(
        self,
        step: int,
        timestamp: float,
        norms: Floats,
        has_gradient: Mask,
        is_watched: Mask | bool = True,
        element_fields: Mapping[str, Floats] | None = None,
        other_findings: Sequence[Finding] = (),
    ) -> list[Alert]:
        memory, fields = self._memory, self._fields
        memory["clock"][:] = step, timestamp
        memory["is_watched"][:] = is_watched
        norms = np.where(has_gradient, norms, 0)
        usable = np.where(np.isfinite(norms) & has_gradient & is_watched, norms, np.nan)
        is_all_usable = has_any(usable > 0) == len(norms)
        assessment = self._rules.assess(usable)
        for name in _ASSESSED_FIELDS:
            fields[name][:] = getattr(assessment, name)
        for name, values in (element_fields or {}).items():
            fields[name][:] = values
        fields["norm"][:] = norms
        self._take_differences(usable)
        findings = [*assessment.findings, *other_findings]
        if is_all_usable:
            memory["idle_steps"].fill(0)
        else:
            findings[:0] = self._assess_unusable(norms, has_gradient, is_watched)
        return self._conditions.update(findings, is_watched, step, timestamp)

    def _assess_unusable(
        self, norms: Floats, has_gradient: Mask, is_watched: Mask | bool
    ) -> list[Finding]:
        is_nonfinite, idle = ~np.isfinite(norms), self._memory["idle_steps"]
        self._fields["anomaly_score"][is_nonfinite] = 1
        self._fields["stability_score"][is_nonfinite] = 0
        idle += 1
        idle *= (norms == 0) & is_watched
        is_idle = idle >= NO_FLOW_STEPS
        return [
            Finding(Cause.NONFINITE, is_nonfinite, norms, None),
            Finding(Cause.NO_GRADIENT, is_idle & ~has_gradient, idle, NO_FLOW_STEPS),
            Finding(Cause.ZERO_GRADIENT, is_idle & has_gradient, idle, NO_FLOW_STEPS),
        ]

    def _take_differences(self, norms: Floats) -> None:
        """Differences pass over steps that had no usable norm, and are 0 until there is one."""
        memory = self._memory
        velocity = norms - memory["last_norm"]
        acceleration = velocity - memory["last_velocity"]
        if has_any(np.isnan(acceleration)):
            has_norm = ~np.isnan(norms)
            np.copyto(memory["last_norm"], norms, where=has_norm)
            np.copyto(memory["last_velocity"], velocity, where=has_norm)
            velocity, acceleration = (np.where(np.isnan(x), 0, x) for x in (velocity, acceleration))
        else:
            memory["last_norm"][:], memory["last_velocity"][:] = norms, velocity
        self._fields["velocity"][:], self._fields["acceleration"][:] = velocity, acceleration

    def _healths(self) -> np.ndarray:
        """Return each layer's index into HEALTHS."""
        is_anomalous = self._fields["anomaly_score"] > self._settings.anomaly_threshold
        is_anomalous &= self._memory["is_watched"] > 0
        healths: np.ndarray = np.maximum(self._conditions.healths(), is_anomalous)
        return healths

    def _to_norms(self, given: Any, name: str, dimensions: int) -> Floats:
        if isinstance(given, torch.Tensor):
            given = given.detach().to("cpu", torch.float64).numpy()
        elif dimensions == 1 and isinstance(given, Sequence) and any(map(torch.is_tensor, given)):
            given = [norm.item() if torch.is_tensor(norm) else norm for norm in given]
        try:
            norms = np.array(given, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be an array of numbers: {error}") from None
        if norms.ndim != dimensions or norms.shape[-1] != len(self.names):
            wanted = f"({'steps, ' * (dimensions - 1)}{len(self.names)}{',' * (2 - dimensions)})"
            raise ValueError(f"{name} must have shape {wanted}, as names does; got {norms.shape}")
        if ((norms < 0) & np.isfinite(norms)).any():
            raise ValueError(f"{name} cannot be negative; got {np.nanmin(norms)}")
        return norms


def _check_names(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"names must be a list of names, not one: pass [{names!r}]")
    checked = tuple(map(str, names))
    if not checked:
        raise ValueError("there are no layers to track")
    if len(set(checked)) < len(checked):
        repeated = next(name for index, name in enumerate(checked) if name in checked[:index])
        raise ValueError(f"names must differ, but {repeated!r} is there twice")
    return checked
