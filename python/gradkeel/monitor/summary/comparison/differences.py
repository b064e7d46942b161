"""What differs between two runs at one step, with causes before their effects."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradkeel.monitor._arrays import Floats, Mask, has_any
from gradkeel.monitor._names import match_names
from gradkeel.monitor._results import MODULE_STATISTICS, Step

# The order in which a step makes its statistics. Thresholds and health are left out: they follow
# from the others and from the monitor's own settings.
STAGES = {
    "settings": ("trained", "lr"),
    "weights": ("earlier_weight_norm",),
    "forward": ("activation_rms", "activation_max", "attention_logit", "loss"),
    "backward": ("norm", "mean", "std", "min", "max", "zero_fraction", "entropy", "global_norm"),
    "clipping": ("global_clip_factor", "clip_factor", "skipped"),
    "update": ("beta1", "beta2", "update_norm", "unchanged_fraction", "weight_norm"),
}
_STAGE_OF = {statistic: stage for stage, own in STAGES.items() for statistic in own}
# Two of these can be a large share apart and mean nothing, because they are often close to zero.
_NEAR_ZERO = frozenset({"mean", "min", "max", "zero_fraction", "unchanged_fraction"})
_ROUNDING = 1e-4
# A gradient below this share of the largest may be all rounding, like that of a key's bias.
_FAINT = 1e-6


class Difference(NamedTuple):
    """One statistic that two runs have other values of.

    Attributes:
        statistic: A field or a scalar of the log, ``"trained"`` (1, or 0 for a frozen layer), or
            ``"earlier_weight_norm"``, for weight norms further apart than the updates explain.
        layer: The layer, module or loss term that the values are of, or None for the whole model.
        relative: Their distance over the larger one, or inf if one is not finite.
        differing: How many layers, modules or terms differ.
        compared: Of how many.
    """

    stage: str
    statistic: str
    layer: str | None
    values: tuple[float, float]
    relative: float
    differing: int
    compared: int


class _Pair(NamedTuple):
    statistic: str
    names: Sequence[str | None]
    values: Floats  # by run and name
    is_known: Mask


class Matcher:
    """Compares the steps of two runs, in the layers and the statistics that both have.

    Attributes:
        names: The shared layers, as the first run spells and orders them.
        places: Where each run has them.
    """

    def __init__(self, first: Sequence[str], second: Sequence[str]) -> None:
        others = {name: place for place, name in enumerate(match_names(second, set(first)))}
        shared = [(place, others[name]) for place, name in enumerate(first) if name in others]
        self.places = np.array(shared, np.intp).reshape(-1, 2).T
        self.names = [first[place] for place in self.places[0]]
        self._has_all_layers = len(first) == len(second) == len(shared)

    def differences(self, first: Step, second: Step, tolerance: float) -> list[Difference]:
        """Return what is more than this share apart, the most upstream first."""
        if self._is_copy(first, second):
            return []
        found = self._find(first, second, tolerance, _FAINT)
        return found if found or tolerance else self._find(first, second, 0, 0)

    def _is_copy(self, first: Step, second: Step) -> bool:
        """Tell quickly of most steps that hold no difference."""
        ours, theirs = self.places
        return first.scalars == second.scalars and all(
            column[ours].tobytes() == second.columns[field][theirs].tobytes()
            for field, column in first.columns.items()
        )

    @np.errstate(all="ignore")
    def _find(self, first: Step, second: Step, tolerance: float, faint: float) -> list[Difference]:
        pairs = [*self._of_scalars(first, second), *self._of_layers(first, second, faint)]
        found = [x for pair in pairs if (x := _difference(pair, tolerance))]
        stages = list(STAGES)
        found.sort(key=lambda x: (stages.index(x.stage), _place_in_stage(x)))
        # Two optimizers may measure the same weights differently. Other weights would show in more.
        if not any(x.stage in ("forward", "backward") for x in found):
            return [x for x in found if x.stage != "weights"]
        return found

    def _of_layers(self, first: Step, second: Step, faint: float) -> Iterator[_Pair]:
        def both(field: str) -> Floats:
            sides = zip((first, second), self.places, strict=True)
            return np.array([step.columns[field][places] for step, places in sides], float)

        is_trained = ~np.isnan(both("health"))
        yield _Pair("trained", self.names, is_trained * 1.0, np.ones(len(self.names), bool))
        is_shared, norms = is_trained[0] & is_trained[1], both("norm")
        largest = norms.max(axis=1, initial=0, where=np.isfinite(norms), keepdims=True)
        is_telling = is_shared & ~((norms > 0) & (norms < faint * largest)).all(axis=0)
        for field in filter(first.columns.__contains__, _STAGE_OF):
            values, is_known = both(field), is_shared if field == "lr" else is_telling
            # A trained layer always has a norm. In the other fields, NaN is what is not known.
            if field != "norm":
                is_known = is_known & ~np.isnan(values).any(axis=0)
            yield _Pair(field, self.names, values, is_known)

        # A log has the weights after the step. If the updates cannot have taken them this far
        # apart, they differed before it. BGEAdam, which has betas, measures them in its own way.
        weights, has_betas = both("weight_norm"), ~np.isnan(both("beta1"))
        reach = both("update_norm").sum(axis=0) + _ROUNDING * weights.max(axis=0)
        is_beyond = (np.abs(weights[0] - weights[1]) > reach) & (has_betas[0] == has_betas[1])
        weights = np.where(is_beyond, weights, 0)
        yield _Pair("earlier_weight_norm", self.names, weights, is_shared)

    def _of_scalars(self, first: Step, second: Step) -> Iterator[_Pair]:
        groups: dict[tuple[str, bool], dict[str | None, tuple[float, float]]] = {}
        for name, value in first.scalars.items():
            statistic, _, owner = name.partition("/")
            # The norm of other layers is no sign of other training.
            is_comparable = self._has_all_layers or statistic != "global_norm"
            if name in second.scalars and statistic in _STAGE_OF and is_comparable:
                group = groups.setdefault((statistic, bool(owner)), {})
                group[owner or None] = value, second.scalars[name]
        for (statistic, _), own in groups.items():
            values = np.array(list(own.values())).T
            yield _Pair(statistic, list(own), values, np.ones(len(own), bool))


def _difference(pair: _Pair, tolerance: float) -> Difference | None:
    statistic, names, (first, second), is_known = pair
    differs = is_known & (first != second) & ~(np.isnan(first) & np.isnan(second))
    if (tolerance and statistic in _NEAR_ZERO) or not has_any(differs):
        return None
    relative = np.abs(first - second) / np.maximum(np.abs(first), np.abs(second))
    relative[np.isnan(relative)] = math.inf
    if not len(places := np.flatnonzero(differs & (relative > tolerance))):
        return None
    stage, compared = _STAGE_OF[statistic], int(np.count_nonzero(is_known))
    if statistic in MODULE_STATISTICS:
        place = places[0]  # The forward pass carries a difference to the later modules.
    elif stage == "backward" and len(places) < compared and not tolerance:
        place = places[-1]  # The backward pass carries it to the earlier layers.
    else:
        place = places[relative[places].argmax()]
    values = float(first[place]), float(second[place])
    return Difference(
        stage, statistic, names[place], values, float(relative[place]), len(places), compared
    )


def _place_in_stage(found: Difference) -> tuple[int, int, bool]:
    # The statistic that differs in the most modules reaches furthest back, and a term of the loss
    # comes before their sum.
    reach = found.differing if found.statistic.startswith("activation") else 0
    return -reach, STAGES[found.stage].index(found.statistic), found.layer is None
