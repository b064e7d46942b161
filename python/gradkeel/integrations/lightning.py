"""The gradient monitor and the loss debugger as Lightning callbacks."""

from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from gradkeel._errors import needing_extra
from gradkeel.losses._probe import Probe
from gradkeel.monitor import GradientMonitor
from gradkeel.monitor._hooks import unwrap
from gradkeel.monitor._layers import choose_layers
from gradkeel.monitor._sample import Sample

with needing_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer

__all__ = ["LossDebuggerCallback", "MonitorCallback"]


class MonitorCallback(Callback):
    """Watches a Trainer's gradients, unscaled and before it clips them.

    Its state goes into each checkpoint. Several optimizers get a monitor each, for their own
    parameters, with a numbered folder in ``log_dir``.

    Args:
        **settings: Those of :class:`~gradkeel.GradientMonitor`.

    Attributes:
        monitors: By the optimizer's index, once training has begun.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self.monitors: dict[int, GradientMonitor] = {}
        self._saved: dict[str, Any] = {}
        self._held: dict[int, Sample | None] = {}

    @property
    def monitor(self) -> GradientMonitor | None:
        """That of the first optimizer."""
        return next(iter(self.monitors.values()), None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.monitors, self._held = {}, {}
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        for index, optimizer in enumerate(trainer.optimizers):
            settings: dict[str, Any] | None = self._settings
            if len(trainer.optimizers) > 1:
                settings = _for_one_of_several(self._settings, pl_module, optimizer, index)
            if settings is None:
                continue
            monitor = GradientMonitor(pl_module, optimizer, scaler=scaler, **settings)
            self.monitors[index] = monitor
            if saved := self._saved.get(str(index)):
                monitor.load_state_dict(saved)
            elif trainer.global_step and len(trainer.optimizers) == 1:
                monitor._number_next_step(trainer.global_step)
        self._saved = {}

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A module that steps by hand also clips by hand, with no callback before it does.
        if not pl_module.automatic_optimization:
            self._held = {index: x._look_ahead() for index, x in self.monitors.items()}

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # If nothing can clip, the optimizer's own hook sees the same, and BGEAdam shares its read.
        may_clip = trainer.gradient_clip_val or any(
            getattr(type(pl_module), hook) is not getattr(LightningModule, hook)
            for hook in ("configure_gradient_clipping", "on_before_optimizer_step")
        )
        for index, monitor in self.monitors.items():
            if monitor._optimizer is not unwrap(optimizer):
                continue
            if index in self._held:
                monitor._commit(self._held.pop(index))
            elif may_clip:
                monitor.update()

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


class LossDebuggerCallback(Probe, Callback):
    """Checks the loss's terms on a probe batch, and stops training at a NaN or inf gradient.

    It takes the arguments of :class:`gradkeel.integrations.transformers.LossDebuggerCallback`.
    ``terms`` gets the LightningModule, and runs in the Trainer's precision.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(pl_module, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._is_due(trainer.global_step):
            self._probe(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._every is None:
            self._probe(trainer, pl_module)

    def _probe(self, trainer: Trainer, module: LightningModule) -> None:
        def terms() -> Any:
            batch = trainer.precision_plugin.convert_input(self._batch)
            batch = module.transfer_batch_to_device(batch, module.device, 0)
            with trainer.precision_plugin.train_step_context():
                return self._terms(module, batch)

        self._check(terms, trainer.global_step, trainer.current_epoch)


def _for_one_of_several(
    settings: dict[str, Any], module: LightningModule, optimizer: Optimizer, index: int
) -> dict[str, Any] | None:
    """Return the settings for this optimizer's parameters, or None if the filter leaves none."""
    own = {id(param) for group in optimizer.param_groups for param in group["params"]}
    layers = choose_layers(module, settings.get("name_filter"))
    names = {name for name, param in layers.items() if id(param) in own}
    log_dir = settings.get("log_dir") and Path(settings["log_dir"], str(index))
    return settings | {"name_filter": names.__contains__, "log_dir": log_dir} if names else None
