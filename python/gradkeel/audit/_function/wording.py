"""A defect in plain words: how far off the gradient is, and then the evidence."""

import math
from collections.abc import Iterable, Sequence

from gradkeel.audit._function.case_results import Defect
from gradkeel.audit._function.differences import Reading, Slopes

# Two factors that are this close, relative to how wrong they are, read alike in a message.
_SAME_FACTOR = 0.02
_REMEDY = (
    "If the function is not meant to support double backward, decorate backward with "
    'once_differentiable, or pass config={"second_order": False}'
)


def message_of(defect: Defect, alike: Iterable[Defect] = ()) -> str:
    """Return the message for a defect. ``alike`` are others of the same check and input.

    For a scalar, any wrong gradient is off by some factor. Only the other cases can show whether
    that factor is constant.
    """
    remedy = _REMEDY if defect.check == "second_order" else defect.case.advice
    remedy = remedy and f". {remedy}"
    if not isinstance(slopes := defect.evidence, Slopes):
        return defect.message.removesuffix("." if remedy else "") + remedy
    evidence = (x.evidence for x in (defect, *alike))
    readings = [reading for x in evidence if isinstance(x, Slopes) for reading in x.readings]
    if defect.case.shown:  # Tied values have too few directions to show a constant factor.
        return f"{defect.message} is wrong. {slopes}{remedy}"
    return f"{defect.message} {_how_wrong(slopes, readings)}. {slopes}{remedy}"


def _how_wrong(shown: Slopes, readings: Sequence[Reading]) -> str:
    if Reading(shown.claimed, shown.measured, shown.error).is_flat:
        return "is not zero where it should be zero"
    if shown.claimed == 0:
        return "is zero where it should not be"
    if (factor := _common_factor(readings)) is None:
        share = _percent(abs(shown.claimed / shown.measured - 1))
        return f"is off by a varying amount, here by {share}"
    if math.isclose(factor, -1, rel_tol=1e-3):
        return "has the wrong sign"
    if not 0.1 < factor < 1.995:
        return f"is {factor:.3g} times what it should be"
    return f"is {_percent(abs(factor - 1))} too {'large' if factor > 1 else 'small'}"


def _common_factor(readings: Sequence[Reading]) -> float | None:
    """Return the ratio of autograd's slope to the measured one, if it is the same throughout."""
    best = min((x for x in readings if not x.is_flat), key=lambda x: x.margin / abs(x.measured))
    factor = best.claimed / best.measured
    leeway = _SAME_FACTOR * min(abs(factor), abs(factor - 1))
    leeway += abs(factor * best.margin / best.measured)
    is_common = all(
        abs(x.claimed - factor * x.measured) <= leeway * abs(x.measured) + abs(factor) * x.margin
        for x in readings
    )
    return factor if is_common else None


def _percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
