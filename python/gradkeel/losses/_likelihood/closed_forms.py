"""Distributions with closed-form log probabilities, which stay finite far into the tails."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, distributions

from gradkeel.losses._likelihood.generic import Likelihood, widest_float

# The exponential of this is near the largest float64.
_MAX_EXPONENT = 709.0
# Below this gap between two log probabilities, their difference has lost half of its digits.
_NARROW = 1e-8


class _ClosedForm(Likelihood):
    """A family whose tails are known in logarithms. It computes in float64."""

    lowest = -math.inf
    parameter_names: tuple[str, ...] = ("loc", "scale")
    # Both take an x inside the support, and then the parameters.
    density: Callable[..., Tensor]  # log p(x)
    tails: Callable[..., tuple[Tensor, Tensor]]  # log P(X <= x) and log P(X > x)

    def log_density(self, x: Tensor, rows: Tensor) -> Tensor:
        return self.density(widest_float(x[rows]), *self._parameters_of(rows))

    def log_mass(self, low: Tensor, high: Tensor, rows: Tensor) -> Tensor:
        params, low, high = (
            self._parameters_of(rows),
            widest_float(low[rows]),
            widest_float(high[rows]),
        )
        (below_low, above_low), (below_high, above_high) = (
            self._tails_at(bound, params) for bound in (low, high)
        )
        # Subtract within the tail where both probabilities are small.
        in_upper = above_low < below_high
        larger = torch.where(in_upper, above_low, below_high)
        smaller = torch.where(in_upper, above_high, below_low)
        is_open = smaller == -math.inf
        gap = larger - smaller.masked_fill(is_open, 0)
        is_narrow = ~is_open & (gap < _NARROW) & (low > self.lowest) & high.isfinite()
        share = (-(-gap.masked_fill(is_open | is_narrow, 1).clamp_min(1e-300)).expm1()).log()
        mass = larger + share.masked_fill(is_open, 0)
        if is_narrow.any():
            low, high = low[is_narrow], high[is_narrow]
            density = self.density((low + high) / 2, *(param[is_narrow] for param in params))
            mass = mass.masked_scatter(is_narrow, density + (high - low).log())
        return mass

    def _parameters_of(self, rows: Tensor) -> list[Tensor]:
        params = (getattr(self._dist, name).to(rows.device) for name in self.parameter_names)
        return [widest_float(param.expand(rows.shape)[rows]) for param in params]

    def _tails_at(self, bound: Tensor, params: list[Tensor]) -> tuple[Tensor, Tensor]:
        inside, is_top = (bound > self.lowest) & (bound < math.inf), bound == math.inf
        below, above = self.tails(bound[inside], *(param[inside] for param in params))
        zeros = torch.zeros_like(bound)
        return (
            zeros.masked_fill(~is_top, -math.inf).masked_scatter(inside, below),
            zeros.masked_fill(is_top, -math.inf).masked_scatter(inside, above),
        )


class _Normal(_ClosedForm):
    def density(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return -((x - loc) / scale).square() / 2 - scale.log() - math.log(2 * math.pi) / 2

    def tails(self, x: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        z = (x - loc) / scale
        is_above = z > 0
        far = self.log_tail(torch.where(is_above, z, -z))
        near = (-far.exp()).log1p()
        return torch.where(is_above, near, far), torch.where(is_above, far, near)

    def log_tail(self, distance: Tensor) -> Tensor:
        # The derivative of log_ndtr subtracts two large numbers, and fails far out.
        scaled = distance.clamp_max(1e150) / math.sqrt(2)
        tail: Tensor = (torch.special.erfcx(scaled) / 2).log() - scaled.square()
        return tail


class _LogNormal(_Normal):
    lowest = 0.0

    def density(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return super().density(x.log(), loc, scale) - x.log()

    def tails(self, x: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return super().tails(x.log(), loc, scale)


class _Weibull(_ClosedForm):
    lowest = 0.0
    parameter_names = ("scale", "concentration")

    def density(self, x: Tensor, scale: Tensor, shape: Tensor) -> Tensor:
        log_hazard = shape * (x.log() - scale.log())
        return shape.log() - x.log() + log_hazard - log_hazard.clamp_max(_MAX_EXPONENT).exp()

    def tails(self, x: Tensor, scale: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
        return _tails_of_hazard(shape * (x.log() - scale.log()))


class _Exponential(_ClosedForm):
    lowest = 0.0
    parameter_names = ("rate",)

    def density(self, x: Tensor, rate: Tensor) -> Tensor:
        return rate.log() - rate * x

    def tails(self, x: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        return _tails_of_hazard(rate.log() + x.log())


class _Gumbel(_ClosedForm):
    def density(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        log_hazard = (loc - x) / scale
        return log_hazard - log_hazard.clamp_max(_MAX_EXPONENT).exp() - scale.log()

    def tails(self, x: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return _tails_of_hazard((loc - x) / scale)[::-1]


class _Laplace(_Normal):
    def density(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return -(x - loc).abs() / scale - (2 * scale).log()

    def log_tail(self, distance: Tensor) -> Tensor:
        return -distance - math.log(2)


_CLOSED_FORMS: dict[type, type[Likelihood]] = {
    distributions.Normal: _Normal,
    distributions.LogNormal: _LogNormal,
    distributions.Gumbel: _Gumbel,
    distributions.Laplace: _Laplace,
    distributions.Weibull: _Weibull,
    distributions.Exponential: _Exponential,
}


def likelihood_of(dist: distributions.Distribution, like: Tensor) -> Likelihood:
    # By exact type, since a subclass may have changed the distribution.
    return _CLOSED_FORMS.get(type(dist), Likelihood)(dist, like)


def _tails_of_hazard(log_hazard: Tensor) -> tuple[Tensor, Tensor]:
    """Return both log probabilities where P(X > x) is exp(-exp(log_hazard))."""
    above = -log_hazard.clamp_max(_MAX_EXPONENT).exp()
    below = (-(-log_hazard.clamp(-40, _MAX_EXPONENT).exp()).expm1()).log()
    return torch.where(log_hazard < -40, log_hazard, below), above
