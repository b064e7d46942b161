"""Choosing the cheapest combination of changes that fits."""

import bisect
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

from torch.optim import Optimizer

from gradkeel._errors import explained
from gradkeel.graph._graph import Graph
from gradkeel.graph._planning import structure
from gradkeel.graph._planning.peaks import Peaks, is_adam, needs_bge_adam
from gradkeel.graph._planning.setups import Setup
from gradkeel.optim import BGEAdam

# The relative cost of each change in time, effort and risk to the result. Doubling the number of
# ranks costs more than all other changes together.
_COSTS = {
    "fused": 0.1,
    "state_bits": 1,
    "step_in_backward": 2,
    "chunked_loss": 4,
    "autocast": 5,
    "accumulation": 7,
    "checkpointing": 20,
}
_COST_OF_8_BITS, _COST_OF_OTHER_STATISTICS, _COST_OF_A_RANK = 2, 20, 100
# When nothing fits, a change that lowers the peak by less than this fraction is left out.
_NEGLIGIBLE = 0.002


class Search:
    """The changes that apply to one step.

    Attributes:
        notes: Why a change that was tried could not be made.
    """

    def __init__(
        self,
        peaks: Peaks,
        graph: Graph,
        optimizer: Optimizer | None,
        batch_size: int | None,
        max_ranks: int,
        exclude: Collection[str],
    ) -> None:
        self._peaks, self._batch_size = peaks, batch_size or 1
        self._has_batch_statistics = structure.has_batch_statistics(graph)
        self.notes: list[str] = []
        groups = optimizer.param_groups if optimizer else []
        widest = max((group.get("state_bits", 32) for group in groups), default=32)
        # BGEAdam has neither amsgrad nor Adam's L2 penalty.
        can_switch = isinstance(optimizer, BGEAdam) or (is_adam(optimizer) and not any(
            x["amsgrad"] or (x["weight_decay"] and not x["decoupled_weight_decay"]) for x in groups
        ))  # fmt: skip
        smallest = 1 + self._has_batch_statistics
        can_split = not peaks.why_batch_is_fixed and self._batch_size > smallest
        choices: dict[str, list[Any]] = {
            "fused": [True] * (is_adam(optimizer) and not all(x["fused"] for x in groups)),
            "step_in_backward": [True] * can_switch,
            "state_bits": [bits for bits in (16, 8) if can_switch and bits < widest],
            "chunked_loss": [True] * bool(peaks.head),
            "autocast": [True] * structure.has_float32_products(graph),
            "accumulation": [smallest] * can_split,
            "checkpointing": [len(peaks.blocks)] * bool(peaks.blocks),
            "sharding": sorted(
                {min(2**x, max_ranks) for x in range(1, max_ranks.bit_length() + 1)} - {1}
            ),
        }
        self._choices = {kind: [] if kind in exclude else own for kind, own in choices.items()}

    def cheapest(self, budget: int) -> Setup:
        """Return the cheapest setup that fits, or the one with the lowest peak if none fits.

        A setup is chosen by its estimated peak, and then captured. If the captured peak is over the
        budget, the search is repeated with a lower target.
        """
        margin = 0
        while True:
            setup = self._first_within(budget - margin)
            if setup is None:
                lowest = min(map(self._estimate, self._setups()))
                floor = self._first_within(math.ceil(lowest * (1 + _NEGLIGIBLE)))
                if floor is not None and self._capture(floor):
                    return floor
                continue
            estimate = self._peaks.peak(setup)
            if self._capture(setup):
                if (peak := self._peaks.peak(setup)) <= budget:
                    return setup
                margin = max(2 * margin, peak - estimate)

    def _setups(self) -> list[Setup]:
        values = ([Setup._field_defaults[kind], *self._choices[kind]] for kind in Setup._fields)
        # Stepping in backward saves nothing with accumulation, which keeps all gradients anyway.
        setups = (
            setup
            for setup in map(Setup._make, itertools.product(*values))
            if not (setup.step_in_backward and setup.accumulation)
            if not (setup.fused and needs_bge_adam(setup))
        )
        return sorted(setups, key=self._cost)

    def _cost(self, setup: Setup) -> float:
        cost = sum(_COSTS.get(kind, 0) for kind in setup.kinds()) + _COST_OF_A_RANK * setup.sharding
        cost += _COST_OF_OTHER_STATISTICS * bool(setup.accumulation and self._has_batch_statistics)
        return cost + _COST_OF_8_BITS * (setup.state_bits == 8)

    def _first_within(self, limit: int) -> Setup | None:
        """Return the cheapest setup that fits, with the fewest checkpoints and micro-batches."""
        setup = next((x for x in self._setups() if self._estimate(x) <= limit), None)
        if setup and setup.checkpointing:
            counts = [setup._replace(checkpointing=x + 1) for x in range(setup.checkpointing)]
            setup = counts[_first(counts, lambda x: self._estimate(x) <= limit)]
        if setup and (smallest := setup.accumulation):
            batch = self._batch_size
            sizes = {-(batch // -count) for count in range(2, batch + 1)}
            # Batch norm cannot compute statistics if the last micro-batch has only one example.
            sizes = {size for size in sizes if size >= smallest and not 0 < batch % size < smallest}
            splits = [setup._replace(accumulation=x) for x in sorted(sizes, reverse=True)] or [
                setup
            ]
            setup = splits[_first(splits, lambda x: self._estimate(x) <= limit)]
        return setup

    def _estimate(self, setup: Setup) -> float:
        if setup.autocast and not self._choices["autocast"]:
            return math.inf
        try:
            return self._peaks.peak(setup)
        except Exception as error:
            if not setup.autocast:  # Only autocast's estimate runs the model again.
                raise
            self._give_up("autocast", error)
            return math.inf

    def _capture(self, setup: Setup) -> bool:
        """Return whether the model runs with these changes. If not, drop the change that fails."""
        try:
            self._peaks.capture(setup)
        except Exception as error:
            *others, last = setup.of_the_passes().kinds()
            if not others or self._capture(setup.without(last)):
                self._give_up(last, error)
            return False
        return True

    def _give_up(self, kind: str, error: Exception) -> None:
        self._choices[kind] = []
        self.notes.append(
            f"The plan does not use {kind}, because with that change the step {explained(error)}"
        )


def _first(setups: list[Setup], fits: Callable[[Setup], bool]) -> int:
    """Return the index of the first setup that fits, or the last. Later setups must fit too."""
    return min(bisect.bisect_left(setups, True, key=fits), len(setups) - 1)
