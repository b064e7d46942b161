"""Which conditions hold in which layers, and when one is news."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradkeel.monitor._arrays import Floats, Mask, has_any
from gradkeel.monitor._causes import KINDS, SLOW_CAUSES, Cause
from gradkeel.monitor._results import HEALTHS, Alert
from gradkeel.monitor.rules.base import Finding, NormRules

_CAUSES = list(Cause)
NO_CAUSE = -1
# A layer has one condition at a time on each track, and a track has one kind. Slow causes have
# tracks of their own, or a lasting condition would hide a sudden one of its kind.
TRACKS = {kind: kind for kind in KINDS} | {
    f"slow_{x.kind}": x.kind for x in Cause if x in SLOW_CAUSES
}
_ROWS = {track: row for row, track in enumerate(TRACKS)}
_HEALTH_OF_TRACK = np.array([[HEALTHS.index(KINDS[kind].severity)] for kind in TRACKS.values()])
_NORM_KINDS = ("exploding", "vanishing", "oscillating")
_MAX_SEPARATE_ALERTS = 15


class Conditions:
    def __init__(self, names: Sequence[str], rules: NormRules, window: int) -> None:
        # A jump shows as slow change once it fills half of the window, which is no more news.
        self._echo_steps = 0.7 * window
        self._names, self._rules = names, rules
        shape = len(TRACKS), len(names)
        self.memory = {
            "cause": np.full(shape, float(NO_CAUSE)),
            "steps_away": np.full(shape, np.inf),
        }

    def update(
        self, findings: Sequence[Finding], is_watched: Mask, step: int, timestamp: float
    ) -> list[Alert]:
        """Return an alert for each condition that starts at this step.

        Where findings of one track overlap, the first gives the cause.
        """
        causes, steps_away = self.memory["cause"], self.memory["steps_away"]
        causes.fill(NO_CAUSE)
        steps_away += 1
        news: dict[str, dict[int, Finding]] = {}
        for finding in findings:
            if not has_any(finding.holds):
                continue
            kind, is_slow = finding.cause.kind, finding.cause in SLOW_CAUSES
            track = _ROWS[f"slow_{kind}" if is_slow else kind]
            holds = finding.holds & is_watched & (causes[track] == NO_CAUSE)
            is_new = holds & (steps_away[track] > self._rules.quiet_steps)
            if is_slow:
                is_new &= steps_away[_ROWS[kind]] > self._echo_steps
            causes[track, holds] = _CAUSES.index(finding.cause)
            steps_away[track, holds] = 0
            if layers := np.flatnonzero(is_new).tolist():
                news.setdefault(kind, {}).update(dict.fromkeys(layers, finding))
        return [
            self._alert(found, layers, step, timestamp)
            for kind, found in news.items()
            for layers in self._events(kind, sorted(found), int(np.count_nonzero(is_watched)))
        ]

    def causes_in(self, layer: int) -> list[Cause]:
        return [_CAUSES[int(x)] for x in self.memory["cause"][:, layer].tolist() if x != NO_CAUSE]

    def healths(self, is_anomalous: Mask) -> Floats:
        """Return each layer's index into HEALTHS. An anomaly alone makes a warning."""
        healths = is_anomalous.astype(float)
        if has_any(holds := self.memory["cause"] != NO_CAUSE):
            healths = np.maximum(healths, np.where(holds, _HEALTH_OF_TRACK, 0).max(axis=0))
        return healths

    def _events(self, kind: str, layers: list[int], watched: int) -> Iterator[list[int]]:
        """Yield the layers one by one, or all together if this is an event across the model."""
        count = len(layers)
        is_widespread = count == watched >= 3 or count >= max(5, watched / 2)
        is_widespread |= kind == "exploding" and count >= 3  # One bad batch hits a whole module.
        may_join = self._rules.joins_findings or kind not in _NORM_KINDS
        if may_join and (is_widespread or count > _MAX_SEPARATE_ALERTS):
            yield layers
        else:
            yield from ([layer] for layer in layers)

    def _alert(
        self, found: dict[int, Finding], layers: list[int], step: int, timestamp: float
    ) -> Alert:
        def evidence(layer: int) -> tuple[float, float | None]:
            _, _, value, threshold = found[layer]
            if isinstance(threshold, np.ndarray):
                threshold = threshold[layer]
            return float(value[layer]), None if threshold is None else float(threshold)

        def extremeness(layer: int) -> float:
            value, threshold = evidence(layer)
            return abs(np.log(np.float64(value) / threshold)) if threshold else 0

        layer = max(layers, key=extremeness)
        cause, (value, threshold) = found[layer].cause, evidence(layer)
        return Alert(
            kind=cause.kind,
            layer=self._names[layer],
            step=step,
            value=value,
            threshold=threshold,
            layers=tuple(self._names[index] for index in layers),
            message=cause.evidence.format(value=value, threshold=threshold),
            advice=cause.advice,
            timestamp=timestamp,
        )
