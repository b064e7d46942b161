"""The gradient monitor as a callback of the transformers Trainer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gradkeel._compat.trainers import calling_trainer, wrap_method
from gradkeel._errors import UnusableError, needing_extra
from gradkeel.integrations._following import Followable
from gradkeel.monitor import GradientMonitor, watcher_of

with needing_extra("transformers"):
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
    from transformers import TrainingArguments as Arguments

_STATE_FILE = "gradkeel_monitor.pt"


class MonitorCallback(Followable, TrainerCallback):
    """Monitors the loss, gradients and parameter updates of a transformers Trainer.

    Gradients are measured without the GradScaler's factor, and before the Trainer clips them. The
    monitor's state is saved in each checkpoint, and restored by ``resume_from_checkpoint``. The
    main statistics and the alerts are added to the Trainer's own logs, under keys that start with
    ``gradkeel/``.

    Args:
        **settings: Keyword arguments for :class:`~gradkeel.GradientMonitor`, such as ``log_dir``.

    Attributes:
        monitor: The GradientMonitor. It is None until training begins.
    """

    __module__ = "gradkeel.integrations.transformers"

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings
        self.monitor: GradientMonitor | None = None
        self._undos: list[Callable[[], None]] = []

    def on_train_begin(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._finish()  # An earlier run may have ended in an exception.
        trainer, checkpoint = calling_trainer(Trainer)
        if trainer is None:
            raise UnusableError(
                "MonitorCallback must be called by a Trainer: pass it in callbacks=[...]"
            )
        self.monitor = monitor = GradientMonitor(
            given["model"], given["optimizer"], scaler=trainer.accelerator.scaler, **self._settings
        )
        if checkpoint and (saved := checkpoint / _STATE_FILE).exists():
            monitor.load_state_dict(torch.load(saved, weights_only=True))
        watcher = watcher_of(monitor)
        watcher.follow_trainer(lambda: trainer.state.global_step)
        watcher.max_norm = args.max_grad_norm
        digest, losses = self._begin_digest(monitor), []

        # The Trainer calls no callback between a step's last backward pass and its clipping. Even
        # with max_grad_norm=0 it clips, to infinity, and that can spread one NaN to all layers.
        def training_step(
            method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
        ) -> Any:
            monitor.record(batch=inputs)
            loss = method(model, inputs, *args, **kwargs)
            # The Trainer has already scaled each loss, so that they sum to the step's loss.
            losses.append(loss.detach().float().mean())
            if trainer.accelerator.sync_gradients:
                monitor.record(loss=torch.stack(losses).sum())
                losses.clear()
                monitor.update()
            return loss

        # on_log would be too late, because the report_to callbacks run before the user's.
        def log(
            method: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any
        ) -> None:
            if is_last := "train_runtime" in logs:
                watcher.flush()
            if "loss" in logs or (is_last and digest.alerts):
                values, text = digest.take()
                logs = logs | values | ({"gradkeel/alert_text": text} if text else {})
            method(logs, *args, **kwargs)

        self._undos = [
            wrap_method(trainer, "training_step", training_step),
            wrap_method(trainer, "log", log),
        ]

    def on_optimizer_step(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self.monitor:
            watcher_of(self.monitor).end_step()

    def on_save(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        folder = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
        if self.monitor and args.should_save and folder.is_dir():
            draft = folder / f"{_STATE_FILE}.tmp"
            torch.save(self.monitor.state_dict(), draft)
            draft.replace(folder / _STATE_FILE)

    def on_train_end(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._finish()

    def _finish(self) -> None:
        while self._undos:
            self._undos.pop()()
        if self.monitor:
            self.monitor.close()
