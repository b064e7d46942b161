"""The gradient monitor as a callback of the transformers Trainer."""

import inspect
from pathlib import Path
from typing import Any

import torch

from gradkeel._errors import UnusableError, needing_extra
from gradkeel.monitor import GradientMonitor

with needing_extra("transformers"):
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
    from transformers import TrainingArguments as Arguments

_STATE_FILE = "gradkeel_monitor.pt"


class MonitorCallback(TrainerCallback):
    """Watches a Trainer's gradients, unscaled and before it clips them.

    Its state goes into each checkpoint, and comes back with ``resume_from_checkpoint``.

    Args:
        **settings: Those of :class:`~gradkeel.GradientMonitor`.

    Attributes:
        monitor: The monitor, once training has begun.
    """

    __module__ = "gradkeel.integrations.transformers"

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self.monitor: GradientMonitor | None = None
        self._trainer: Trainer | None = None
        self._own_training_step: Any = None

    def on_train_begin(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._finish()  # An earlier run may have ended in an exception.
        trainer, checkpoint = _find_trainer()
        self.monitor = monitor = GradientMonitor(
            given["model"], given["optimizer"], scaler=trainer.accelerator.scaler, **self._settings
        )
        if checkpoint and (saved := Path(checkpoint, _STATE_FILE)).exists():
            monitor.load_state_dict(torch.load(saved, weights_only=True))
        monitor._follow_trainer(lambda: trainer.state.global_step)

        # The Trainer calls no callback between its last backward pass and its clipping. Even with
        # max_grad_norm=0 it clips, to infinity, and that can spread one NaN to all layers.
        training_step = trainer.training_step

        def step_and_look(*arguments: Any, **keywords: Any) -> Any:
            loss = training_step(*arguments, **keywords)
            if trainer.accelerator.sync_gradients:
                # Figures that are held until the step get BGEAdam's betas, which costs a little.
                (monitor.update if args.max_grad_norm else monitor._hold)()
            return loss

        self._trainer, self._own_training_step = trainer, vars(trainer).get("training_step")
        vars(trainer)["training_step"] = step_and_look

    def on_optimizer_step(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self.monitor:
            self.monitor._end_step()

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
        if self._trainer:
            del vars(self._trainer)["training_step"]
            if self._own_training_step:
                vars(self._trainer)["training_step"] = self._own_training_step
            self._trainer = None
        if self.monitor:
            self.monitor.close()


def _find_trainer() -> tuple[Trainer, str | None]:
    """Return the calling Trainer and the checkpoint that it resumes: callbacks are told neither."""
    frame, trainer = inspect.currentframe(), None
    while frame:
        if isinstance(owner := frame.f_locals.get("self"), Trainer):
            trainer = owner
            if isinstance(checkpoint := frame.f_locals.get("resume_from_checkpoint"), str | Path):
                return trainer, str(checkpoint)
        frame = frame.f_back
    if trainer is None:
        raise UnusableError(
            "MonitorCallback must be called by a Trainer: pass it in callbacks=[...]"
        )
    return trainer, None
