"""Capturing an optimizer's step. A copy takes the step, so the user's optimizer is not changed."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradkeel._compat.optimizers import copy_without_state
from gradkeel._compat.tensors import has_values
from gradkeel._compat.trainers import unwrap_optimizer
from gradkeel._distributed import local
from gradkeel._tracing import Call, Journal, intercepting, map_tensors, reachable_tensors
from gradkeel.graph._capture.recorder import Recorder
from gradkeel.optim import BGEAdam, rehearse_step

# Some optimizers, such as RAdam, do less in their first steps.
_LATE_STEP = 1000


def checked_optimizer(given: object) -> Optimizer:
    """Return the optimizer, without a trainer's wrappers, if its step can be captured."""
    optimizer = unwrap_optimizer(given)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be an instance, such as torch.optim.AdamW(model.parameters()); got "
            f"{given!r}"
        )
    name = type(optimizer).__name__
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise ValueError(f"{name} wraps another optimizer: pass the inner one as optimizer=")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ValueError(
            f"{name}.step() needs a closure, so it cannot be passed as optimizer=: capture a "
            "function that runs the whole training step instead"
        )
    return optimizer


class StandIn:
    """An optimizer of the same class and settings as the user's, on copies of the parameters.

    Args:
        optimizer: The user's optimizer.
        convert: Returns the tensor that replaces a parameter during the capture.
        journal: The capture's journal. It is told not to save or restore this copy.
    """

    def __init__(
        self, optimizer: Optimizer, convert: Callable[[Tensor], Tensor], journal: Journal
    ) -> None:
        self._twins = {
            param: (own := convert(param), own.detach().clone().requires_grad_(own.requires_grad))
            for group in optimizer.param_groups
            for param in group["params"]
        }
        self.optimizer = copy_without_state(optimizer, lambda param: self._twins[param][1])
        # Some optimizers make their state in the constructor, and not in the first step.
        for param, (_, twin) in self._twins.items():
            if state := optimizer.state.get(param):
                self.optimizer.state[twin] = map_tensors(lambda x: convert(x).clone(), state)
        self._has_stepped = False
        self._is_fake = not all(has_values(local(own)) for own, _ in self._twins.values())
        journal.optimizers.append(self.optimizer)

    def record(self, recorder: Recorder) -> None:
        """Record a step in the steady state, in which the optimizer's state is already there."""
        if all(own.grad is None for own, _ in self._twins.values()):
            raise ValueError(
                "no parameter of the optimizer gets a gradient from this model and loss: create "
                "the optimizer from this model's parameters"
            )
        storages, stepped = recorder.storages, []
        with intercepting(_guessing_values) if self._is_fake else contextlib.nullcontext():
            if not self._has_stepped:
                self._has_stepped = True
                self.step()
                for state in self.optimizer.state.values():
                    if "step" in state:
                        state["step"] += _LATE_STEP
            for own, twin in self._twins.values():
                storage = storages.share(local(twin), local(own))
                state = self.optimizer.state.get(twin, {})
                parts = [(key, x) for key, value in state.items() for x in reachable_tensors(value)]
                for key, tensor in parts:
                    storages.add_state(local(tensor), f"{storage.name}.{key}", storage.module)
                if own.grad is not None:
                    stepped.append((own.grad, [twin, *(tensor for _, tensor in parts)]))
            recorder.begin_optimizer()
            self.step(intercepting(recorder.run))
        if isinstance(self.optimizer, BGEAdam):
            written = [local(tensor) for _, tensors in stepped for tensor in tensors]
            recorder.add_kernel("bge_adam", [local(grad) for grad, _ in stepped], written)

    def step(self, context: contextlib.AbstractContextManager[None] | None = None) -> None:
        """Step the copies on the model's gradients. Only the step itself runs in the context."""
        for own, twin in self._twins.values():
            twin.grad = own.grad
        with context or contextlib.nullcontext():
            if isinstance(self.optimizer, BGEAdam):
                rehearse_step(self.optimizer)
            else:
                self.optimizer.step()
        for _, twin in self._twins.values():
            twin.grad = None


def _guessing_values(call: Call) -> Any:
    """Answer ``item()`` on fake tensors with a constant.

    Optimizers read step counts and norms, but those values do not change what they allocate.
    """
    if call.operator.name != "local_scalar_dense":
        return call.run()
    return float(_LATE_STEP) if call.inputs[0].is_floating_point() else _LATE_STEP
