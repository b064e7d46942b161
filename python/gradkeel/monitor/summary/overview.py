"""A run of any length in a bounded amount of memory, for its report."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._arrays import Mask
from gradkeel.monitor._results import DRAWN_FIELDS, FIELDS
from gradkeel.monitor.summary.bins import Binned, Bins, widened
from gradkeel.monitor.summary.close_ups import CloseUps

# The scalars that are kept in the finest bins.
TOTALS = ("loss", "global_norm")
LARGEST = float(np.finfo(np.float32).max)

_HEALTH = FIELDS.index("health")
_DRAWN = np.array([FIELDS.index(name) for name in DRAWN_FIELDS])
_LAYER_CELLS, _SCALAR_CELLS = 1 << 18, 1 << 16
# Any further scalars are left off the page, and appear only in the exports.
_MAX_SCALARS = 2000


class Overview:
    """A run's series, in bins. In a bin, a norm or a scalar that was NaN or inf is stored as inf.

    Attributes:
        last_values: The values of the last step, by field and parameter.
        last_scalars: The latest value of each scalar.
    """

    def __init__(self, names: tuple[str, ...], max_bins: int = 16_384) -> None:
        self.names = names
        self.step_count = 0
        self.last_values = np.full((len(FIELDS), len(names)), np.nan, np.float32)
        self.last_scalars: dict[str, float] = {}
        self._layers = Bins((len(DRAWN_FIELDS), len(names)), _LAYER_CELLS, max_bins)
        self._totals = Bins((len(TOTALS),), _SCALAR_CELLS, max_bins)
        self._others = Bins((0,), _SCALAR_CELLS, max_bins)
        self._other_names: list[str] = []
        self._close_ups = CloseUps()

    def add_layers(self, names: tuple[str, ...]) -> None:
        """Take the names so far, followed by new ones."""
        self._layers.widen(len(names))
        self.last_values, self.names = widened(self.last_values, len(names)), names

    def add(self, step: int, values: NDArray[np.float32], scalars: dict[str, float]) -> None:
        """Take a step's values, by field and layer, and its scalars."""
        drawn, healths = values[_DRAWN], values[_HEALTH]
        drawn[0, np.isnan(drawn[0]) & (healths >= 0)] = np.inf
        self._layers.add(step, drawn)
        if not scalars.keys() <= self.last_scalars.keys():
            self._add_scalars(name for name in scalars if name not in self.last_scalars)
        self._totals.add(step, totals := _as_row(scalars, TOTALS))
        self._others.add(step, _as_row(scalars, self._other_names))
        self._close_ups.add(step, drawn[0].copy(), healths, totals, scalars.get("global_health", 0))
        self.last_values = values
        self.last_scalars |= scalars
        self.step_count += 1

    def bins(self) -> Binned:
        """Return the layers' bins, whose extremes are by DRAWN_FIELDS and layer."""
        return self._layers.binned()

    def ever_trainable(self) -> Mask:
        """Return which parameters were trainable at any step. A frozen one has no norm."""
        norms = self.bins().high[:, DRAWN_FIELDS.index("norm")]
        return np.asarray(~np.isnan(norms).all(axis=0))

    def trainable_at_last_step(self) -> Mask:
        # If a GradScaler keeps skipping step(), only the NaN gradients are given a health.
        is_unknown = np.isnan(self.last_values[[_HEALTH, FIELDS.index("zero_fraction")]])
        is_trainable: Mask = self.ever_trainable() & ~is_unknown.all(axis=0)
        return is_trainable

    def scalar_bins(self) -> dict[str, Binned]:
        """Return the bins of each scalar that the run has had."""
        groups = (TOTALS, self._totals.binned()), (self._other_names, self._others.binned())
        return {
            name: binned.select(column)
            for names, binned in groups
            for column, name in enumerate(names)
            if name in self.last_scalars
        }

    def close_ups(self) -> list[tuple[Binned, Binned]]:
        """Return the norms and the TOTALS of every step around the worst moments."""
        return self._close_ups.binned(len(self.names))

    def _add_scalars(self, names: Iterable[str]) -> None:
        self._other_names += [name for name in names if name not in TOTALS]
        del self._other_names[_MAX_SCALARS:]
        self._others.widen(len(self._other_names))


def _as_row(scalars: dict[str, float], names: Iterable[str]) -> NDArray[np.float32]:
    return np.array([_as_kept(scalars.get(name)) for name in names], np.float32)


def _as_kept(value: float | None) -> float:
    if value is None:
        return math.nan
    if -LARGEST <= value <= LARGEST:
        return value
    return math.copysign(LARGEST, value) if math.isfinite(value) else math.inf
