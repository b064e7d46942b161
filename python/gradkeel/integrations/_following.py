"""Forwarding a monitor's steps to TensorBoard, Weights & Biases and the trainers' loggers."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradkeel._arguments import check_count
from gradkeel.monitor import (
    MODULE_STATISTICS,
    TENSORBOARD_TAGS,
    Alert,
    GradientMonitor,
    RunLog,
    Step,
    play_back,
    watcher_of,
)

Listener = Callable[[Step], None]


class Followable:
    """The base of the MonitorCallbacks, which accept listeners before their monitor exists.

    A callback creates its monitor when training begins. It also keeps a digest of the steps for the
    trainer's own logging.
    """

    def __init__(self) -> None:
        self._listeners: list[Listener] = []

    def _begin_digest(self, monitor: GradientMonitor, number: int | None = None) -> "Digest":
        """Return a digest that collects this monitor's steps.

        ``number`` is None for the first monitor. Only that monitor's steps go to the listeners.
        """
        digest = Digest("gradkeel" if number is None else f"gradkeel/{number}")
        listeners = watcher_of(monitor).outputs.listeners
        listeners += [digest.add, self._tell_listeners] if number is None else [digest.add]
        return digest

    def _tell_listeners(self, step: Step) -> None:
        for listener in self._listeners:
            listener(step)


def follow(source: Any, write: Callable[[Step, dict[str, float]], None], every: int) -> None:
    """Call ``write(step, values_by_tag)`` once in ``every`` steps, and for each with an alert."""
    check_count("every", every, 1)
    seen = itertools.count()

    def listen(step: Step) -> None:
        is_due = next(seen) % every == 0 or bool(step.alerts)
        values = _of_layers(step) if is_due else {}
        # Module statistics are sampled on their own schedule, so write them whenever they come.
        for name, value in step.scalars.items():
            if is_due or name.startswith(MODULE_STATISTICS):
                values[name if "/" in name else f"monitor/{name}"] = value
        if values:
            write(step, values)

    if isinstance(source, RunLog):
        for step in play_back(source):
            listen(step)
    elif isinstance(source, GradientMonitor):
        watcher_of(source).outputs.listeners.append(listen)
    elif isinstance(source, Followable):
        source._listeners.append(listen)
    else:
        hint = ". A callback has no monitor until training begins, so pass the callback itself"
        raise TypeError(
            "monitor must be a GradientMonitor, a MonitorCallback or a RunLog; got "
            f"{type(source).__name__}{hint if source is None else ''}"
        )


def _of_layers(step: Step) -> dict[str, float]:
    healths = step.columns["health"].tolist()
    return {
        f"{tag}/{name}": value
        for column, tag in TENSORBOARD_TAGS.items()
        for name, value, health in zip(
            step.names, step.columns[column].tolist(), healths, strict=True
        )
        if not math.isnan(health if column == "norm" else value)
    }


def alerts_in_words(alerts: Iterable[Alert]) -> str:
    return "\n".join(f"{alert}\n{alert.advice}" for alert in alerts)


class Digest:
    """The main statistics, and the alerts, of the steps since a trainer last logged.

    Attributes:
        alerts: The alerts that ``take`` has not returned yet.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.alerts: list[Alert] = []
        self._last: Step | None = None
        self._worst_health = 0.0

    def add(self, step: Step) -> None:
        self._last = step
        self._worst_health = max(self._worst_health, step.scalars["global_health"])
        self.alerts += step.alerts

    def take(self) -> tuple[dict[str, float], str]:
        """Return the values by tag and the text of the alerts, and reset the digest."""
        if self._last is None:
            return {}, ""
        scalars, ratios = self._last.scalars, self._last.columns["update_ratio"]
        values = {"health": self._worst_health, "alerts": len(self.alerts)}
        values |= {x: scalars[x] for x in ("global_norm", "global_clip_factor") if x in scalars}
        if len(ratios := ratios[np.isfinite(ratios)]):
            values["median_update_ratio"] = float(np.median(ratios))
            values["max_update_ratio"] = float(ratios.max())
        for statistic in MODULE_STATISTICS:
            if found := [x for name, x in scalars.items() if name.startswith(f"{statistic}/")]:
                values[f"max_{statistic}"] = max(found)
        for alert in self.alerts:
            key = f"alerts/{alert.kind}"
            values[key] = values.get(key, 0) + 1
        text = alerts_in_words(self.alerts)
        self.alerts, self._last, self._worst_health = [], None, 0.0
        return {f"{self.prefix}/{name}": value for name, value in values.items()}, text
