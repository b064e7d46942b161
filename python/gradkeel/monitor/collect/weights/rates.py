"""Each layer's parameter group and learning rate."""

import math
import numbers
from typing import Any

import numpy as np
from torch import Tensor

from gradkeel.monitor.collect.layers import Layers, param_groups
from gradkeel.monitor.collect.sample import Batches, Collector, Ending, Inbox, Sample


class LearningRates(Collector):
    """Fills in ``lr``, and for the rules ``group`` (from 1, or 0 for none) and ``planned_lr``.

    At first, ``earlier_steps`` tells whether the optimizer has trained before.
    """

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers)
        self._layers = layers
        self._earlier: tuple[Inbox, Any] | None = None
        self._is_new = True

    def see_weights(self) -> None:
        if self._is_new and (optimizer := self._layers.optimizer):
            state = next(filter(None, optimizer.state.values()), {"step": 0})
            self._earlier = Inbox(), np.ones(1)
            if isinstance(state, dict):
                _receive_number(self._earlier[0], state.get("step", 1), self._earlier[1], 0)
        self._is_new = False

    def collect(self, sample: Sample, batches: Batches) -> None:
        groups = param_groups(self._layers.optimizer)
        sample.late_columns["group"] = self._layers.group_numbers
        sample.held[self] = rates = np.full((2, len(groups) + 1), np.nan)
        for number, group in enumerate(groups, 1):
            _receive_number(sample, group.get("lr"), rates, (0, number))
            # Schedulers leave these in the group.
            _receive_number(
                sample, group.get("max_lr", group.get("initial_lr")), rates, (1, number)
            )

    def see_ending(self, sample: Sample, batches: Batches) -> None:
        if sample.ending is Ending.STEP and not sample.is_after_update:
            self.collect(sample, batches)  # A loop may set the rate just before its step.
        if self._earlier:
            inbox, sample.late_columns["earlier_steps"] = self._earlier
            sample.adopt(inbox)
            self._earlier = None

    def finish_late(self, sample: Sample) -> None:
        late = sample.late_columns
        late["lr"], late["planned_lr"] = sample.held[self].take(late["group"], axis=1, mode="clip")


def _receive_number(inbox: Inbox, value: object, destination: Any, where: Any) -> None:
    if isinstance(value, Tensor) and value.numel() == 1:
        number = value.detach().reshape(())
        inbox.receive(number.double() if number.is_cuda else float(number), destination, where)
    else:
        destination[where] = value if isinstance(value, numbers.Real) else math.nan
