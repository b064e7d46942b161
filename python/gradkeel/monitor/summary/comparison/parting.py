"""Where two runs part, from one pass over their steps."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradkeel.monitor._results import Step
from gradkeel.monitor.summary.comparison.differences import Difference, Matcher

# Runs on a GPU often differ by rounding from their first step. This much more is a real gap.
CLEAR_GAP = 0.01


class Parting(NamedTuple):
    """A step at which two runs differ.

    Attributes:
        previous_step: The one before it that both have, if any.
        differences: The most upstream first.
    """

    step: int
    previous_step: int | None
    differences: list[Difference]


def find_partings(
    first: Iterable[Step], second: Iterable[Step], matcher: Matcher
) -> tuple[Parting | None, Parting | None]:
    """Return the first difference of any size, and the first of more than CLEAR_GAP."""
    exact, previous = None, None
    for ours, theirs in _shared_steps(iter(first), iter(second)):
        if not exact and (found := matcher.differences(ours, theirs, 0)):
            exact = Parting(ours.number, previous, found)
        if exact and (found := matcher.differences(ours, theirs, CLEAR_GAP)):
            return exact, Parting(ours.number, previous, found)
        previous = ours.number
    return exact, None


def _shared_steps(first: Iterator[Step], second: Iterator[Step]) -> Iterator[tuple[Step, Step]]:
    theirs = next(second, None)
    for ours in first:
        while theirs and theirs.number < ours.number:
            theirs = next(second, None)
        if not theirs:
            return
        if theirs.number == ours.number:
            yield ours, theirs
