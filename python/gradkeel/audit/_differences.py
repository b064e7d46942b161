"""Judging a gradient by central differences along random directions, over a ladder of steps.

Agreement at any step clears a gradient, since it does not happen by chance. To convict one, three
neighbouring steps must agree with each other and not with it, where the function is smooth.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradkeel.audit._config import AuditConfig
from gradkeel.audit._inside import casts_made_by
from gradkeel.audit._passes import Pass, Vector, as_vector, length, typical_size

# Steps are 2^-n of the input's size: the one to try first, those that may convict, and finer ones.
# The finer ones may be lost in a function that rounds to float32 inside, so they can only clear.
_LADDERS = {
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
# How many error bars away a gradient must be.
_MARGIN = 4
# An error this much smaller than the incoming gradient may be the forward pass's own rounding:
# anywhere, and where the function is flat.
_NEGLIGIBLE, _NEGLIGIBLE_IF_FLAT = 1e-9, 1e-6


def tolerance_for(dtype: torch.dtype, config: AuditConfig) -> float:
    return max(config.tolerance, _LEAST_TOLERANCE[dtype])


class Slopes(NamedTuple):
    direction: Tensor
    step: float
    claimed: float
    measured: float
    error: float
    allowed: float

    @property
    def found(self) -> str:
        return f"finite differences give a slope of {self.measured:.6g} ± {self.error:.1g}"

    def __str__(self) -> str:
        return f"has a slope of {self.claimed:.6g} along a random direction, and {self.found}"


class Judgement(NamedTuple):
    is_settled: bool
    difference: Slopes | None = None


class _Rung(NamedTuple):
    step: float
    slope: float
    size: float  # Of the slope's terms, since their sum may be small by chance.
    bend: Vector  # Each output's slope on one side, less that on the other.


class _Line:
    """The outputs, weighted by the incoming gradients, along one direction."""

    def __init__(self, prober: "Prober", direction: Tensor, grad: Vector) -> None:
        self.prober, self.direction = prober, direction
        terms = np.where(np.isfinite(grad), grad, 0) * as_vector([direction])
        self.claimed, self.size = float(terms.sum()), length(terms)
        self.rung = functools.cache(self._measure)

    def _measure(self, exponent: int) -> _Rung | None:
        prober, step = self.prober, 2.0**-exponent
        up, down = (prober.weighted(sign * step * self.direction) for sign in (1, -1))
        if up is None or down is None:
            return None
        terms, bend = (up - down) / (2 * step), (up + down - 2 * prober.centre) / step
        return _Rung(step, float(terms.sum()), length(terms), bend)

    def agrees(self, tolerance: float) -> bool:
        first, coarse, fine = self.prober.ladder
        for exponent in (first, *coarse, *fine):
            if rung := self.rung(exponent):
                # A gradient that cancels to nothing leaves only rounding to compare.
                rounding = self.prober.rounding / rung.step if exponent == first else 0
                if (
                    abs(rung.slope - self.claimed)
                    <= tolerance * max(self.size, rung.size) + rounding
                ):
                    return True
        return False

    def plateau(self, noise: float) -> tuple[_Rung, float] | None:
        """Return the slope that three steps agree on best, and its error bar."""
        rungs, found = [self.rung(exponent) for exponent in self.prober.ladder[1]], []
        for large, middle, small in zip(rungs, rungs[1:], rungs[2:], strict=False):
            if large and middle and small:
                spread = np.ptp([large.slope, middle.slope, small.slope])
                # Curvature bends in proportion to the step, and a kink does not.
                kink = length(small.bend - middle.bend * small.step / middle.step)
                # Steps that are all too long for a function also agree, on a slope near zero.
                if spread + kink <= middle.size / 4 + noise / small.step:
                    found.append((middle, float(spread + kink + noise / small.step)))
        return min(found, key=lambda pair: pair[1], default=None)

    def is_backed_by_a_long_step(self, plateau: _Rung) -> bool:
        """A function that rounds coarsely is flat up close, and has the claimed slope from afar."""
        rungs = (self.rung(exponent) for exponent in self.prober.ladder[1])
        gap = abs(plateau.slope - self.claimed)
        return any(
            x and x.step > plateau.step and abs(x.slope - self.claimed) < gap / 4 for x in rungs
        )


class Prober:
    """Differences of one pass, with respect to one of its inputs."""

    def __init__(
        self, run: Pass, index: int, config: AuditConfig, dtype: torch.dtype | None = None
    ) -> None:
        self._run, self._index = run, index
        self._point = run.case.tensors[index]
        self._generator = torch.Generator().manual_seed(config.seed + index)
        self._counts = np.isfinite(run.values)
        self._weights = as_vector(run.incoming)[self._counts]
        self.centre = self._weights * run.values[self._counts]
        self.dtype = dtype or run.precision(index)
        self.ladder, self._tolerance = _LADDERS[self.dtype], tolerance_for(self.dtype, config)
        self.rounding = 4 * torch.finfo(self.dtype).eps * length(self.centre)

    def weighted(self, shift: Tensor) -> Vector | None:
        values = self._run.values_at(self._index, (self._point + shift).to(self._point.dtype))
        if values is None or not np.isfinite(values := values[self._counts]).all():
            return None
        return self._weights * values

    def judge(self, gradient: Tensor | None) -> Judgement:
        """Compare the gradient's finite elements. None stands for zero."""
        gradient = torch.zeros_like(self._point) if gradient is None else gradient
        if not (movable := gradient.isfinite() & self._point.isfinite()).any():
            return Judgement(not gradient.numel())
        tolerance, grad = self._tolerance, as_vector([gradient])
        lines = [_Line(self, self._direction(movable), grad) for _ in range(2)]
        if all(line.agrees(tolerance) for line in lines):
            return Judgement(True)
        lines.append(_Line(self, lines[0].direction + lines[1].direction, grad))
        if not (plateaus := self._linear_plateaus(lines, tolerance)):
            return Judgement(False)
        found = []
        for line, (rung, error) in zip(lines, plateaus, strict=True):
            allowed = tolerance * max(line.size, rung.size) + _MARGIN * error
            allowed += self._negligible(is_flat=abs(rung.slope) <= _MARGIN * error)
            if abs(rung.slope - line.claimed) > allowed and not line.is_backed_by_a_long_step(rung):
                found.append(
                    Slopes(line.direction, rung.step, line.claimed, rung.slope, error, allowed)
                )
        return Judgement(True, found[0]) if len(found) > 1 else Judgement(False)

    def _negligible(self, *, is_flat: bool) -> float:
        incoming = length(self._weights)
        if self._run.case.factor > 1:  # What is left of a saturated slope is mostly rounding.
            return self._tolerance * (incoming + length(self.centre))
        return incoming * (_NEGLIGIBLE_IF_FLAT if is_flat else _NEGLIGIBLE)

    def has_slope(self, elements: Tensor) -> bool:
        """Whether the function is smooth in these elements, with a slope that its type can hold."""
        first, second = self._direction(elements), self._direction(elements)
        zeros = np.zeros_like(as_vector([first]))
        lines = [_Line(self, direction, zeros) for direction in (first, second, first + second)]
        plateaus = self._linear_plateaus(lines, 1e-3)
        return bool(plateaus) and all(
            error <= 1e-2 * rung.size + 64 * self.rounding / rung.step
            and rung.size < torch.finfo(self.dtype).max / 1e3
            for rung, error in plateaus
        )

    def _linear_plateaus(self, lines: list[_Line], tolerance: float) -> list[tuple[_Rung, float]]:
        """The third direction is the sum of the others. At a tie, the slopes may not add up."""
        again = self.weighted(torch.zeros_like(self._point))
        if again is None:
            return []
        noise = self.rounding + length(again - self.centre)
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


def judge_gradient(
    run: Pass, index: int, gradient: Tensor | None, config: AuditConfig
) -> Judgement:
    """A function that computes in a narrower type is held to that type's standard."""
    prober = Prober(run, index, config)
    judgement = prober.judge(gradient)
    if gradient is None or judgement == Judgement(True):
        return judgement
    casts = casts_made_by(lambda: run.values_at(index, run.case.tensors[index]))
    coarsest = max([prober.dtype, *casts], key=lambda dtype: torch.finfo(dtype).eps)
    return (
        judgement
        if coarsest == prober.dtype
        else Prober(run, index, config, coarsest).judge(gradient)
    )
