"""Counting the steps that met a NaN or inf gradient, and deciding when to speak of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradkeel._backends.rule import Reading, found_nonfinite
from gradkeel._errors import NonFiniteGradientError, warn
from gradkeel.optim._parameters import describe
from gradkeel.optim._settings import Group, Policy

_MAX_NAMES_SHOWN = 3
_MAX_NEW_CULPRIT_WARNINGS = 3


@dataclass
class SkipLog:
    """Warns when new parameters are to blame, a few times, and at the 10th, 100th, ... skip."""

    total: int = 0
    consecutive: int = 0
    announced: set[str] = field(default_factory=set)

    def record(self, reading: Reading, groups: Sequence[Group], policy: Policy) -> None:
        """Note what one step found in its gradients."""
        if not found_nonfinite(reading):
            self.consecutive = 0
            return
        self.total += 1
        self.consecutive += 1
        _, culprits, _ = reading
        names = ", ".join(describe(groups, param) for param in culprits[:_MAX_NAMES_SHOWN])
        if len(culprits) > _MAX_NAMES_SHOWN:
            names += f" and {len(culprits) - _MAX_NAMES_SHOWN} more"
        found = f"NaN or inf in the gradient of {names or 'a parameter on another rank'}"

        if policy.nonfinite == "raise":
            raise NonFiniteGradientError(
                f"{found}; nothing was updated. Pass nonfinite='skip_step' to skip such steps"
            )
        limit = policy.max_consecutive_skips
        if limit is not None and self.consecutive >= limit:
            raise NonFiniteGradientError(
                f"{found}, which makes {self.consecutive} skips in a row. Check the loss and the "
                "inputs, lower the learning rate, or raise max_consecutive_skips"
            )
        is_news = names not in self.announced and len(self.announced) < _MAX_NEW_CULPRIT_WARNINGS
        if is_news:
            self.announced.add(names)
        if is_news or str(self.total).rstrip("0") == "1":
            skipped = "the whole step" if policy.skips_whole_step else "each such tensor"
            warn(
                f"BGEAdam found {found} and skipped {skipped} (skip {self.total}; not every skip "
                "warns, performance_stats() counts them)"
            )
