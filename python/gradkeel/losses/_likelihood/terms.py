"""The terms of a censored and truncated likelihood, and the checks on its rows."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from gradkeel._text import some_of
from gradkeel._tracing import reachable_tensors
from gradkeel.losses._likelihood.closed_forms import likelihood_of
from gradkeel.losses._likelihood.generic import Likelihood

Bound = Tensor | float | None


def likelihood_terms(
    dist: Distribution,
    x: Tensor,
    *,
    xmin: Bound = None,
    xmax: Bound = None,
    tmin: Bound = None,
    tmax: Bound = None,
) -> dict[str, Tensor | None]:
    """Return the terms of the mean negative log-likelihood of censored and truncated data.

    A row is censored if only an interval around its value is known. A row is truncated if it
    could enter the data only because its value lies in some interval. Each term is a sum over the
    rows that it applies to, divided by the total number of rows::

        dens  = -log p(x)                    where x is observed
        cens  = -log P(xmin < X <= xmax)     where x is NaN
        trunc = +log P(tmin < X <= tmax)     where tmin or tmax is finite

    Every row in the data lies within its truncation interval, so (xmin, xmax] is clipped to
    (tmin, tmax]. Each bound is a number, or a tensor with a value for each row. None or NaN means
    no bound, as does -inf for a lower bound and inf for an upper bound.

    Args:
        dist: A univariate distribution whose batch shape broadcasts to the shape of ``x``.
        x: The observations, with NaN for a censored row.
        xmin: The lower end of the interval that a censored row lies in. Observed rows ignore it.
        xmax: The upper end of that interval. Observed rows ignore it.
        tmin: The lower truncation bound: the row would not be in the data if X <= tmin.
        tmax: The upper truncation bound: the row would not be in the data if X > tmax.

    Returns:
        A dict with the keys ``"dens"``, ``"cens"`` and ``"trunc"``. A term is None if it applies
        to no row. The loss is the sum of the other terms.

    Raises:
        ValueError: If a row is impossible, such as a value outside its truncation interval, or if
            the distribution's ``cdf`` is needed but is missing or not differentiable.

    Example:
        >>> dist = torch.distributions.Exponential(torch.tensor(2.0))
        >>> likelihood_terms(dist, torch.tensor([0.5, torch.nan]), xmin=100.0)
        {'dens': tensor(0.1534), 'cens': tensor(100.), 'trunc': None}
    """
    x = _observations(dist, x, (xmin, xmax, tmin, tmax))
    censored = x.isnan()
    xmin, xmax = _bound("xmin", xmin, x), _bound("xmax", xmax, x)
    is_unbounded = xmin.isnan() & xmax.isnan()
    _reject_rows(censored & is_unbounded, "x is NaN (censored), but neither xmin nor xmax is given")
    censoring = _interval(xmin, xmax)
    truncation = _interval(_bound("tmin", tmin, x), _bound("tmax", tmax, x))
    truncated = truncation[0].isfinite() | truncation[1].isfinite()
    likelihood = likelihood_of(dist, x)
    _check_rows(likelihood, type(dist).__name__, x, censoring, truncation)
    censoring = censoring[0].maximum(truncation[0]), censoring[1].minimum(truncation[1])

    def share(logs: Tensor) -> Tensor:
        return (logs / x.numel()).sum().to(x.dtype)

    return {
        "dens": -share(likelihood.log_density(x, ~censored)) if not censored.all() else None,
        "cens": -share(likelihood.log_mass(*censoring, censored)) if censored.any() else None,
        "trunc": share(likelihood.log_mass(*truncation, truncated)) if truncated.any() else None,
    }


def _observations(dist: Distribution, given: Any, bounds: tuple[Bound, ...]) -> Tensor:
    """Return x on the distribution's device, in the type of the results."""
    if not isinstance(dist, Distribution):
        raise TypeError(f"dist must be a torch.distributions object; got {type(dist).__name__}")
    if dist.event_shape:
        raise ValueError(
            f"{type(dist).__name__} has events of shape {tuple(dist.event_shape)}, but only "
            "a univariate distribution can be censored or truncated"
        )
    params = reachable_tensors(dist)
    dtypes = [param.dtype for param in params if param.is_floating_point()]
    dtypes += [data.dtype for data in (given, *bounds) if isinstance(data, Tensor)]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    device = next((param.device for param in params if not param.is_cpu), None)
    x = _as_tensor("x", given, dtype, device)
    if not _broadcasts_to(dist.batch_shape, x.shape):
        raise ValueError(
            f"the distribution's batch shape {tuple(dist.batch_shape)} does not broadcast to the "
            f"shape of x, {tuple(x.shape)}: squeeze or expand one of them"
        )
    return x


def _as_tensor(name: str, given: Any, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    if isinstance(given, Tensor):
        return given.to(device, dtype)
    try:
        return torch.tensor(np.asarray(given, dtype=np.float64), dtype=dtype, device=device)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor or numbers: {error}") from None


def _bound(name: str, given: Bound, x: Tensor) -> Tensor:
    bound = _as_tensor(name, math.nan if given is None else given, x.dtype, x.device)
    if not _broadcasts_to(bound.shape, x.shape):
        raise ValueError(
            f"{name} has shape {tuple(bound.shape)}, which does not broadcast to the shape of x, "
            f"{tuple(x.shape)}: pass a number, or one value for each row"
        )
    return bound.expand(x.shape)


def _interval(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    return start.masked_fill(start.isnan(), -math.inf), end.masked_fill(end.isnan(), math.inf)


def _broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


@torch.no_grad()
def _check_rows(
    likelihood: Likelihood,
    name: str,
    x: Tensor,
    censoring: tuple[Tensor, Tensor],
    truncation: tuple[Tensor, Tensor],
) -> None:
    (xmin, xmax), (tmin, tmax), censored = censoring, truncation, x.isnan()
    _reject_rows(x.isinf(), "x is infinite (use NaN to mark a censored row)")
    _reject_rows(censored & (xmin > xmax), "xmin > xmax")
    _reject_rows(censored & (xmin == xmax), "(xmin, xmax] is empty (pass an exact value as x)")
    _reject_rows(tmin >= tmax, "tmin >= tmax")
    _reject_rows((x <= tmin) | (x > tmax), "x is outside its truncation (tmin, tmax]")
    is_apart = (xmax <= tmin) | (xmin >= tmax)
    _reject_rows(censored & is_apart, "(xmin, xmax] is outside its truncation (tmin, tmax]")
    _reject_rows(~censored & ~likelihood.in_support(x), f"x is outside the support of {name}")
    _reject_rows(
        censored & likelihood.is_outside_support(xmin, xmax),
        f"(xmin, xmax] is outside the support of {name}",
    )
    _reject_rows(
        censored & likelihood.is_outside_support(tmin, tmax),
        f"(tmin, tmax] is outside the support of {name}",
    )


def _reject_rows(rows: Tensor, problem: str) -> None:
    if rows.any():
        places = torch.atleast_1d(rows).nonzero().tolist()
        names = [place[0] if len(place) == 1 else tuple(place) for place in places]
        noun = "rows" if len(names) > 1 else "row"
        raise ValueError(f"{problem} in {noun} {some_of(names, 10)}")
