"""Adding up amounts of which some are not known."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from gradkeel.graph._nodes import Value, enclosing

_Number = TypeVar("_Number", int, float)


def known_sum(amounts: Iterable[_Number | None]) -> _Number | None:
    """Return the sum of the known amounts: None if all are None, and 0 if there are none."""
    given = list(amounts)
    known = [amount for amount in given if amount is not None]
    return sum(known) if known or not given else None


def by_key(pairs: Iterable[tuple[str, _Number | None]]) -> dict[str, _Number]:
    """Return the sum for each key, the largest first."""
    sums: dict[str, _Number] = defaultdict(int)
    for key, amount in pairs:
        if amount is not None:
            sums[key] += amount
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def by_module(pairs: Iterable[tuple[str | None, _Number | None]]) -> dict[str, _Number]:
    """Return the sum for each module, including its submodules."""
    own = by_key((path, amount) for path, amount in pairs if path is not None)
    return by_key((outer, amount) for path, amount in own.items() for outer in enclosing(path))


def timeline_of(values: Iterable[Value], length: int, *, counts: bool = False) -> list[int]:
    """Return the bytes in memory at each of ``length`` nodes, or with ``counts`` the values."""
    changes = [0] * (length + 1)
    for value in values:
        size = 1 if counts else value.bytes or 0
        changes[value.birth or 0] += size
        changes[length if value.death is None else value.death + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.bytes or 0 for value in values)
