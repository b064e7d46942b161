"""Stepping in the backward pass under the transformers Trainer."""

from collections.abc import Callable
from typing import Any

from gradkeel._compat.trainers import calling_trainer, unwrap_optimizer, wrap_method
from gradkeel._errors import UnusableError, needing_extra
from gradkeel.integrations._trainer_muon import MuonBGEAdam
from gradkeel.optim import BGEAdam

with needing_extra("transformers"):
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
    from transformers import TrainingArguments as Arguments


class InBackwardBGEAdam(BGEAdam):
    """A BGEAdam that adds a callback to its Trainer, to step during the backward pass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        trainer, _ = calling_trainer(Trainer)
        if trainer is None:
            raise UnusableError(
                "bge_adam(step_in_backward=True) only works as a Trainer's "
                "optimizer_cls_and_kwargs. In your own loop, use BGEAdam.step_in_backward()"
            )
        super().__init__(*args, **kwargs)
        if not any(isinstance(x, _StepInBackward) for x in trainer.callback_handler.callbacks):
            trainer.add_callback(_StepInBackward())


class InBackwardMuonBGEAdam(MuonBGEAdam, InBackwardBGEAdam):
    """An InBackwardBGEAdam that updates the hidden weight matrices with Muon."""


def refuse_clipping(args: Arguments) -> None:
    if args.max_grad_norm and args.max_grad_norm > 0:
        raise ValueError(
            f"step_in_backward frees the gradients before the Trainer could clip them to "
            f"max_grad_norm={args.max_grad_norm}. Set max_grad_norm=0 in TrainingArguments, and "
            "pass spike_clip=2.0 to bge_adam() in its place"
        )


class _StepInBackward(TrainerCallback):
    def __init__(self) -> None:
        self._undos: list[Callable[[], None]] = []

    def on_train_begin(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._undo()  # An earlier run may have ended in an exception.
        refuse_clipping(args)
        trainer, _ = calling_trainer(Trainer)
        optimizer = unwrap_optimizer(given["optimizer"])
        if trainer is None or not isinstance(optimizer, InBackwardBGEAdam):
            return

        def backward(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if not trainer.accelerator.sync_gradients:
                return method(*args, **kwargs)
            with optimizer.step_in_backward():
                return method(*args, **kwargs)

        def log(
            method: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any
        ) -> None:
            # The Trainer computes its norm after the gradients were freed, and so gets 0.
            if "loss" in logs and optimizer.grad_norm is not None:
                logs["grad_norm"] = optimizer.grad_norm
            method(logs, *args, **kwargs)

        self._undos = [
            wrap_method(trainer.accelerator, "backward", backward),
            wrap_method(trainer, "log", log),
        ]

    def on_train_end(
        self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._undo()

    def _undo(self) -> None:
        while self._undos:
            self._undos.pop()()
