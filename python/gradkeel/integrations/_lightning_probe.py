"""The loss debugger as a Lightning callback."""

import inspect
from typing import Any

from torch import Tensor

from gradkeel._compat.trainers import scaler_of, unscaled_loss, wrap_method
from gradkeel._errors import UnusableError, needing_extra
from gradkeel.integrations._probe import ProbeCallback

with needing_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer


class LossDebuggerCallback(ProbeCallback, Callback):
    """Diagnoses a batch that gives a NaN or inf gradient, and stops before the optimizer step.

    ``Trainer.fit()`` then raises :class:`~gradkeel.NonFiniteGradientError`, which holds the report.

    Args:
        terms: A function ``terms(module, batch)`` that returns a dict of loss terms by name. It
            gets the LightningModule, and runs in the Trainer's precision. By default, the loss from
            ``training_step`` is the only term. It is required with ``batch``, and with manual
            optimization.
        batch: A fixed probe batch to check periodically, instead of checking every training batch.
            It is moved to the module's device.
        every: Check the probe batch once in this many optimizer steps. By default, it is checked at
            the end of each epoch. This requires ``batch``.
        **settings: Keyword arguments for :class:`~gradkeel.LossDebugger`.

    Attributes:
        debugger: The LossDebugger, with its ``logs`` and ``last_report``. It is None until training
            begins.
    """

    __module__ = "gradkeel.integrations.lightning"

    _loss: Tensor

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._terms or pl_module.automatic_optimization):
            raise UnusableError(
                "with manual optimization, LossDebuggerCallback cannot rerun training_step to get "
                "the loss. Use LossDebuggerCallback(terms), where terms(module, batch) returns the "
                "loss terms"
            )
        self._begin(pl_module, trainer.global_step, scaler_of(trainer))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        def terms() -> Any:
            with trainer.precision_plugin.train_step_context():
                if self._terms:
                    return self._terms(pl_module, batch)
                return _loss_of_training_step(pl_module, batch, batch_idx)

        if not self._has_probe:
            self._watch(terms, trainer.global_step)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._watched:
            self._loss = unscaled_loss(trainer, loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watched:
            self._review(self._loss, trainer.global_step, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._stop_watching()
        if self._is_due(trainer.global_step):
            self._probe(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._probes_at_epoch_end:
            self._probe(trainer, pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop_watching()

    def _probe(self, trainer: Trainer, module: LightningModule) -> None:
        # The check restores the objects that it finds in the closure, so put the user's function
        # there directly.
        user_terms = self._terms

        def terms() -> Any:
            assert user_terms
            batch = trainer.precision_plugin.convert_input(self._batch)
            batch = module.transfer_batch_to_device(batch, module.device, 0)
            with trainer.precision_plugin.train_step_context():
                return user_terms(module, batch)

        self._check(terms, trainer.global_step, trainer.current_epoch)


def _loss_of_training_step(module: LightningModule, batch: Any, index: int) -> Any:
    count = len(inspect.signature(module.training_step).parameters)
    undo = wrap_method(module, "log", lambda *_, **__: None)  # Do not log the batch twice.
    try:
        output = module.training_step(*(batch, index)[: max(count, 1)])
    finally:
        undo()
    return output["loss"] if isinstance(output, dict) else output
