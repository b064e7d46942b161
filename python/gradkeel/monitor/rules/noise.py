"""What a run's noise is like over hundreds of steps, which a window of 100 does not show."""

import math

import numpy as np

from gradkeel.monitor._arrays import Floats, Mask, has_any

_WEIGHT = 0.01
# One great spike, or a lasting jump, must not pass for heavy tails.
_MAX_JUMP = math.log(50)
# A layer is taken to move with the model, until the model has moved this much to tell by.
_PRIOR = 1.0
_MAX_SENSITIVITY = 3.0
_PACE, _MAX_PACE = 0.1, 0.3
# A layer with this roughness has heavy tails. A spike there is ordinary, up to this many times it.
_HEAVY, _ORDINARY = 0.8, 10.0
_MIN_JUMPS = 15  # A runaway from the first step is rough too.
# Each ordinary spike raises the limits by this share of any greater roughness, which wears off.
_PATIENCE, _WEARING = 0.3, 0.002
# A layer climbs if its recent level is this far above its median, and it makes no leap from there.
_CLIMB, _LEAP = math.log(1.5), math.log(5)
# Below this share of the strongest layer's, a gradient is only rounding.
ROUNDING_SHARE = 2e-6


class Noise:
    """Measures noise by the step-to-step jumps of log norms, which a trend hardly affects.

    Attributes:
        memory: For each series of the robust rules, its ``last`` value, its ``recent`` level, and
            the weighted sums of its ``jumps``' count and ``squares``. For each layer, the sums for
            a regression of its jumps on the model's. Only the model's series has a ``patience``.
    """

    def __init__(self, layers: int) -> None:
        self._own, series = slice(layers), 2 * layers + 1
        self.memory = {
            **{f"noise.{x}": np.full(series, np.nan) for x in ("last", "recent")},
            **{f"noise.{x}": np.zeros(series) for x in ("jumps", "squares")},
            **{f"noise.{x}": np.zeros(layers) for x in ("covariance", "variance")},
            "noise.patience": np.zeros(series),
        }
        self._last, self._recent, self._jumps, self._squares, *others = self.memory.values()
        self._covariance, self._variance, self._patience = others

    def excess(self, level: float) -> Floats | float:
        """Return how much farther than the model each layer tends to go, at such a step.

        A hard batch may lift the first layers a hundredfold, and leave the head where it was.
        """
        if math.isnan(departure := level - self._recent[-1]):
            return 0.0
        sensitivity = (self._covariance + _PRIOR) / (self._variance + _PRIOR)
        excess: Floats = (sensitivity.clip(0, _MAX_SENSITIVITY) - 1) * departure
        return excess

    def _roughness(self) -> Floats:
        """Return each series' typical jump. As a root of squares, it shows heavy tails."""
        roughness: Floats = np.sqrt(self._squares / np.maximum(self._jumps, 1))
        return roughness

    def is_heavy_tailed(self) -> Mask:
        """Return whether each series has heavy tails."""
        return (self._roughness() > _HEAVY) & (self._jumps > _MIN_JUMPS)

    def allowance(self) -> Floats | float:
        """Return what to add to each series' limit, in a run that has had ordinary spikes."""
        patience: float = self._patience[-1]
        return patience and patience * np.maximum(self._roughness() - _HEAVY, 0)

    def excuse(self, spikes: Mask, values: Floats, medians: Floats) -> Mask | bool:
        """Clear the spikes of layers that only climb towards the strongest, as queries do.

        Return the layers in which a spike of this size is ordinary.
        """
        self._patience[-1] *= 1 - _WEARING
        if not has_any(spikes):
            return False
        value, recent, median = values[self._own], self._recent[self._own], medians[self._own]
        strongest = np.fmax.reduce(median)
        climbs = (value < strongest) & (recent > median + _CLIMB)
        of_layers = spikes[:-1].reshape(2, -1)
        of_layers &= ~(climbs & (value < recent + _LEAP))
        surprises = ((values - medians) / self._roughness())[:-1].reshape(2, -1)
        is_expected = self.is_heavy_tailed()[self._own] & ~(np.fmax.reduce(surprises) > _ORDINARY)
        if has_any(is_expected & (of_layers.any(axis=0) | spikes[-1])):
            self._patience[-1] += _PATIENCE
        is_ordinary: Mask = is_expected | climbs | (value < strongest + math.log(ROUNDING_SHARE))
        return is_ordinary

    def add(self, values: Floats) -> None:
        jumps = (values - self._last).clip(-_MAX_JUMP, _MAX_JUMP)
        is_known = ~np.isnan(jumps)
        jumps[~is_known] = 0
        kept = 1 - _WEIGHT * is_known
        own, common = jumps[self._own], jumps[-1] * is_known[self._own]
        for sums, terms in ((self._jumps, is_known), (self._squares, jumps * jumps)):
            sums *= kept
            sums += terms
        for sums, terms in ((self._covariance, own * common), (self._variance, common * common)):
            sums *= kept[self._own]
            sums += terms
        pull = (_PACE * (values - self._recent)).clip(-_MAX_PACE, _MAX_PACE)
        np.add(self._recent, pull, out=self._recent, where=is_known)
        np.copyto(self._recent, values, where=np.isnan(self._recent))
        np.copyto(self._last, values, where=~np.isnan(values))
