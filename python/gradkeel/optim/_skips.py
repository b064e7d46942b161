"""Counting the steps that met a NaN or inf gradient, and deciding when to warn or raise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._errors import SEE_LOSS_DEBUGGER, NonFiniteGradientError, warn
from gradkeel.optim._parameters import names_of
from gradkeel.optim._settings import Group, Policy

_MAX_NAMES_SHOWN = 3
_MAX_NEW_CULPRIT_WARNINGS = 3


class Outcome(NamedTuple):
    """What one step found, or what several replays of a captured step found."""

    norm: float  # at the last step
    steps: int
    skips: int
    last_skips: int  # in a row, up to the last step
    culprits: Sequence[Tensor]  # of the last skip
    is_invalid: bool = False


def culprits_among(params: Sequence[Tensor], l1: NDArray[np.float64]) -> list[Tensor]:
    """Return the parameters whose sum of magnitudes is not finite."""
    return [params[index] for index in np.flatnonzero(~np.isfinite(l1[: len(params)])).tolist()]


@dataclass
class SkipLog:
    """Warns when new parameters are to blame, a few times, and at the 10th, 100th, ... skip."""

    total: int = 0
    consecutive: int = 0
    announced: set[str] = field(default_factory=set)

    def record(
        self, outcome: Outcome, groups: Sequence[Group], policy: Policy
    ) -> NonFiniteGradientError | None:
        """Note what steps found in their gradients. Return the error to raise, if one is due."""
        is_unbroken = outcome.last_skips == outcome.steps
        self.consecutive = outcome.last_skips + (self.consecutive if is_unbroken else 0)
        if not outcome.skips:
            return None
        passes_power_of_ten = len(str(self.total + outcome.skips)) > len(str(self.total))
        self.total += outcome.skips
        names = names_of(groups, outcome.culprits, _MAX_NAMES_SHOWN)
        found = f"NaN or inf in the gradient of {names or 'a parameter on another rank'}"

        if policy.nonfinite == "raise":
            return NonFiniteGradientError(
                f"{found}; nothing was updated. Pass nonfinite='skip_step' to skip such steps. "
                + SEE_LOSS_DEBUGGER
            )
        limit = policy.max_consecutive_skips
        if limit is not None and self.consecutive >= limit:
            return NonFiniteGradientError(
                f"{found}. That makes {self.consecutive} skips in a row, and max_consecutive_skips "
                f"is {limit}. Check the loss and the inputs, lower the learning rate, or increase "
                "max_consecutive_skips. " + SEE_LOSS_DEBUGGER
            )
        is_news = names not in self.announced and len(self.announced) < _MAX_NEW_CULPRIT_WARNINGS
        if is_news:
            self.announced.add(names)
        if is_news or passes_power_of_ten:
            skipped = "the update of each affected parameter"
            if policy.skips_whole_step:
                skipped = "the whole step"
            elif any(group.get("single_pass") for group in groups):
                skipped = (
                    "those elements (or the whole parameter, if this step read its gradient twice "
                    "instead of in a single pass)"
                )
            warn(
                f"BGEAdam found {found} and skipped {skipped}. This is skip {self.total}; not "
                "every skip gives a warning, but performance_stats() counts them all. "
                f"{SEE_LOSS_DEBUGGER}"
            )
        return None
