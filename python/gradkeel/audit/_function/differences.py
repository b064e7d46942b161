"""Judging a gradient by central differences along random directions, at several step sizes.

Agreement at any step passes a gradient, since it does not happen by chance. To fail one, three
neighbouring steps must agree with each other and not with it, where the function is smooth.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function.interception import casts_made_by
from gradkeel.audit._function.passes import Pass, Vector, as_vector, l2_norm, typical_size

# A step is 2^-n times the input's typical magnitude. Each entry has the n to try first, those that
# can fail a gradient, and finer ones. A function that rounds to float32 inside may lose the finer
# steps, so they can pass a gradient but never fail it.
_STEP_EXPONENTS = {
    torch.float64: (19, (4, 7, 10, 13, 16, 19, 22), (25, 28, 31, 34)),
    torch.float32: (9, (3, 5, 7, 9, 11), (13,)),
    torch.float16: (4, (2, 3, 4, 5), ()),
    torch.bfloat16: (3, (1, 2, 3), ()),
}
_LEAST_TOLERANCE = {
    torch.float64: 0.0,
    torch.float32: 1e-3,
    torch.float16: 1e-2,
    torch.bfloat16: 4e-2,
}
# How many error bars away from finite differences a gradient must be to fail.
_MARGIN = 4
# An error this much smaller than the incoming gradient may be the forward pass's own rounding:
# anywhere, and where the function is flat.
_NEGLIGIBLE, _NEGLIGIBLE_IF_FLAT = 1e-9, 1e-6


def tolerance_for(dtype: torch.dtype, config: AuditConfig) -> float:
    return max(config.tolerance, _LEAST_TOLERANCE[dtype])


class Reading(NamedTuple):
    """The slope along one direction, by autograd and by differences with their error bar."""

    claimed: float
    measured: float
    error: float

    @property
    def margin(self) -> float:
        return _MARGIN * self.error

    @property
    def is_flat(self) -> bool:
        return abs(self.measured) <= self.margin


class Slopes(NamedTuple):
    """A direction in which a gradient is wrong. ``readings`` are of all that were tried."""

    direction: Tensor
    step: float
    claimed: float
    measured: float
    error: float
    allowed: float
    readings: tuple[Reading, ...]

    @property
    def found(self) -> str:
        return f"finite differences give a slope of {self.measured:.6g} ± {self.error:.1g}"

    def __str__(self) -> str:
        return f"Along a random direction autograd gives {self.claimed:.6g}, and {self.found}"


class Comparison(NamedTuple):
    is_settled: bool
    difference: Slopes | None = None


class _Estimate(NamedTuple):
    step: float
    slope: float
    size: float  # The norm of the slope's terms, since their sum may be small by chance.
    curvature: Vector  # Each output's slope on one side, less that on the other.


_Plateau = tuple[_Estimate, float]  # With its error bar.


class _Line:
    """The outputs, weighted by the incoming gradients, along one direction."""

    def __init__(self, differences: "FiniteDifferences", direction: Tensor, grad: Vector) -> None:
        self.differences, self.direction = differences, direction
        terms = np.where(np.isfinite(grad), grad, 0) * as_vector([direction])
        self.claimed, self.size = float(terms.sum()), l2_norm(terms)
        self.estimate = functools.cache(self._measure)

    def _measure(self, exponent: int) -> _Estimate | None:
        differences, step = self.differences, 2.0**-exponent
        up, down = (differences.weighted(sign * step * self.direction) for sign in (1, -1))
        if up is None or down is None:
            return None
        terms, curvature = (up - down) / (2 * step), (up + down - 2 * differences.centre) / step
        return _Estimate(step, float(terms.sum()), l2_norm(terms), curvature)

    def agrees(self, tolerance: float) -> bool:
        first, coarse, fine = self.differences.exponents
        for exponent in (first, *coarse, *fine):
            if estimate := self.estimate(exponent):
                # A gradient that cancels to nothing leaves only rounding to compare.
                rounding = self.differences.rounding / estimate.step if exponent == first else 0
                allowed = tolerance * max(self.size, estimate.size) + rounding
                if abs(estimate.slope - self.claimed) <= allowed:
                    return True
        return False

    def plateau(self, noise: float) -> _Plateau | None:
        """Return the slope that three steps agree on best, and its error bar."""
        estimates, found = list(map(self.estimate, self.differences.exponents[1])), []
        for large, middle, small in zip(estimates, estimates[1:], estimates[2:], strict=False):
            if large and middle and small:
                spread = np.ptp([large.slope, middle.slope, small.slope])
                # Curvature bends in proportion to the step, and a kink does not.
                kink = l2_norm(small.curvature - middle.curvature * small.step / middle.step)
                # Steps that are all too long for a function also agree, on a slope near zero.
                if spread + kink <= middle.size / 4 + noise / small.step:
                    found.append((middle, float(spread + kink + noise / small.step)))
        return min(found, key=lambda pair: pair[1], default=None)

    def is_backed_by_a_long_step(self, plateau: _Estimate) -> bool:
        """Whether a longer step agrees with autograd, as for a function that rounds coarsely."""
        estimates = filter(None, map(self.estimate, self.differences.exponents[1]))
        gap = abs(plateau.slope - self.claimed)
        longer = (x for x in estimates if x.step > plateau.step)
        return any(abs(x.slope - self.claimed) < gap / 4 for x in longer)


class FiniteDifferences:
    """Differences of one pass, with respect to one of its inputs."""

    def __init__(
        self, run: Pass, index: int, config: AuditConfig, dtype: torch.dtype | None = None
    ) -> None:
        self._run, self._index = run, index
        self._point = run.case.tensors[index]
        self._generator = torch.Generator().manual_seed(config.seed + index)
        self._is_finite = np.isfinite(run.values)
        self._weights = as_vector(run.incoming)[self._is_finite]
        self.centre = self._weights * run.values[self._is_finite]
        self.dtype = dtype or run.precision(index)
        self.exponents = _STEP_EXPONENTS[self.dtype]
        self._tolerance = tolerance_for(self.dtype, config)
        self.rounding = 4 * torch.finfo(self.dtype).eps * l2_norm(self.centre)

    def weighted(self, shift: Tensor) -> Vector | None:
        values = self._run.values_with({self._index: (self._point + shift).to(self._point.dtype)})
        if values is None or not np.isfinite(values := values[self._is_finite]).all():
            return None
        return self._weights * values

    def compare(self, gradient: Tensor | None) -> Comparison:
        """Compare the gradient's finite elements. None stands for zero."""
        gradient = torch.zeros_like(self._point) if gradient is None else gradient
        if not (movable := gradient.isfinite() & self._point.isfinite()).any():
            return Comparison(not gradient.numel())
        tolerance, grad = self._tolerance, as_vector([gradient])
        lines = [_Line(self, self._direction(movable), grad) for _ in range(2)]
        if all(line.agrees(tolerance) for line in lines):
            return Comparison(True)
        lines.append(_Line(self, lines[0].direction + lines[1].direction, grad))
        if not (plateaus := self._linear_plateaus(lines, tolerance)):
            return Comparison(False)
        found = []
        pairs = list(zip(lines, plateaus, strict=True))
        readings = tuple(Reading(line.claimed, x.slope, error) for line, (x, error) in pairs)
        for (line, (estimate, error)), reading in zip(pairs, readings, strict=True):
            allowed = tolerance * max(line.size, estimate.size) + _MARGIN * error
            allowed += self._negligible(is_flat=reading.is_flat)
            is_far = abs(estimate.slope - line.claimed) > allowed
            if is_far and not line.is_backed_by_a_long_step(estimate):
                found.append(Slopes(line.direction, estimate.step, *reading, allowed, readings))
        return Comparison(True, found[0]) if len(found) > 1 else Comparison(False)

    def _negligible(self, *, is_flat: bool) -> float:
        incoming = l2_norm(self._weights)
        if self._run.case.factor > 1:  # What is left of a saturated slope is mostly rounding.
            return self._tolerance * (incoming + l2_norm(self.centre))
        least = incoming * (_NEGLIGIBLE_IF_FLAT if is_flat else _NEGLIGIBLE)
        if self._run.case.factor < 1:  # A small input may be all but lost in a sum.
            return least + self._tolerance * l2_norm(self.centre)
        return least

    def has_slope(self, elements: Tensor) -> bool:
        """Whether the function is smooth in these elements, with a slope that its type can hold."""
        first, second = self._direction(elements), self._direction(elements)
        zeros = np.zeros_like(as_vector([first]))
        lines = [_Line(self, direction, zeros) for direction in (first, second, first + second)]
        plateaus = self._linear_plateaus(lines, 1e-3)
        return bool(plateaus) and all(
            error <= 1e-2 * estimate.size + 64 * self.rounding / estimate.step
            and estimate.size < torch.finfo(self.dtype).max / 1e3
            for estimate, error in plateaus
        )

    def _linear_plateaus(self, lines: list[_Line], tolerance: float) -> list[_Plateau]:
        """Return the three directions' slopes, or nothing if they do not add up, as at a tie.

        The third direction is the sum of the other two.
        """
        again = self.weighted(torch.zeros_like(self._point))
        if again is None:
            return []
        noise = self.rounding + l2_norm(again - self.centre)
        plateaus = [found for line in lines if (found := line.plateau(noise))]
        if len(plateaus) < len(lines):
            return []
        (first, second, both), errors = zip(*plateaus, strict=True)
        excess = abs(first.slope + second.slope - both.slope)
        return plateaus if excess <= tolerance * both.size + _MARGIN * sum(errors) else []

    def _direction(self, elements: Tensor) -> Tensor:
        wide = torch.complex128 if self._point.is_complex() else torch.float64
        drawn = torch.randn(self._point.shape, generator=self._generator, dtype=wide, device="cpu")
        return drawn.to(self._point.device) * elements * typical_size(self._point)


def compare_with_differences(
    run: Pass, index: int, gradient: Tensor | None, config: AuditConfig
) -> Comparison:
    """Compare a gradient with finite differences, at the lowest precision the function uses."""
    differences = FiniteDifferences(run, index, config)
    comparison = differences.compare(gradient)
    if gradient is None or comparison == Comparison(True):
        return comparison
    casts = casts_made_by(lambda: run.values_with({}))
    coarsest = max([differences.dtype, *casts], key=lambda dtype: torch.finfo(dtype).eps)
    if coarsest == differences.dtype:
        return comparison
    return FiniteDifferences(run, index, config, coarsest).compare(gradient)
