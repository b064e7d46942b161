"""The loss debugger as a callback of the transformers Trainer."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from gradkeel._errors import needing_extra
from gradkeel._tracing import map_tensors
from gradkeel.integrations._probe import ProbeCallback

with needing_extra("transformers"):
    from transformers import TrainerCallback, TrainerControl, TrainerState
    from transformers import TrainingArguments as Arguments


class LossDebuggerCallback(ProbeCallback, TrainerCallback):
    """Checks the loss's terms on a probe batch, and stops training at a NaN or inf gradient.

    ``train()`` then raises NonFiniteGradientError, with the report, on every rank.

    Args:
        terms: Takes the model and the batch, and returns the terms by name.
        batch: Its tensors are moved to the model's device.
        every: Check after this many optimizer steps. By default, at each epoch's end.
        **settings: Those of :class:`~gradkeel.LossDebugger`.

    Attributes:
        debugger: With its ``logs`` and ``last_report``, once training has begun.
    """

    __module__ = "gradkeel.integrations.transformers"

    def on_train_begin(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._begin(given["model"], state.global_step)

    def on_step_end(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._is_due(state.global_step):
            self._probe(args, state, given["model"])

    def on_epoch_end(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._every is None:
            self._probe(args, state, given["model"])

    def _probe(self, args: Arguments, state: TrainerState, model: nn.Module) -> None:
        # A tokenizer's batch is a mapping, but no dict.
        batch = dict(self._batch) if isinstance(self._batch, Mapping) else self._batch
        batch = map_tensors(lambda tensor: tensor.to(args.device), batch)
        epoch = max(math.ceil(state.epoch or 0) - 1, 0)
        # Named in the closure, so that the check puts back what the user's function refers to.
        user_terms = self._terms

        def terms() -> Any:
            model.train()  # An evaluation leaves it otherwise. The check puts the mode back.
            return user_terms(model, batch)

        self._check(terms, state.global_step, epoch)
