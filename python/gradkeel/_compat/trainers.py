"""What accelerate, Lightning and the transformers Trainer do not tell their callbacks."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

_Trainer = TypeVar("_Trainer")

_TRAINER_MODULES = ("transformers.trainer", "pytorch.trainer.trainer", "lightning.trainer.trainer")


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside accelerate's or Lightning's wrapper."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def model_of_calling_trainer() -> nn.Module | None:
    """Return the model of the transformers or Lightning Trainer that is calling us, if one is."""
    for frame in _calling_frames():
        if frame.f_globals.get("__name__", "").endswith(_TRAINER_MODULES):
            trainer = frame.f_locals.get("self")
            model = getattr(trainer, "lightning_module", getattr(trainer, "model", None))
            if isinstance(model, nn.Module):
                return model
    return None


def calling_trainer(kind: type[_Trainer]) -> tuple[_Trainer | None, Path | None]:
    """Return the transformers Trainer that is calling us, and the checkpoint that it resumes."""
    trainer = None
    for frame in _calling_frames():
        if isinstance(owner := frame.f_locals.get("self"), kind):
            trainer = owner
            if isinstance(checkpoint := frame.f_locals.get("resume_from_checkpoint"), str | Path):
                return trainer, Path(checkpoint) if checkpoint else None
    return trainer, None


def _calling_frames() -> Iterator[FrameType]:
    # A frame that held itself in a local would keep all its callers' locals alive.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def after_last_backward(trainer: Any, function: Callable[[], object]) -> Callable[[], None]:
    """Have a transformers Trainer call a function before it clips. Return what undoes that.

    The Trainer calls no callback between a step's last backward pass and its clipping.
    """
    training_step, own = trainer.training_step, vars(trainer).get("training_step")

    def step_and_call(*args: Any, **kwargs: Any) -> Any:
        loss = training_step(*args, **kwargs)
        if trainer.accelerator.sync_gradients:
            function()
        return loss

    def undo() -> None:
        del trainer.training_step
        if own:
            trainer.training_step = own

    trainer.training_step = step_and_call
    return undo


def lightning_callbacks(trainer: Any) -> list[Any]:
    """Return a Lightning Trainer's callbacks. It calls them in this order, and then the module."""
    return list(trainer.callbacks)


def call_first(trainer: Any, callback: object) -> None:
    """Move a callback ahead of the others, in a new list because Lightning is iterating the old."""
    trainer.callbacks = [callback, *(x for x in trainer.callbacks if x is not callback)]
