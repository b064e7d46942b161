"""What a report says first, and the events that it lists."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradkeel.monitor._results import DRAWN_FIELDS, FIELDS, Alert
from gradkeel.monitor._stories import Story, is_of_weights, stories
from gradkeel.monitor.summary.overview import Overview

# How many of the worst events a summary tells.
_TOLD_STORIES = 5


class Verdict(NamedTuple):
    health: str  # or "unknown"
    headline: str
    extent: str
    stories: list[Story]  # the worst first

    @property
    def first(self) -> Alert | None:
        """The alert to start with."""
        return self.stories[0].origin if self.stories else None

    @property
    def told(self) -> list[Story]:
        """The few events to show, the worst first. Each kind of event gets a place first."""
        firsts: dict[str, int] = {}
        for place, story in enumerate(self.stories):
            firsts.setdefault(story.worst.kind, place)
        places = list(dict.fromkeys([*firsts.values(), *range(len(self.stories))]))
        return [self.stories[place] for place in sorted(places[:_TOLD_STORIES])]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_parameters(run: Overview) -> str:
    """Return a count such as "12 trainable parameter tensors (76 frozen)"."""
    if not run.step_count:  # Only a step shows which parameters are frozen.
        return counted(len(run.names), "parameter tensor")
    ever, last = int(run.ever_trainable().sum()), int(run.trainable_at_last_step().sum())
    details = [f"{last:,} still trainable at the last step"] if last < ever else []
    if frozen := len(run.names) - ever:
        details.append(f"{frozen:,} frozen{' throughout' if details else ''}")
    text = counted(ever, "trainable parameter tensor")
    return f"{text} ({', '.join(details)})" if details else text


def events(alerts: list[Alert]) -> list[Alert]:
    """Merge the alerts of one kind at one step into the most severe of them."""
    joined = []
    in_order = sorted(
        alerts, key=lambda x: (x.step, x.kind, x.severity != "critical", not is_of_weights(x))
    )
    for _, group in itertools.groupby(in_order, lambda alert: (alert.step, alert.kind)):
        first, *others = group
        layers = first.layers + tuple(name for alert in others for name in alert.layers)
        joined.append(replace(first, layers=tuple(dict.fromkeys(layers))) if others else first)
    return joined


def judge(run: Overview, alerts: list[Alert], is_complete: bool) -> Verdict:
    extent, told = describe_parameters(run), stories(alerts)
    gravest = told[0].worst.severity if told else None
    if not run.step_count:
        return Verdict(gravest or "unknown", "No steps have been recorded", extent, told)
    ranges, _, high = run.bins()
    extent += (
        f", {counted(run.step_count, 'step')} "
        f"from {ranges[0, 0]:,} to {ranges[-1, 1]:,}, {counted(len(alerts), 'alert')}"
    )
    healths = run.last_values[FIELDS.index("health")]
    # A condition can be active with no alert in this log, if the alert was lost or came earlier.
    for level, health in ((2, "critical"), (1, "warning")):
        count = int(np.count_nonzero(healths == level))
        if (count or run.last_scalars.get("global_health") == level) and (alerts or level == 2):
            where = counted(count, "parameter tensor") if count else "the loss or the activations"
            headline = f"{health.capitalize()} in {where} at the last step"
            headline += "" if is_complete else " of an incomplete log"
            return Verdict(health, headline, extent, told)
    if not is_complete:
        headline = f"Incomplete log, with {counted(len(alerts), 'alert')} in what remains"
        return Verdict(gravest or "warning", headline, extent, told)
    if alerts:
        # Calm is not recovery: a run that has stopped learning can be calm too.
        headline = f"{counted(len(alerts), 'alert')} during the run, none active at the last step"
        return Verdict("warning", headline, extent, told)
    if np.isinf(high[:, DRAWN_FIELDS.index("norm")]).any():
        return Verdict("warning", "Earlier gradients held NaN or inf", extent, told)
    return Verdict("healthy", "Healthy: no alerts", extent, told)
