"""Every step around a run's worst moments, which the bins of a long run would blur."""

from collections import deque
from typing import NamedTuple

import numpy as np

from gradkeel.monitor._arrays import Mask, has_any
from gradkeel.monitor.summary.bins import Binned, Values, widened

_REACH = 32  # How many steps a close-up has on each side of its moment.
_KEPT_OF_EACH_LEVEL = 8


class _Row(NamedTuple):
    step: int
    norms: Values
    totals: Values


class _Moment(NamedTuple):
    level: float
    jump: float
    rows: list[_Row]


class CloseUps:
    """A moment is a step at which some health got worse. Those with the largest jumps are kept.

    Warnings, critical steps and NaNs are counted apart, so that one kind cannot crowd out another.
    """

    def __init__(self) -> None:
        self._recent: deque[_Row] = deque(maxlen=_REACH + 1)
        self._levels: Values = np.empty(0)
        self._global_health = 0.0
        self._moments: list[_Moment] = []
        self._open: _Moment | None = None
        self._steps_due = 0

    def add(
        self, step: int, norms: Values, healths: Values, totals: Values, global_health: float
    ) -> None:
        """Take a step, in whose norms inf stands for any that is not finite."""
        self._recent.append(row := _Row(step, norms, totals))
        if self._open:
            self._open.rows.append(row)
            self._steps_due -= 1
        levels = healths + np.isinf(norms)
        if len(levels) == len(self._levels):
            if has_any(is_worse := levels > self._levels):
                self._notice(float(levels[is_worse].max()), self._jump(is_worse))
            elif global_health > self._global_health:
                self._notice(global_health, self._jump(slice(None)))
        self._levels, self._global_health = levels, global_health
        if self._open and self._steps_due <= 0:
            self._keep(self._open)
            self._open = None

    def binned(self, layers: int) -> list[tuple[Binned, Binned]]:
        """Return the norms and the totals of each close-up, with a bin for each step."""
        result = []
        for moment in [*self._moments, *filter(None, [self._open])]:
            ranges = np.array([(row.step, row.step) for row in moment.rows], np.int64)
            norms = np.stack([widened(row.norms, layers) for row in moment.rows])
            totals = np.stack([row.totals for row in moment.rows])
            result.append((Binned(ranges, norms, norms), Binned(ranges, totals, totals)))
        return result

    @np.errstate(all="ignore")
    def _jump(self, layers: slice | Mask) -> float:
        ratios = self._recent[-1].norms[layers] / self._recent[-2].norms[layers]
        return float(np.fmax.reduce(np.abs(np.log(ratios)), initial=0))

    def _notice(self, level: float, jump: float) -> None:
        # The new close-up reaches back to the open one's moment, so it can take its place.
        if not self._open or (level, jump) > self._open[:2]:
            self._open, self._steps_due = _Moment(level, jump, list(self._recent)), _REACH

    def _keep(self, moment: _Moment) -> None:
        self._moments.append(moment)
        alike = [index for index, x in enumerate(self._moments) if x.level == moment.level]
        if len(alike) > _KEPT_OF_EACH_LEVEL:
            del self._moments[min(reversed(alike), key=lambda index: self._moments[index].jump)]
