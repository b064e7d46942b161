"""Rolling statistics of many series, from one native call."""

from typing import NamedTuple

import numpy as np

from gradkeel._backends import Windows as NativeWindows
from gradkeel.monitor._arrays import Floats


class WindowStats(NamedTuple):
    """WindowStats of csrc/cpu/windows.h, with an entry for each series."""

    size: Floats
    median: Floats
    mad: Floats
    low: Floats
    high: Floats
    mean: Floats
    std: Floats
    autocorrelation: Floats
    z_score: Floats
    mean_square: Floats
    sign_changes: Floats
    slope: Floats


class Windows:
    """The last ``size`` values of each series. The first ``detailed`` series get all statistics."""

    def __init__(self, series: int, size: int, detailed: int) -> None:
        self._shape, self._detailed = (size, series), detailed
        self.restore(np.empty((0, series)))

    def __getstate__(self) -> tuple[tuple[int, int], int, Floats]:
        return self._shape, self._detailed, self.values()

    def __setstate__(self, state: tuple[tuple[int, int], int, Floats]) -> None:
        self._shape, self._detailed, rows = state
        self.restore(rows)

    def push(self, values: Floats) -> WindowStats:
        """Add a value to each series, unless it is not finite. The result is kept as ``stats``."""
        self.stats = WindowStats._make(self._windows.push(values, self._detailed))
        return self.stats

    def values(self) -> Floats:
        """Return a column for each series: the oldest value first, then NaN for none."""
        return self._windows.values()

    def restore(self, rows: Floats) -> None:
        """Start again from rows of values, such as those of ``values()``."""
        size, series = self._shape
        self._windows = NativeWindows(series, size)
        for row in rows:
            self._windows.push(row, 0)
        self.push(np.full(series, np.nan))
