"""The losses and the batches that have gone into the backward passes since the last step."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradkeel._compat.optimizers import loss_scale_of
from gradkeel._compat.trainers import batch_being_handed_out, batch_of_calling_trainer
from gradkeel._tracing import RandomState

# These bound the memory of a script that loads or differentiates, and never steps.
_MAX_PASSES, _MAX_LOADERS = 1024, 8


class Pending:
    """What the next optimizer to step will be told.

    Attributes:
        passes: How many backward passes the process has had.
        scaler: The one that scaled the last loss, if any did.
    """

    def __init__(self, keeps_batches: bool) -> None:
        self.keeps_batches, self.passes = keeps_batches, 0
        # The latest batch of each loader, by its iterator's id, and the random state after those.
        self._fetched: dict[int, Any] = {}
        self._random: RandomState | None = None
        self.scaler: GradScaler | None = None
        self._next_scaler: GradScaler | None = None
        self._losses: deque[Tensor] = deque(maxlen=_MAX_PASSES)
        self._batches: deque[tuple[Any, RandomState | None]] = deque(maxlen=_MAX_PASSES)
        self._is_used = False
        self._last_loss: list[Tensor] = []  # It tells which device draws random numbers.

    def see_batch(self, iterator: object, fetched: Any) -> None:
        if not (self.keeps_batches and torch.is_grad_enabled()):
            return
        if (batch := batch_being_handed_out(fetched)) is None:
            self._fetched.pop(id(iterator), None)
        else:
            self._fetched[id(iterator)], self._random = batch, RandomState(self._last_loss)
            if len(self._fetched) > _MAX_LOADERS:
                del self._fetched[next(iter(self._fetched))]

    def see_scaling(self, scaler: GradScaler) -> None:
        self._next_scaler = scaler

    def see_backward(self, loss: Any) -> None:
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            return
        if self._is_used:
            self._losses.clear()
            self._batches.clear()
            self._is_used = False
        self.passes += 1
        self.scaler, self._next_scaler = self._next_scaler, None
        value = loss.detach().float() / loss_scale_of(self.scaler)
        self._losses.append(value.reshape(()))
        self._last_loss = [value]
        if self.keeps_batches:
            self._note_batch()

    def see_scaler_update(self) -> None:
        """Forget a step that the scaler has skipped, unless its loss was bad before any scaling."""
        if not self._is_used and all(math.isfinite(loss.item()) for loss in self._losses):
            self._losses.clear()
            self._batches.clear()

    def use(self) -> tuple[Tensor | None, list[tuple[Any, RandomState | None]]]:
        """Return the step's loss and batches. A second optimizer may step on the same ones."""
        self._is_used = True
        # A loop that accumulates has divided each loss already.
        losses = [loss.to(self._losses[0].device) for loss in self._losses]
        return sum(losses[1:], losses[0]) if losses else None, list(self._batches)

    def _note_batch(self) -> None:
        state, self._random = self._random, None
        has_trainer, batch = batch_of_calling_trainer()
        if not has_trainer and (batches := list(self._fetched.values())):
            batch = batches[0] if len(batches) == 1 else tuple(batches)
        self._fetched.clear()
        if batch is not None and state is not None:
            self._batches.append((batch, state))
