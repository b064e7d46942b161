"""What accelerate, Lightning and the transformers Trainer do not tell their callbacks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from gradkeel._compat.deepspeed import is_zero_optimizer, note_host
from gradkeel._compat.wrappers import calling_frames

_Trainer = TypeVar("_Trainer")

_TRAINER_MODULES = ("transformers.trainer", "pytorch.trainer.trainer", "lightning.trainer.trainer")


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside accelerate's, Lightning's or DeepSpeed's wrappers."""
    while isinstance(optimizer, Optimizer) or is_zero_optimizer(optimizer):
        if (inner := getattr(optimizer, "optimizer", None)) is None:
            break
        if is_zero_optimizer(optimizer) and isinstance(inner, Optimizer):
            note_host(optimizer)
        elif not (isinstance(inner, Optimizer) or type(inner).__module__.startswith("deepspeed.")):
            break
        optimizer = inner
    return optimizer


def model_of_calling_trainer() -> nn.Module | None:
    """Return the model of the transformers or Lightning Trainer that is calling us, if one is."""
    for frame in calling_frames():
        if frame.f_globals.get("__name__", "").endswith(_TRAINER_MODULES):
            trainer = frame.f_locals.get("self")
            model = getattr(trainer, "lightning_module", getattr(trainer, "model", None))
            if isinstance(model, nn.Module):
                return model
    return None


def calling_trainer(kind: type[_Trainer]) -> tuple[_Trainer | None, Path | None]:
    """Return the transformers Trainer that is calling us, and the checkpoint that it resumes."""
    trainer = None
    for frame in calling_frames():
        if isinstance(owner := frame.f_locals.get("self"), kind):
            trainer = owner
            if isinstance(checkpoint := frame.f_locals.get("resume_from_checkpoint"), str | Path):
                return trainer, Path(checkpoint) if checkpoint else None
    return trainer, None


def after_last_backward(trainer: Any, function: Callable[[Any], object]) -> Callable[[], None]:
    """Have a transformers Trainer pass a step's loss to a function. Return what undoes that.

    The Trainer calls no callback between a step's last backward pass and its clipping.
    """
    losses = []  # Each is its micro-batch's share of the step's.

    def step_and_call(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        losses.append(loss := training_step(*args, **kwargs))
        if trainer.accelerator.sync_gradients:
            total = sum(share.detach().float().mean() for share in losses)
            losses.clear()
            function(total)
        return loss

    return wrap_method(trainer, "training_step", step_and_call)


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Have one object call ``wrapper(method, ...)`` for a method. Return what undoes that."""
    own = vars(owner).get(name)

    def undo() -> None:
        delattr(owner, name)
        if own:
            setattr(owner, name, own)

    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    return undo


def is_accumulating(trainer: Any) -> bool:
    """Whether a Lightning Trainer will run another backward pass before its next step."""
    return bool(trainer.fit_loop._should_accumulate())


def lightning_callbacks(trainer: Any) -> list[Any]:
    """Return a Lightning Trainer's callbacks. It calls them in this order, and then the module."""
    return list(trainer.callbacks)


def call_first(trainer: Any, callback: object) -> None:
    """Move a callback ahead of the others, in a new list because Lightning is iterating the old."""
    trainer.callbacks = [callback, *(x for x in trainer.callbacks if x is not callback)]
