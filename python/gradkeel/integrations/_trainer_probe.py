"""The loss debugger as a callback of the transformers Trainer."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from gradkeel._compat.trainers import calling_trainer, loss_of_batch, wrap_method
from gradkeel._errors import UnusableError, needing_extra
from gradkeel._tracing import map_tensors
from gradkeel.integrations._probe import ProbeCallback

with needing_extra("transformers"):
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
    from transformers import TrainingArguments as Arguments


class LossDebuggerCallback(ProbeCallback, TrainerCallback):
    """Diagnoses a batch that gives a NaN or inf gradient, and stops before the optimizer step.

    ``Trainer.train()`` then raises :class:`~gradkeel.NonFiniteGradientError` on every rank. The
    error holds the report.

    Args:
        terms: A function ``terms(model, batch)`` that returns a dict of loss terms by name. By
            default, the Trainer's own loss is the only term. It is required with ``batch``.
        batch: A fixed probe batch to check periodically, instead of checking every training batch.
            It is moved to the training device.
        every: Check the probe batch once in this many optimizer steps. By default, it is checked at
            the end of each epoch. This requires ``batch``.
        **settings: Keyword arguments for :class:`~gradkeel.LossDebugger`.

    Attributes:
        debugger: The LossDebugger, with its ``logs`` and ``last_report``. It is None until training
            begins.
    """

    __module__ = "gradkeel.integrations.transformers"

    _undo: Callable[[], None] = staticmethod(lambda: None)

    def on_train_begin(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._undo()  # An earlier run may have ended in an exception.
        trainer, _ = calling_trainer(Trainer)
        self._begin(given["model"], state.global_step, trainer and trainer.accelerator.scaler)
        if not self._has_probe:
            if trainer is None:
                raise UnusableError(
                    "LossDebuggerCallback must be called by a Trainer unless it has a probe batch: "
                    "pass it in callbacks=[...]"
                )
            self._watch_batches(trainer, given["model"])

    def on_train_end(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._undo()

    def on_step_end(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._is_due(state.global_step):
            self._probe(args, state, given["model"])

    def on_epoch_end(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._probes_at_epoch_end:
            self._probe(args, state, given["model"])

    def _watch_batches(self, trainer: Trainer, model: nn.Module) -> None:
        def training_step(
            method: Callable[..., Any], wrapped: Any, inputs: Any, *args: Any, **kwargs: Any
        ) -> Any:
            def own_loss() -> Any:
                return loss_of_batch(trainer, model.train(), inputs, *args, **kwargs)

            state = trainer.state
            terms = self._terms_on(trainer.args, model, inputs) if self._terms else own_loss
            self._watch(terms, state.global_step)
            try:
                loss = method(wrapped, inputs, *args, **kwargs)
                self._review(loss, state.global_step, int(state.epoch or 0))
            finally:
                self._stop_watching()
            return loss

        self._undo = wrap_method(trainer, "training_step", training_step)

    def _probe(self, args: Arguments, state: TrainerState, model: nn.Module) -> None:
        epoch = max(math.ceil(state.epoch or 0) - 1, 0)
        self._check(self._terms_on(args, model, self._batch), state.global_step, epoch)

    def _terms_on(self, args: Arguments, model: nn.Module, batch: Any) -> Callable[[], Any]:
        # The check restores the objects that it finds in the closure, so put the user's function
        # there directly.
        user_terms, device = self._terms, args.device

        def terms() -> Any:
            assert user_terms
            model.train()  # Evaluation leaves the model in eval mode. The check restores the mode.
            # A tokenizer's BatchEncoding is a Mapping, but not a dict.
            plain = dict(batch) if isinstance(batch, Mapping) else batch
            return user_terms(model, map_tensors(lambda tensor: tensor.to(device), plain))

        return terms
