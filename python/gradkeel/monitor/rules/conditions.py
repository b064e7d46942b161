"""Tracks which conditions are active in which layers, and decides when to alert."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradkeel.monitor._arrays import Floats, Mask, has_any
from gradkeel.monitor._causes import Cause
from gradkeel.monitor._results import HEALTHS, Alert
from gradkeel.monitor.rules.base import Finding

_CAUSES = list(Cause)
NO_CAUSE = -1
_HEALTH_OF_CAUSE = np.array([*(HEALTHS.index(cause.severity) for cause in Cause), 0])
# Slow causes have tracks of their own, or a lasting condition would hide a sudden one of its kind.
TRACKS = tuple(dict.fromkeys(cause.track for cause in Cause))
_ROWS = {track: row for row, track in enumerate(TRACKS)}
_NORM_KINDS = ("exploding", "vanishing", "oscillating")
# One mistake causes these in all their layers.
_SHARED_KINDS = ("uncleared", "stalled", "large_update", "activation", "replicas")
_SHARED_CAUSES = (
    Cause.DISCARDED,
    Cause.DISCARDED_AFTER_LOOK,
    Cause.IDLE_EXPERT,
    Cause.NONFINITE_WEIGHTS,
)
_MAX_SEPARATE_ALERTS = 15


class Conditions:
    """The active conditions of some layers, of some modules, or of the loss.

    Args:
        names: The names of the layers or modules, or just "loss".
        quiet_steps: A condition must be absent for this many steps before it can alert again.
        joins_norms: Whether findings about the norms of many layers at once make one alert.
        echo_steps: For this many steps after a spike or a drop, slow change in the same direction
            gives no alert.
    """

    def __init__(
        self,
        names: Sequence[str],
        quiet_steps: int = 10,
        joins_norms: bool = True,
        echo_steps: float = 0,
    ) -> None:
        self._names, self._joins_norms = names, joins_norms
        self._quiet_steps, self._echo_steps = quiet_steps, echo_steps
        shape = len(TRACKS), len(names)
        self.memory = {
            "cause": np.full(shape, float(NO_CAUSE)),
            "steps_away": np.full(shape, np.inf),
        }

    def start_step(self, rows: Any = slice(None)) -> None:
        """End the conditions on these tracks, until ``update`` is told that they still hold."""
        self.memory["cause"][rows] = NO_CAUSE
        self.memory["steps_away"][rows] += 1

    def update(
        self, findings: Sequence[Finding], is_watched: Mask, step: int, timestamp: float
    ) -> list[Alert]:
        """Return an alert for each condition that starts at this step.

        Where findings of one track overlap, the first gives the cause. A critical finding
        suppresses any warning of its kind that comes later in ``findings``.
        """
        causes, steps_away = self.memory["cause"], self.memory["steps_away"]
        news: dict[tuple[str, Cause | None], dict[int, Finding]] = defaultdict(dict)
        is_critical: dict[str, Mask] = {}
        for finding in findings:
            if not has_any(finding.holds):
                continue
            cause = finding.cause
            kind, track = cause.kind, _ROWS[cause.track]
            holds = finding.holds & is_watched & (causes[track] == NO_CAUSE)
            is_new = holds & (steps_away[track] > self._quiet_steps)
            steps_away[track, holds] = 0
            if cause.track.startswith("slow_"):
                is_new &= steps_away[_ROWS[kind]] > self._echo_steps
            elif cause.severity == "critical":
                is_critical[kind] = holds | is_critical.get(kind, False)
            elif kind in is_critical:
                holds &= ~is_critical[kind]
            causes[track, holds] = _CAUSES.index(cause)
            if layers := np.flatnonzero(is_new & holds).tolist():
                is_shared = kind in _SHARED_KINDS or cause in _SHARED_CAUSES
                news[kind, cause if is_shared else None].update(dict.fromkeys(layers, finding))
        watched = int(np.count_nonzero(is_watched)) if news else 0
        return [
            self._alert(found, layers, step, timestamp)
            for (kind, shared), found in news.items()
            for layers in (
                [sorted(found)] if shared else self._events(kind, sorted(found), watched)
            )
        ]

    def causes_in(self, layer: int) -> list[Cause]:
        return [_CAUSES[int(x)] for x in self.memory["cause"][:, layer].tolist() if x != NO_CAUSE]

    def healths(self) -> Floats:
        """Return each layer's index into HEALTHS."""
        if (causes := self.memory["cause"]).max() == NO_CAUSE:
            return np.zeros(len(self._names))
        healths: Floats = _HEALTH_OF_CAUSE[causes.astype(int)].max(axis=0).astype(float)
        return healths

    def _events(self, kind: str, layers: list[int], watched: int) -> Iterator[list[int]]:
        """Yield the layers one by one, or all together if this is an event across the model."""
        count = len(layers)
        is_widespread = count == watched >= 3 or count >= max(5, watched / 2)
        is_widespread |= kind == "exploding" and count >= 3  # One bad batch hits a whole module.
        may_join = self._joins_norms or kind not in _NORM_KINDS
        if may_join and (is_widespread or count > _MAX_SEPARATE_ALERTS):
            yield layers
        else:
            yield from ([layer] for layer in layers)

    def _alert(
        self, found: dict[int, Finding], layers: list[int], step: int, timestamp: float
    ) -> Alert:
        def blame(layer: int) -> tuple[bool, float]:
            finding = found[layer]
            is_critical = finding.cause.severity == "critical"
            if finding.blame is not None:
                return is_critical, finding.blame[layer]
            threshold = _at(finding.threshold, layer)
            return is_critical, abs(np.log(finding.value[layer] / threshold)) if threshold else 0

        finding = found[layer := max(layers, key=blame)]
        cause, name, value = finding.cause, self._names[layer], float(finding.value[layer])
        threshold, usual = _at(finding.threshold, layer), _at(finding.usual, layer)
        size = value / usual if usual and usual > 0 else math.nan
        words = {key: _at(detail, layer) for key, detail in finding.details.items()}
        words |= {"value": value, "threshold": threshold, "usual": usual, "size": size}
        names_all = len(layers) > 1 and cause.kind not in ("activation", "replicas")
        return Alert(
            kind=cause.kind,
            layer=name,
            step=step,
            value=value,
            threshold=None if threshold is None else float(threshold),
            layers=tuple(self._names[index] for index in layers),
            message=cause.evidence.format_map(words),
            advice=cause.advice,
            timestamp=timestamp,
            severity=cause.severity,
            size=float(size) if math.isfinite(size) else None,
            since=int(words["since"]) if "since" in words else None,
            headline=cause.headline.format(
                place=f"{len(layers):,} parameter tensors" if names_all else name, **words
            ),
        )


def rows_of(*tracks: str) -> Mask:
    return np.isin(TRACKS, tracks)


def _at(values: Any, layer: int) -> Any:
    return values.item(layer) if isinstance(values, np.ndarray) else values
