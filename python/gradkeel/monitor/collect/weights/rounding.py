"""16-bit weights that never change, because their updates round away."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._arrays import Floats, Mask
from gradkeel.monitor.collect.subsample import Subsample

WINDOW = 30
# Rounded to the nearest, the same few small weights change at every step. With stochastic rounding
# or a Kahan sum, which lose nothing, all take turns: a window sees this many times a step's share.
_TURNOVER = 7.0
# The unused rows of an embedding do not move either.
_MOST_ZEROS = 0.5


class RoundingWindow:
    """Notes which elements of a subsample have changed in any step of a window."""

    def __init__(self) -> None:
        self._first: Subsample | None = None

    def add(
        self, subsample: Subsample, has_changed: NDArray[Any], zeros: Floats, may_round: Mask
    ) -> Floats | None:
        """At the end of a window, return for each layer the share that rounding keeps fixed."""
        if self._first is None or not self._first.is_like(subsample):
            self._first, self._steps = subsample, 0
            self._changes = np.zeros(len(has_changed), np.uint8)
            self._zeros = np.zeros(len(subsample.layers))
        self._steps += 1
        self._changes += has_changed
        self._zeros += np.nan_to_num(zeros[subsample.layers], nan=1) / WINDOW
        if self._steps < WINDOW:
            return None
        self._first = None
        is_judged = may_round[subsample.layers] & (self._zeros < _MOST_ZEROS)
        ever = subsample.means(self._changes > 0)[is_judged]
        in_a_step = subsample.means(self._changes / WINDOW)[is_judged]
        stuck = np.zeros(len(zeros))
        # Layers that start at zero change at every step either way.
        is_telling = ever < 0.9
        if ever[is_telling].sum() <= _TURNOVER * in_a_step[is_telling].sum():
            stuck[subsample.layers[is_judged]] = 1 - ever / (1 - self._zeros[is_judged])
        return np.maximum(stuck, 0)
