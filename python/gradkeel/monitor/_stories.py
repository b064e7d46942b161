"""Groups alerts into events, describes each event in order, and ranks the events by harm."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gradkeel._text import printable
from gradkeel.monitor._causes import KINDS
from gradkeel.monitor._results import Alert

_STEPS_OF_ONE_EVENT = 30
# A build-up can take hundreds of steps to do harm, which then shows as one of _CONSEQUENCES.
_BUILD_UPS = frozenset({"activation", "large_update", "uncleared"})
_CONSEQUENCES = frozenset({"activation", "exploding", "loss", "nonfinite"})
# Large updates also kill units, and then no gradient flows.
_DEATHS = frozenset({"dead_units", "no_flow", "vanishing"})
_STEPS_OF_A_BUILD_UP = 300
_MAX_CLAUSES = 6


class Story(NamedTuple):
    """The alerts of one event, in the order in which their conditions began."""

    alerts: list[Alert]

    @property
    def worst(self) -> Alert:
        return max(self.alerts, key=_harm)

    @property
    def origin(self) -> Alert:
        """The alert to start with: later ones are often its consequences."""
        worst = self.worst
        if worst.kind in _DEATHS and (cause := next(filter(_is_deadly, self.alerts), None)):
            return cause
        if worst.kind not in _CONSEQUENCES:
            return next(alert for alert in self.alerts if _harm(alert)[:2] == _harm(worst)[:2])
        leading_up = (x for x in self.alerts if _builds_up(x) or x.kind in _CONSEQUENCES)
        return next(x for x in leading_up if _builds_up(x) or x.severity == worst.severity)

    def __str__(self) -> str:
        firsts: dict[tuple[object, ...], Alert] = {}
        for alert in self.alerts:
            key = alert.kind, alert.since is None, math.isfinite(alert.value), is_of_weights(alert)
            firsts.setdefault(key, alert)
        kept = sorted(firsts.values(), key=_harm)[-_MAX_CLAUSES:]
        return printable("; ".join(_clause(alert) for alert in firsts.values() if alert in kept))


def stories(alerts: Iterable[Alert]) -> list[Story]:
    """Return the events, the worst first. Equally bad events are in the order of their steps."""
    events: list[list[Alert]] = []
    last_step = build_up_end = -math.inf
    event: list[Alert] = []
    building = event
    for alert in sorted(alerts, key=lambda alert: alert.step):
        is_death = alert.kind in _DEATHS and any(map(_is_deadly, building))
        if (is_death or alert.kind in _CONSEQUENCES) and alert.step <= build_up_end:
            event = building
        elif alert.step > last_step + _STEPS_OF_ONE_EVENT or (
            alert.step > last_step + 1 and _is_contained(event) and not _is_contained([alert])
        ):
            events.append(event := [])
        event.append(alert)
        last_step = alert.step
        if _builds_up(alert):
            length = max(_STEPS_OF_A_BUILD_UP, 3 * (alert.step - _start(alert)))
            building, build_up_end = event, max(build_up_end, alert.step + length)
    told = (
        Story(sorted(event, key=lambda x: (_start(x), not is_of_weights(x)))) for event in events
    )
    return sorted(told, key=_harm_of_story, reverse=True)


def _is_contained(event: list[Alert]) -> bool:
    """Whether only the loss's value was NaN or inf, as when all labels of a batch are ignored.

    The gradients and weights stayed finite, so it does not explain anything that comes later.
    """
    return all(alert.kind == "loss" and not math.isfinite(alert.value) for alert in event)


def _harm_of_story(story: Story) -> tuple[bool, int, bool, float]:
    harm = _harm(story.worst)
    return (harm[0], 0, False, 0) if _is_contained(story.alerts) else harm


def _start(alert: Alert) -> int:
    return alert.step if alert.since is None else alert.since


def is_of_weights(alert: Alert) -> bool:
    """Whether an alert is about NaN or inf in the weights, as opposed to the gradients.

    If both alert at the same step, the weights went bad first. A saved alert does not record its
    cause, and the logs of other releases word it differently, so only its first words are used.
    """
    return alert.kind == "nonfinite" and alert.message.startswith("the weights ")


def _is_deadly(alert: Alert) -> bool:
    return alert.kind == "large_update"


def _builds_up(alert: Alert) -> bool:
    return alert.kind in _BUILD_UPS or (alert.kind == "exploding" and alert.since is not None)


def _harm(alert: Alert) -> tuple[bool, int, bool, float]:
    kind = KINDS.get(alert.kind if math.isfinite(alert.value) else "nonfinite")
    # A loss that spikes and recovers has done no more harm than a gradient that does.
    if alert.kind == "loss" and alert.severity != "critical":
        kind = KINDS["exploding"]
    departure = abs(math.log(alert.size)) if alert.size and alert.size > 0 else 0
    return alert.severity == "critical", kind.harm if kind else 0, len(alert.layers) > 2, departure


def _clause(alert: Alert) -> str:
    headline = alert.headline or f"{alert.kind} in {alert.layer}"  # An earlier release's has none.
    return f"{headline} {'at' if alert.since is None else 'from'} step {_start(alert):,}"
