"""What a report says first, and the events that it lists."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradkeel.monitor._results import FIELDS, Alert
from gradkeel.monitor.summary.overview import Overview

_STEPS_OF_ONE_EVENT = 30


class Verdict(NamedTuple):
    health: str  # or "unknown"
    headline: str
    extent: str
    # The earliest of the gravest alerts: later ones are often its consequences.
    first: Alert | None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def events(alerts: list[Alert]) -> list[Alert]:
    """Return the alerts, with those of one kind at one step as one."""
    joined = []
    in_order = sorted(alerts, key=lambda alert: (alert.step, alert.kind))
    for _, group in itertools.groupby(in_order, lambda alert: (alert.step, alert.kind)):
        first, *others = group
        layers = first.layers + tuple(name for alert in others for name in alert.layers)
        joined.append(replace(first, layers=layers) if others else first)
    return joined


def judge(run: Overview, alerts: list[Alert], is_complete: bool) -> Verdict:
    extent, first = counted(len(run.names), "layer"), _first_cause(alerts)
    if not run.step_count:
        return Verdict(
            first.severity if first else "unknown", "No steps have been recorded", extent, first
        )
    ranges, _, high = run.bins()
    extent += (
        f", {counted(run.step_count, 'step')} "
        f"from {ranges[0, 0]:,} to {ranges[-1, 1]:,}, {counted(len(alerts), 'alert')}"
    )
    healths = run.last_values[FIELDS.index("health")]
    # A condition can hold without an alert here: that may be lost, or be in an earlier log.
    for level, health in ((2, "critical"), (1, "warning")):
        if (count := np.count_nonzero(healths == level)) and (alerts or level == 2):
            headline = f"{health.capitalize()} in {counted(int(count), 'layer')} at the last step"
            headline += "" if is_complete else " of an incomplete log"
            return Verdict(health, headline, extent, first)
    if not is_complete:
        headline = f"Incomplete log, with {counted(len(alerts), 'alert')} in what remains"
        return Verdict(first.severity if first else "warning", headline, extent, first)
    if alerts:
        headline = f"Healthy now, after {counted(len(alerts), 'alert')}"
        return Verdict("warning", headline, extent, first)
    if np.isinf(high[:, FIELDS.index("norm")]).any():
        return Verdict("warning", "Earlier gradients held NaN or inf", extent, None)
    return Verdict("healthy", "Healthy: no alerts", extent, None)


def _first_cause(alerts: list[Alert]) -> Alert | None:
    if not alerts:
        return None
    worst = max(alerts, key=lambda alert: (alert.severity == "critical", len(alert.layers) > 2))
    leading_up = (alert for alert in alerts if alert.step >= worst.step - _STEPS_OF_ONE_EVENT)
    return next(alert for alert in leading_up if alert.severity == worst.severity)
