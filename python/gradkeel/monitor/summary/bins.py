"""Series of any length in a bounded number of bins."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating[Any]]

_MIN_BINS = 256


class Binned(NamedTuple):
    """Each bin's first and last step, and its extremes, so that no spike is lost."""

    ranges: NDArray[np.int64]
    low: Values
    high: Values

    def halved(self) -> "Binned":
        """Return it with each two neighbours as one."""
        ranges, low, high = self.ranges[::2].copy(), self.low[::2].copy(), self.high[::2].copy()
        pairs = len(self.ranges) // 2
        ranges[:pairs, 1] = self.ranges[1::2, 1]
        np.fmin(low[:pairs], self.low[1::2], out=low[:pairs])
        np.fmax(high[:pairs], self.high[1::2], out=high[:pairs])
        return Binned(ranges, low, high)

    def select(self, *place: Any) -> "Binned":
        """Return the series at this index into a step's values."""
        index = slice(None), *place
        return Binned(self.ranges, self.low[index], self.high[index])


class Bins:
    """Each step has a bin of its own until there is no more room, and then neighbours share one.

    Args:
        shape: That of a step's values. The fewer columns its last axis has, the more bins are kept.
        cells: How many bins times columns there is room for.
        max_bins: The limit, however few columns there are.
    """

    def __init__(self, shape: tuple[int, ...], cells: int, max_bins: int) -> None:
        self._max_bins = max_bins
        self._cells, self._step_count, self._steps_per_bin = cells, 0, 1
        empty = np.empty((0, *shape), np.float32)
        self._stored = Binned(np.empty((0, 2), np.int64), empty, empty)

    def binned(self) -> Binned:
        count = -(-self._step_count // self._steps_per_bin)
        ranges, low, high = self._stored
        return Binned(ranges[:count], low[:count], high[:count])

    def add(self, step: int, values: Values) -> None:
        """Take a step's values, of which NaN stands for one that is not known."""
        if self._step_count == len(self._stored.ranges) * self._steps_per_bin:
            self._make_room()
        index, place = divmod(self._step_count, self._steps_per_bin)
        ranges, low, high = self._stored
        if place == 0:
            ranges[index], low[index], high[index] = step, values, values
        else:
            ranges[index, 1] = step
            np.fmin(low[index], values, out=low[index])
            np.fmax(high[index], values, out=high[index])
        self._step_count += 1

    def widen(self, columns: int) -> None:
        """Add columns at the end, so that there are this many."""
        while len(self.binned().ranges) > self._capacity(columns):
            self._join_neighbours()
        ranges, low, high = self.binned()
        self._stored = Binned(ranges, widened(low, columns), widened(high, columns))

    def _capacity(self, columns: int) -> int:
        return min(max(self._cells // max(columns, 1), _MIN_BINS), self._max_bins)

    def _join_neighbours(self) -> None:
        self._stored, self._steps_per_bin = self.binned().halved(), 2 * self._steps_per_bin

    def _make_room(self) -> None:
        capacity = self._capacity(self._stored.low.shape[-1])
        while len(self._stored.ranges) >= capacity:
            self._join_neighbours()

        def grown(array: NDArray[Any]) -> NDArray[Any]:
            result = np.zeros((capacity, *array.shape[1:]), array.dtype)
            result[: len(array)] = array
            return result

        self._stored = Binned(*map(grown, self._stored))


def widened(values: Values, columns: int) -> NDArray[np.float32]:
    """Return the values with columns of NaN added, so that there are this many."""
    result = np.full((*values.shape[:-1], columns), np.nan, np.float32)
    result[..., : values.shape[-1]] = values
    return result
