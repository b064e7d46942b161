"""Lightning callbacks to monitor gradients, debug the loss, and step in the backward pass."""

import textwrap
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradkeel._compat.trainers import (
    call_first,
    lightning_callbacks,
    scaler_of,
    steps_between_logs,
    unscaled_loss,
    unwrap_optimizer,
)
from gradkeel._dry_run import is_dry_run
from gradkeel._errors import needing_extra
from gradkeel.integrations._following import Digest, Followable
from gradkeel.integrations._lightning_in_backward import StepInBackwardCallback
from gradkeel.integrations._lightning_probe import LossDebuggerCallback
from gradkeel.monitor import GradientMonitor, OfOptimizer, watcher_of

with needing_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
    from lightning.pytorch.utilities.model_helpers import is_overridden

__all__ = ["LossDebuggerCallback", "MonitorCallback", "StepInBackwardCallback"]


class MonitorCallback(Followable, Callback):
    """Monitors the loss, gradients and parameter updates of a Lightning Trainer.

    Gradients are measured without the GradScaler's factor, and before they are clipped. The
    monitor's state is saved in each checkpoint. The main statistics and the alerts go to the
    Trainer's loggers, under keys that start with ``gradkeel/``.

    With several optimizers, each gets a monitor for its own parameters, which writes to
    ``log_dir/0``, ``log_dir/1`` and so on.

    Args:
        **settings: Keyword arguments for :class:`~gradkeel.GradientMonitor`, such as ``log_dir``.

    Attributes:
        monitors: A dict from each optimizer's index to its GradientMonitor. It is empty until
            training begins.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings
        self._digests: list[Digest] = []
        self._logged_step = 0
        self.monitors: dict[int, GradientMonitor] = {}
        self._saved: dict[str, Any] = {}
        self._looks_after_backward = self._looks_before_step = False
        self._last_step = -1
        self._losses: list[Tensor] = []

    @property
    def monitor(self) -> GradientMonitor | None:
        """The first optimizer's GradientMonitor, or None until training begins."""
        return next(iter(self.monitors.values()), None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.monitors, self._last_step = {}, -1
        self._digests, self._logged_step = [], trainer.global_step
        scaler = scaler_of(trainer)
        for index, optimizer in enumerate(trainer.optimizers):
            settings: dict[str, Any] | None = self._settings
            if len(trainer.optimizers) > 1:
                settings = _for_one_of_several(self._settings, pl_module, optimizer, index)
            if settings is None:
                continue
            monitor = GradientMonitor(pl_module, optimizer, scaler=scaler, **settings)
            self._digests.append(self._begin_digest(monitor, index if self.monitors else None))
            self.monitors[index] = monitor
            if saved := self._saved.get(str(index)):
                monitor.load_state_dict(saved)
            watcher_of(monitor).follow_trainer(lambda: trainer.global_step)
            if trainer.gradient_clip_algorithm != "value":
                watcher_of(monitor).max_norm = trainer.gradient_clip_val
        self._saved, self._losses = {}, []
        self._choose_when_to_look(trainer, pl_module)

    def _choose_when_to_look(self, trainer: Trainer, module: LightningModule) -> None:
        """Arrange to measure the gradients before any hook that could clip them.

        If there is no such hook, the monitor can reuse the statistics from BGEAdam's own step.
        """
        others = [x for x in lightning_callbacks(trainer) if not isinstance(x, MonitorCallback)]

        def is_hooked(hook: str) -> bool:
            if hasattr(Callback, hook) and any(is_overridden(hook, x, Callback) for x in others):
                call_first(trainer, self)
                return True
            return is_overridden(hook, module, LightningModule)

        # With manual optimization the module clips by itself, and no callback runs just before.
        self._looks_after_backward = (
            is_hooked("on_after_backward") or not module.automatic_optimization
        )
        hooks = "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"
        self._looks_before_step = any(
            [*map(is_hooked, hooks), trainer.gradient_clip_val, self._looks_after_backward]
        )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        for monitor in self.monitors.values():
            watcher_of(monitor).record(None, batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if loss.numel() == 1 and not is_dry_run():
            self._losses.append(unscaled_loss(trainer, loss))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._looks_after_backward:
            for monitor in self.monitors.values():
                watcher_of(monitor).hold()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # L-BFGS calls this hook at each evaluation of its closure. Only the first is recorded.
        if is_dry_run():
            return
        losses, self._losses = self._losses, []
        if self._last_step == trainer.global_step:
            return
        self._last_step = trainer.global_step
        for watcher in map(watcher_of, self.monitors.values()):
            if watcher.optimizer is unwrap_optimizer(optimizer):
                for loss in losses:
                    watcher.record(loss)
                if self._looks_before_step:
                    watcher.commit()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if pl_module.automatic_optimization:
            for monitor in self.monitors.values():
                watcher_of(monitor).drop_held()  # The next step may have no backward pass.
        every, step = steps_between_logs(trainer), trainer.global_step
        is_due = every > 0 and step // every > self._logged_step // every
        if is_due or any(digest.alerts for digest in self._digests):
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for monitor in self.monitors.values():
            watcher_of(monitor).flush()
        if any(digest.alerts for digest in self._digests):
            self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        self._logged_step, step = trainer.global_step, max(trainer.global_step - 1, 0)
        for digest in self._digests:
            values, text = digest.take()
            for logger in trainer.loggers if values else ():
                logger.log_metrics(values, step)
                if text:
                    _log_text(logger, f"{digest.prefix}/alert_text", text, step)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()

    def state_dict(self) -> dict[str, Any]:
        return {str(index): monitor.state_dict() for index, monitor in self.monitors.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def _close(self) -> None:
        for monitor in self.monitors.values():
            monitor.close()


def _log_text(logger: Any, tag: str, text: str, step: int) -> None:
    """Log the text of alerts to TensorBoard or Weights & Biases.

    Lightning's loggers have no common method for text, so other loggers get only the alert counts.
    """
    if isinstance(logger, TensorBoardLogger):
        logger.experiment.add_text(tag, textwrap.indent(text, "    "), step)
    elif isinstance(logger, WandbLogger):
        logger.log_text(tag, columns=["step", "alerts"], data=[[str(step), text]], step=step)


def _for_one_of_several(
    settings: dict[str, Any], module: LightningModule, optimizer: Optimizer, index: int
) -> dict[str, Any] | None:
    """Return the settings for this optimizer's parameters, or None if the filter leaves none."""
    name_filter = OfOptimizer(optimizer, settings.get("name_filter"))
    if not name_filter.accepts_any(module):
        return None
    log_dir = settings.get("log_dir") and Path(settings["log_dir"], str(index))
    return settings | {"name_filter": name_filter, "log_dir": log_dir}
