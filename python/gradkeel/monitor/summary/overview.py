"""A run of any length in a fixed amount of memory, for its report."""

import math

import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._results import DRAWN_FIELDS, FIELDS

_HEALTH = FIELDS.index("health")
_DRAWN = [FIELDS.index(name) for name in DRAWN_FIELDS]
# Beyond this many, a series is only in the exports.
_MAX_SCALARS = 2000


class Overview:
    """Neighbouring steps share a bin, which keeps their extremes, so that no spike is lost.

    In ``high``, a norm of inf stands for any that was not finite, and likewise for a scalar.

    Attributes:
        last_scalars: The latest value of each.
    """

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.step_count = 0
        self.last_values = np.full((len(FIELDS), len(names)), np.nan, np.float32)
        self._capacity = 512 if len(names) <= 500 else 256
        self._steps_per_bin = 1
        self._step_ranges = np.zeros((self._capacity, 2), np.int64)
        shape = self._capacity, len(DRAWN_FIELDS), len(names)
        self._low, self._high = np.empty(shape, np.float32), np.empty(shape, np.float32)
        self.last_scalars: dict[str, float] = {}
        self._scalars: dict[str, NDArray[np.float64]] = {}

    def add_layers(self, names: tuple[str, ...]) -> None:
        """Take the names so far, followed by new ones."""

        def widened(values: NDArray[np.float32]) -> NDArray[np.float32]:
            result = np.full((*values.shape[:-1], len(names)), np.nan, np.float32)
            result[..., : len(self.names)] = values
            return result

        self._low, self._high = widened(self._low), widened(self._high)
        self.last_values, self.names = widened(self.last_values), names

    def add(self, step: int, values: NDArray[np.float32], scalars: dict[str, float]) -> None:
        """Take a step's values, by field and layer, and its scalars."""
        if self.step_count == self._capacity * self._steps_per_bin:
            self._join_neighbours()
        index, place = divmod(self.step_count, self._steps_per_bin)
        low, high, drawn = self._low[index], self._high[index], values[_DRAWN]
        if place == 0:
            low[:] = high[:] = drawn
            self._step_ranges[index, 0] = step
        else:
            np.fmin(low, drawn, out=low)
            np.fmax(high, drawn, out=high)
        high[0, np.isnan(values[0]) & ~np.isnan(values[_HEALTH])] = np.inf
        self._step_ranges[index, 1] = step
        self.last_values = values
        self.step_count += 1
        self.last_scalars |= scalars
        for name, value in scalars.items():
            if name not in self._scalars:
                if len(self._scalars) == _MAX_SCALARS:
                    continue
                self._scalars[name] = np.full((self._capacity, 2), np.nan)
            extremes = self._scalars[name][index]
            if math.isfinite(value) and not extremes[0] <= value:
                extremes[0] = value
            if not extremes[1] >= (value := value if math.isfinite(value) else math.inf):
                extremes[1] = value

    def bins(self) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
        """Return each bin's first and last step, and its lows and highs by field and layer."""
        count = -(-self.step_count // self._steps_per_bin)
        return self._step_ranges[:count], self._low[:count], self._high[:count]

    def scalar_bins(self) -> dict[str, NDArray[np.float64]]:
        """Return each scalar's low and high in each bin."""
        count = len(self.bins()[0])
        return {name: extremes[:count] for name, extremes in self._scalars.items()}

    def _join_neighbours(self) -> None:
        half, ranges = self._capacity // 2, self._step_ranges
        self._low[:half] = np.fmin(self._low[::2], self._low[1::2])
        self._high[:half] = np.fmax(self._high[::2], self._high[1::2])
        ranges[:half] = np.stack([ranges[::2, 0], ranges[1::2, 1]], axis=1)
        for extremes in self._scalars.values():
            extremes[:half, 0] = np.fmin(extremes[::2, 0], extremes[1::2, 0])
            extremes[:half, 1] = np.fmax(extremes[::2, 1], extremes[1::2, 1])
            extremes[half:] = np.nan
        self._steps_per_bin *= 2
