"""What a set of rules is given, and what it gives back."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._causes import Cause
from gradkeel.monitor._windows import Floats, Windows

Mask = NDArray[np.bool_]

# A step's time goes to the number of numpy calls, and this takes a third as long as ``any()``.
has_any = np.count_nonzero


class Finding(NamedTuple):
    """The layers in which one cause holds at this step, with the evidence for every layer."""

    cause: Cause
    holds: Mask
    value: Floats
    threshold: Floats | float | None


class Assessment(NamedTuple):
    """One step, with an entry for each layer."""

    findings: list[Finding]
    vanishing_threshold: Floats
    exploding_threshold: Floats
    z_score: Floats
    anomaly_score: Floats
    stability_score: Floats
    trend: Floats


class Rules(Protocol):
    # A condition must be away for this many steps before it is news again.
    quiet_steps: int
    # Whether its findings in many layers at once make one alert.
    joins_findings: bool
    # These two are all of its state.
    windows: Windows
    memory: dict[str, Floats]

    def assess(self, norms: Floats) -> Assessment:
        """Take a step's norms. NaN stands for a layer that has no usable one."""

    def start_from(self, history: Floats) -> None:
        """Learn from the rows of an earlier run."""


def beyond_thresholds(norms: Floats, lower: Floats, upper: Floats) -> list[Finding]:
    return [
        Finding(Cause.TOO_LARGE, norms > upper, norms, upper),
        Finding(Cause.TOO_SMALL, norms < lower, norms, lower),
    ]
