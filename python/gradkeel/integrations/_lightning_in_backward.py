"""Stepping in the backward pass under Lightning."""

from contextlib import AbstractContextManager

from torch import Tensor

from gradkeel._compat.trainers import is_accumulating, unwrap_optimizer
from gradkeel._errors import UnusableError, needing_extra
from gradkeel.optim import BGEAdam

with needing_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities.model_helpers import is_overridden


class StepInBackwardCallback(Callback):
    """Makes BGEAdam update each parameter during the backward pass, to save gradient memory.

    The callback runs the last backward pass of each optimizer step inside
    :meth:`gradkeel.BGEAdam.step_in_backward`, which frees each gradient as soon as it has been
    used. Lightning therefore cannot clip or log the gradients. To clip, pass ``spike_clip`` to
    BGEAdam. To log the gradient norm, read the optimizer's ``grad_norm`` or add a MonitorCallback.

    Training raises a RuntimeError at its start if the optimizer is not a BGEAdam, or if it uses
    manual optimization, Lightning's gradient clipping or a GradScaler.
    """

    __module__ = "gradkeel.integrations.lightning"

    def __init__(self) -> None:
        self._block: AbstractContextManager[None] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if obstacle := _find_obstacle(trainer, pl_module):
            raise UnusableError(f"cannot use StepInBackwardCallback: {obstacle}")

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if not is_accumulating(trainer):
            block = unwrap_optimizer(trainer.optimizers[0]).step_in_backward()
            block.__enter__()
            self._block = block

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        block, self._block = self._block, None
        if block:
            block.__exit__(None, None, None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        block, self._block = self._block, None
        if block:
            block.__exit__(type(exception), exception, exception.__traceback__)


def _find_obstacle(trainer: Trainer, module: LightningModule) -> str | None:
    if not module.automatic_optimization:
        return (
            "the module uses manual optimization. Put its manual_backward() call inside "
            "`with optimizer.step_in_backward():` instead"
        )
    if not (trainer.optimizers and isinstance(unwrap_optimizer(trainer.optimizers[0]), BGEAdam)):
        return "configure_optimizers() must return a gradkeel.BGEAdam"
    if trainer.gradient_clip_val or is_overridden("configure_gradient_clipping", module):
        return (
            "the gradients are freed before Lightning could clip them. Remove gradient_clip_val "
            "and configure_gradient_clipping(), and pass spike_clip=2.0 to BGEAdam in their place"
        )
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) and scaler.is_enabled():
        return (
            "a GradScaler must unscale and check all gradients before the first update. Use "
            "precision='bf16-mixed' or 'bf16-true', which need no GradScaler"
        )
    return None
