"""Switching off the argument checks of torch's distributions."""

import contextlib
from collections.abc import Iterator

from torch.distributions import Distribution


@contextlib.contextmanager
def without_validation(dist: Distribution) -> Iterator[None]:
    """Disable validation in a distribution and in all of its base distributions.

    A transformed distribution may declare a wider support than its base distribution accepts.
    """
    chain = [dist]
    while isinstance(base := getattr(chain[-1], "base_dist", None), Distribution):
        chain.append(base)
    own = [each._validate_args for each in chain]
    try:
        for each in chain:
            each._validate_args = False
        yield
    finally:
        for each, validates in zip(chain, own, strict=True):
            each._validate_args = validates
