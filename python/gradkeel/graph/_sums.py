"""Adding up figures of which some are not known."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from gradkeel.graph._nodes import enclosing

_Number = TypeVar("_Number", int, float)


def known_sum(figures: Iterable[_Number | None]) -> _Number | None:
    """Return the sum of those that are known, or None if there are some and none is."""
    given = list(figures)
    known = [figure for figure in given if figure is not None]
    return sum(known) if known or not given else None


def by_key(pairs: Iterable[tuple[str, _Number | None]]) -> dict[str, _Number]:
    """Return the sum for each key, the largest first."""
    sums: dict[str, _Number] = defaultdict(int)
    for key, figure in pairs:
        if figure is not None:
            sums[key] += figure
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def by_module(pairs: Iterable[tuple[str | None, _Number | None]]) -> dict[str, _Number]:
    """Return the sum for each module, with all that is inside it."""
    own = by_key((path, figure) for path, figure in pairs if path is not None)
    return by_key((outer, figure) for path, figure in own.items() for outer in enclosing(path))
