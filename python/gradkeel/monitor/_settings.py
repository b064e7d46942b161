"""The settings that the monitor and the tracker share."""

import numbers
from dataclasses import dataclass
from typing import Literal

from gradkeel._arguments import check_count, check_flag

MIN_WINDOW, MAX_WINDOW = 10, 10_000


@dataclass(frozen=True)
class Settings:
    rules: Literal["robust", "classic"]
    enable_adaptive_thresholds: bool
    vanishing_threshold: float
    exploding_threshold: float
    stability_threshold: float
    anomaly_threshold: float
    history_window_size: int

    def __post_init__(self) -> None:
        if self.rules not in ("robust", "classic"):
            raise ValueError(f"rules must be 'robust' or 'classic'; got {self.rules!r}")
        check_flag("enable_adaptive_thresholds", self.enable_adaptive_thresholds)
        for name in ("stability_threshold", "anomaly_threshold"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
                raise ValueError(f"{name} must be a number from 0 to 1; got {value!r}")
        low, high = self.vanishing_threshold, self.exploding_threshold
        if not (all(isinstance(x, numbers.Real) for x in (low, high)) and 0 <= low < high):
            raise ValueError(
                "vanishing_threshold must be a number from 0 up to exploding_threshold; "
                f"got {low!r} and {high!r}"
            )
        check_count("history_window_size", self.history_window_size, MIN_WINDOW, MAX_WINDOW)
