"""What accelerate, Lightning and the transformers Trainer do not tell their callbacks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from gradkeel._compat.deepspeed import is_zero_optimizer, note_host
from gradkeel._compat.optimizers import loss_scale_of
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


def loss_of_batch(trainer: Any, model: nn.Module, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Return what a transformers Trainer's ``training_step`` would differentiate."""
    count = args[0] if args else kwargs.get("num_items_in_batch")
    with trainer.compute_loss_context_manager():
        inputs = trainer._prepare_inputs(batch)
        return trainer.compute_loss(model, inputs, num_items_in_batch=count).mean()


class _Wrapped:
    def __init__(self, wrapper: Callable[..., Any], method: Callable[..., Any], own: Any) -> None:
        self.call: Callable[..., Any] = partial(wrapper, method)
        self.method, self.own = method, own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Make an object call ``wrapper(method, ...)`` for a method, and return an undo function.

    Several callbacks may wrap one method, and undo that in any order.
    """

    def undo() -> None:
        wrapped.call = wrapped.method
        while isinstance(top := vars(owner).get(name), _Wrapped) and top.call is top.method:
            delattr(owner, name)
            if top.own:
                setattr(owner, name, top.own)

    wrapped = _Wrapped(wrapper, getattr(owner, name), vars(owner).get(name))
    setattr(owner, name, wrapped)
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


def batch_of_calling_trainer() -> Any:
    """Return the calling trainer's current batch, although its loader may have fetched ahead."""
    for frame in calling_frames():
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.endswith("loops.training_epoch_loop") and function == "advance":
            return frame.f_locals.get("batch")
        # The Trainer's inner methods have a copy, from which compute_loss may take the labels.
        if module == "transformers.trainer" and "batch_samples" in frame.f_code.co_varnames:
            return frame.f_locals.get("inputs")
    return None


def batch_being_handed_out(fetched: Any) -> Any:
    """Return the batch that the loop is about to get. accelerate's loader fetches one ahead."""
    for frame in calling_frames():
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            return frame.f_locals.get("current_batch")
    return fetched


def scaler_of(trainer: Any) -> Any:
    """Return a Lightning Trainer's GradScaler, if it has one."""
    return getattr(trainer.precision_plugin, "scaler", None)


def unscaled_loss(trainer: Any, loss: Tensor) -> Tensor:
    """Undo what Lightning has done to a loss, for accumulation and float16, before any callback."""
    is_automatic = trainer.lightning_module.automatic_optimization
    batches: int = trainer.accumulate_grad_batches if is_automatic else 1
    return loss.detach().float() * batches / loss_scale_of(scaler_of(trainer))


def steps_between_logs(trainer: Any) -> int:
    """Return a Lightning Trainer's ``log_every_n_steps``, which one of its parts sets on it."""
    return int(trainer.log_every_n_steps)
