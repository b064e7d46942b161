"""What a rule is given, and what it gives back."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from gradkeel._arguments import check_choice, check_count, check_flag
from gradkeel.monitor._arrays import Columns, Floats, Mask
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.windows import Windows


@dataclass(frozen=True)
class Settings:
    """The arguments that GradientMonitor and NormTracker share."""

    rules: Literal["robust", "classic"]
    enable_adaptive_thresholds: bool
    vanishing_threshold: float
    exploding_threshold: float
    stability_threshold: float
    anomaly_threshold: float
    history_window_size: int

    def __post_init__(self) -> None:
        check_choice("rules", self.rules, ("robust", "classic"))
        check_flag("enable_adaptive_thresholds", self.enable_adaptive_thresholds)
        for name in ("stability_threshold", "anomaly_threshold"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
                raise ValueError(f"{name} must be a number from 0 to 1; got {value!r}")
        low, high = self.vanishing_threshold, self.exploding_threshold
        if not (all(isinstance(x, numbers.Real) for x in (low, high)) and 0 <= low < high):
            raise ValueError(
                "the thresholds must be numbers with 0 <= vanishing_threshold < "
                f"exploding_threshold; got {low!r} and {high!r}"
            )
        check_count("history_window_size", self.history_window_size, 10, 10_000)


class Finding(NamedTuple):
    """The layers in which one cause holds at this step, with the evidence for every layer.

    Attributes:
        usual: The normal level of ``value``. The alert's size is ``value / usual``.
        details: What else the cause's words refer to, and ``since`` for a slow change. Each is
            one value, or an array with one for each layer.
        blame: The alert's ``layer`` is the one where this is highest. By default, it is the one
            that is farthest from its threshold.
    """

    cause: Cause
    holds: Mask
    value: Floats
    threshold: Floats | float | None
    usual: Floats | float | None = None
    details: Mapping[str, Any] = MappingProxyType({})
    blame: Floats | None = None


class Rule:
    """One test of a step's columns.

    Every step has ``is_watched``, ``has_gradient``, ``norm`` (0 without a gradient), and
    ``usable_norm``, which is NaN unless the layer is watched and has a finite gradient. Its
    number is ``step``, in an array of no dimensions.

    Attributes:
        reads: The other columns that it needs. It is passed over at a step that lacks one.
        memory: Arrays with the layers along their last dimension. They follow their layers when
            the model changes, and are saved under their names, after ``state_prefix``.
    """

    reads: frozenset[str] = frozenset()
    state_prefix = ""

    def __init__(self, layers: int) -> None:
        self.memory: dict[str, Floats] = {}

    def check(self, columns: Columns) -> list[Finding]:
        """Return what it finds. It may add columns, for the results and for later rules."""
        raise NotImplementedError


class NormRules(Rule):
    """The tests of a norm against its history. They add the thresholds, the scores and the trend.

    Attributes:
        quiet_steps: A condition must be absent for this many steps before it can alert again.
        joins_findings: Whether its findings in many layers at once make one alert.
        windows: The recent norms, which are saved along with the memory.
    """

    state_prefix = "rules."
    quiet_steps: int
    joins_findings: bool
    windows: Windows

    def start_from(self, history: Floats) -> None:
        """Learn from the usable norms of an earlier run, with a row for each step."""
        raise NotImplementedError


def beyond_thresholds(norms: Floats, lower: Floats, upper: Floats, usual: Floats) -> list[Finding]:
    return [
        Finding(Cause.TOO_LARGE, norms > upper, norms, upper, usual),
        Finding(Cause.TOO_SMALL, norms < lower, norms, lower, usual),
    ]
