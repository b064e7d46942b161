"""Hooks that run at each optimizer step, and when many backward passes go without a step."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradkeel._compat.deepspeed import Partitioning, partitioning_of
from gradkeel._compat.optimizers import after_backward, run_eagerly
from gradkeel._compat.tensors import is_plain
from gradkeel._dry_run import is_dry_run
from gradkeel.monitor.collect.gradients import read_partition
from gradkeel.monitor.collect.sample import Batches
from gradkeel.optim import BGEAdam, ObservedBatch, ObservedStep, add_observer, remove_observer

# A GradScaler that halves its scale this often in a row is not just finding its level.
MAX_ROUTINE_OVERFLOWS = 20
# A few dozen fresh gradients may come before training, as for a Fisher matrix or a probe.
_MAX_PASSES_AT_FIRST = 100
# Later, passes of any kind may reach this number, and this many times the most that a step has had.
_MAX_PASSES_LATER, _MAX_PASSES_FACTOR = 500, 10


class StepHook:
    """Calls ``wants_step`` at each optimizer step, and the other callbacks if it returns True.

    Args:
        optimizer: Any torch optimizer.
        wants_step: Called before the update.
        see_gradients: Called next, while the gradients are intact. It is not called for BGEAdam.
        see_gradient: Gets each parameter whose gradient a backward pass frees before the step.
        see_step: Called after the update, with BGEAdam's report of the step, or with None for other
            optimizers.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        wants_step: Callable[[], bool],
        see_gradients: Callable[[Batches], None],
        see_gradient: Callable[[Tensor], None],
        see_step: Callable[[ObservedStep | None], None],
    ) -> None:
        self._optimizer, self.wants_step, self.see_step = optimizer, wants_step, see_step
        self._see_gradients, self.see_gradient = see_gradients, see_gradient
        self._partitions: list[ObservedBatch] | None = None
        self._is_wanted = False
        self._handles: list[RemovableHandle] = []
        if isinstance(optimizer, BGEAdam):
            add_observer(optimizer, self)
        else:
            # Before the step, because some optimizers write to the gradients.
            self._handles.append(optimizer.register_step_pre_hook(self._before_step))
            self._handles.append(optimizer.register_step_post_hook(self._after_step))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if isinstance(optimizer := self._optimizer, BGEAdam):
            remove_observer(optimizer, self)

    @run_eagerly
    def _look(self, grad_scale: float | None = None) -> None:
        if partitioning := partitioning_of(self._optimizer):
            self._look_at_partitions(partitioning, grad_scale)
        elif self.wants_step():
            self._is_wanted = True
            self._see_gradients(())

    @run_eagerly
    def _after_step(self, *_: object) -> None:
        is_wanted, self._is_wanted = self._is_wanted, False
        if is_wanted:
            self.see_step(None)

    def _look_at_partitions(self, partitioning: Partitioning, grad_scale: float | None) -> None:
        """DeepSpeed may call step() for each of its partitions. Together they are one step."""
        handed = partitioning.handed_to(self._optimizer)
        is_first, is_last = partitioning.place_of(handed)
        if is_first:
            self._partitions = [] if self.wants_step() else None
        if self._partitions is not None:
            self._partitions += [read_partition(partition, grad_scale) for _, partition in handed]
            if is_last:
                self._is_wanted = True
                self._see_gradients(self._partitions)

    def _before_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._looking_after(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._looking_after(args[1]), *args[2:]), kwargs
        self._look(kwargs.get("grad_scale"))
        return args, kwargs

    def _looking_after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure makes the gradients. L-BFGS calls it many times, and the first counts."""
        has_looked = False

        def wrapper() -> Any:
            nonlocal has_looked
            loss = closure()
            if not has_looked:
                has_looked = True
                self._look()
            return loss

        return wrapper


class StallHook:
    """Calls ``on_stall`` after a backward pass if many gradients have had no step.

    A GradScaler skips step() on NaN, so no hook on the optimizer would hear of a run that has died.
    """

    def __init__(self, params: Sequence[Tensor], on_stall: Callable[[], None]) -> None:
        self._on_stall = weakref.WeakMethod(on_stall)
        self._handle: RemovableHandle | None = None
        self._passes = self._most_passes = 0
        self.attach(params)

    def attach(self, params: Sequence[Tensor]) -> None:
        """Move the hook to the last trainable parameter, the likeliest to be used by every pass."""
        self.remove()
        self._unused_gradients = 0
        candidates = (p for p in reversed(params) if p.requires_grad and not is_lazy(p))
        self._param = next(filter(is_plain, candidates), None)
        # The parameter owns the hook, and must not be kept alive by it.
        count = weakref.WeakMethod(self._count_gradient)

        @run_eagerly
        def hook(_: Tensor) -> None:
            if method := count():
                method()

        if self._param is not None:
            self._handle = self._param.register_hook(unserializable_hook(hook))

    def see_step(self, params: Sequence[Tensor]) -> None:
        self._most_passes = max(self._most_passes, self._passes, 1)
        self._unused_gradients = self._passes = 0
        if self._param is not None and not self._param.requires_grad:
            self.attach(params)

    def remove(self) -> None:
        if self._handle:
            self._handle.remove()

    def overdue_passes(self) -> int:
        """Return how many passes have had no step, if that is a fault in itself, or else 0."""
        later = max(_MAX_PASSES_LATER, _MAX_PASSES_FACTOR * self._most_passes)
        return self._passes * (
            self._passes > (later if self._most_passes else _MAX_PASSES_AT_FIRST)
        )

    def _count_gradient(self) -> None:
        if self._param is None or is_dry_run():
            return
        is_fresh = self._param.grad is None
        self._passes += is_fresh or self._most_passes > 0
        self._unused_gradients += is_fresh or self.overdue_passes() > 0
        if self._unused_gradients > MAX_ROUTINE_OVERFLOWS and (on_stall := self._on_stall()):
            self._unused_gradients = 0
            after_backward(on_stall)
