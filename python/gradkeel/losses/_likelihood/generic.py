"""Log densities and log probabilities of intervals, for the chosen rows of a distribution.

A row that is not chosen, and a bound that is infinite, never reaches an operation that autograd
sees: masking the result would leave 0 x inf in the gradient.
"""

import contextlib
import functools
import math

import torch
from torch import Tensor
from torch.distributions import Distribution, TransformedDistribution, transform_to

from gradkeel._compat.distributions import without_validation
from gradkeel._tracing import reachable_tensors


class Likelihood:
    """Any distribution, through its own ``log_prob`` and ``cdf``."""

    def __init__(self, dist: Distribution, like: Tensor) -> None:
        self._dist, self._like = dist, like

    def log_density(self, x: Tensor, rows: Tensor) -> Tensor:
        density: Tensor = self._dist.log_prob(torch.where(rows, x, self._placeholder))
        return density[rows]

    def log_mass(self, low: Tensor, high: Tensor, rows: Tensor) -> Tensor:
        """Return log P(low < X <= high)."""
        with without_validation(self._dist):
            return (self._cdf(widest_float(high), rows) - self._cdf(widest_float(low), rows)).log()

    def in_support(self, x: Tensor) -> Tensor:
        support = self._support
        inside: Tensor = x.isfinite() & support.check(x) if support else x.isfinite()
        if type(dist := self._dist) is TransformedDistribution:
            base = functools.reduce(lambda y, step: step.inv(y), reversed(dist.transforms), x)
            return inside & Likelihood(dist.base_dist, self._like).in_support(base)
        return inside

    def is_outside_support(self, low: Tensor, high: Tensor) -> Tensor:
        """Return where an interval lies wholly to one side of the support."""
        below = ~self.in_support(self._on_grid(high)) & (high < self._placeholder)
        above = ~self.in_support(self._on_grid(low)) & (low > self._placeholder)
        # A continuous distribution has no mass at the ends of its support.
        if not self._is_discrete:
            below = below | (high <= getattr(self._support, "lower_bound", -math.inf))
        return below | above | (low >= getattr(self._support, "upper_bound", math.inf))

    @functools.cached_property
    def _support(self) -> torch.distributions.constraints.Constraint | None:
        with contextlib.suppress(NotImplementedError):
            return self._dist.support
        return None

    @property
    def _is_discrete(self) -> bool:
        return bool(self._support and self._support.is_discrete)

    def _on_grid(self, bound: Tensor) -> Tensor:
        return bound.floor() if self._is_discrete else bound

    @functools.cached_property
    @torch.no_grad()
    def _placeholder(self) -> Tensor:
        """A value inside the support for each row, which stands in for rows that are not used."""
        dist, zeros = self._dist, torch.zeros_like(self._like)
        found = zeros + math.nan
        for guess in (
            lambda: dist.icdf(zeros + 0.5),
            lambda: self._on_grid(dist.mean),
            lambda: transform_to(self._support)(zeros),
        ):
            with contextlib.suppress(NotImplementedError):
                found = torch.where(self.in_support(found), found, guess()).to(zeros.dtype)
        return torch.where(self.in_support(found), found, zeros)

    def _cdf(self, bound: Tensor, rows: Tensor) -> Tensor:
        bound, name = self._on_grid(bound), type(self._dist).__name__
        inside = rows & self.in_support(bound)
        try:
            with torch.no_grad():
                plain = self._dist.cdf(torch.where(inside, bound, self._placeholder))
        except NotImplementedError:
            raise ValueError(
                f"{name} has no cdf, which censored and truncated rows need: "
                "choose another distribution, or subclass it and define cdf()"
            ) from None
        limit = torch.where(inside, plain, (bound > self._placeholder).to(plain.dtype))
        # Where the cdf is flat at 0 or 1, its slope may well be 0 x inf.
        sloped = (limit != 0) & (limit != 1)
        cdf = self._dist.cdf(torch.where(sloped, bound, self._placeholder))
        self._check_differentiable(cdf)
        return torch.where(sloped, cdf, limit)[rows]

    def _check_differentiable(self, cdf: Tensor) -> None:
        learned = [tensor for tensor in reachable_tensors(self._dist) if tensor.requires_grad]
        if not (learned and torch.is_grad_enabled()):
            return
        try:
            torch.autograd.grad(cdf.sum(), learned, retain_graph=True, allow_unused=True)
        except (NotImplementedError, RuntimeError) as error:
            if cdf.requires_grad and "not implemented" not in str(error):
                return  # A reentrant checkpoint rejects autograd.grad(), but backward() works.
            raise ValueError(
                f"the cdf of {type(self._dist).__name__} is not differentiable in its parameters "
                f"({error}). Censored and truncated rows need that gradient: choose another "
                "distribution, or do not learn the parameter that lacks a derivative"
            ) from None


def widest_float(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_mps else tensor.double()
