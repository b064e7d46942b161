"""A run of any length in a fixed amount of memory, for its report."""

import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._results import DRAWN_FIELDS, FIELDS

_HEALTH = FIELDS.index("health")


class Overview:
    """Neighbouring steps share a bin, which keeps their extremes, so that no spike is lost.

    In ``high``, a norm of inf stands for any that was not finite.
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

    def add_layers(self, names: tuple[str, ...]) -> None:
        """Take the names so far, followed by new ones."""

        def widened(values: NDArray[np.float32]) -> NDArray[np.float32]:
            result = np.full((*values.shape[:-1], len(names)), np.nan, np.float32)
            result[..., : len(self.names)] = values
            return result

        self._low, self._high = widened(self._low), widened(self._high)
        self.last_values, self.names = widened(self.last_values), names

    def add(self, step: int, values: NDArray[np.float32]) -> None:
        """Take a step's values, by field and layer."""
        if self.step_count == self._capacity * self._steps_per_bin:
            self._join_neighbours()
        index, place = divmod(self.step_count, self._steps_per_bin)
        low, high, drawn = self._low[index], self._high[index], values[: len(DRAWN_FIELDS)]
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

    def bins(self) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
        """Return each bin's first and last step, and its lows and highs by field and layer."""
        count = -(-self.step_count // self._steps_per_bin)
        return self._step_ranges[:count], self._low[:count], self._high[:count]

    def _join_neighbours(self) -> None:
        half, ranges = self._capacity // 2, self._step_ranges
        self._low[:half] = np.fmin(self._low[::2], self._low[1::2])
        self._high[:half] = np.fmax(self._high[::2], self._high[1::2])
        ranges[:half] = np.stack([ranges[::2, 0], ranges[1::2, 1]], axis=1)
        self._steps_per_bin *= 2
