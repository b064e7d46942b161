"""The losses and the batches that have gone into the backward passes since the last step."""

import math
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradkeel._compat.optimizers import loss_scale_of
from gradkeel._compat.trainers import batch_being_handed_out, batch_of_calling_trainer
from gradkeel._tracing import RandomState, leaves_among, nodes_behind

# These bound the memory of a script that loads or differentiates, and never steps.
_MAX_PASSES, _MAX_LOADERS = 1024, 8


class Pass(NamedTuple):
    """One backward pass.

    Attributes:
        reached: The ids of the parameters that the loss depends on, or None if not looked up.
        start: The random state when its batch was fetched.
    """

    loss: Tensor
    reached: set[int] | None
    batch: Any
    start: RandomState | None


class Pending:
    """The losses and batches to record with the next optimizer step.

    Attributes:
        count: How many backward passes the process has run.
        scaler: The GradScaler that scaled the last loss, if any did.
        is_used: Whether an optimizer has stepped since the last backward pass.
    """

    def __init__(self, keeps_batches: bool) -> None:
        self.keeps_batches, self.count, self.is_used = keeps_batches, 0, True
        self.scaler: GradScaler | None = None
        self._next_scaler: GradScaler | None = None
        # The latest batch of each loader, by its iterator's id, with the random state after it.
        self._fetched: dict[int, tuple[Any, RandomState]] = {}
        self._passes: deque[Pass] = deque(maxlen=_MAX_PASSES)

    def see_batch(self, iterator: object, fetched: Any) -> None:
        if not (self.keeps_batches and torch.is_grad_enabled()):
            return
        self._fetched.pop(id(iterator), None)
        if (batch := batch_being_handed_out(fetched)) is not None:
            # The last loss tells which device draws random numbers.
            state = RandomState([self._passes[-1].loss] if self._passes else [])
            self._fetched[id(iterator)] = batch, state
        if len(self._fetched) > _MAX_LOADERS:
            del self._fetched[next(iter(self._fetched))]

    def see_evaluation(self) -> None:
        """The model runs without gradients, so the latest batch is not for training."""
        if self._fetched:
            self._fetched.popitem()

    def see_scaling(self, scaler: GradScaler) -> None:
        self._next_scaler = scaler

    def see_backward(self, loss: Tensor, finds_parameters: bool) -> None:
        if self.is_used:
            self._passes.clear()
        self.count, self.is_used = self.count + 1, False
        self.scaler, self._next_scaler = self._next_scaler, None
        value = loss.detach().float().reshape(()) / loss_scale_of(self.scaler)
        reached = None
        if finds_parameters and loss.grad_fn:
            reached = set(map(id, leaves_among(nodes_behind(loss.grad_fn))))
        self._passes.append(Pass(value, reached, *self.take_batch()))

    def take_batch(self) -> tuple[Any, RandomState | None]:
        """Return the current batch and the random state at its fetch. Either is None if unknown."""
        fetched, self._fetched = list(self._fetched.values()), {}
        start = fetched[-1][1] if fetched else None
        if self.keeps_batches and (batch := batch_of_calling_trainer()) is not None:
            return batch, start
        batches = tuple(batch for batch, _ in fetched)
        return batches[0] if len(batches) == 1 else batches or None, start

    def has_bad_loss(self) -> bool:
        """Whether a loss since the last step is NaN or inf. This synchronizes with the GPU."""
        return not (self.is_used or all(math.isfinite(x.loss.item()) for x in self._passes))

    def passes_of(self, params: Collection[int]) -> list[Pass]:
        """Return the backward passes that reach these parameters, or all passes if none does.

        The autograd graph never reaches an optimizer's tensors if they are shards or master copies.
        """
        own = [x for x in self._passes if x.reached is None or not x.reached.isdisjoint(params)]
        return own or list(self._passes)
