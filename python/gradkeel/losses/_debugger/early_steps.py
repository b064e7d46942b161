"""Checking the gradients that ``BGEAdam.step_in_backward`` frees before the pass is over."""

import functools
import math

from torch import Tensor, nn

from gradkeel._tracing import optimized_params, sharing_ranks
from gradkeel.losses._debugger.norms import Readings, norms_in, read_norms
from gradkeel.losses._debugger.terms import Terms


class EarlySteps:
    """Reads each gradient before it is freed, and stops further updates at the first fault.

    The replay then sees the weights that caused the fault unchanged. ``optimizer.step()`` later
    updates the parameters that were held back, with the same result.

    Attributes:
        grads: With ``keeps_grads``, the gradients that the optimizer has freed, by parameter name.
    """

    def __init__(self, model: nn.Module, terms: Terms, keeps_grads: bool) -> None:
        self._model, self._terms, self._keeps_grads = model, terms, keeps_grads
        self.grads: dict[str, Tensor] = {}
        self._readings: list[tuple[Tensor, Readings]] = []
        self._has_fault = False

    def may_step(self, param: Tensor) -> bool:
        if param.grad is None or id(param) not in self._names:
            return True
        if self._may_hold_back and (self._has_fault or self._has_bad_term):
            return False
        readings = read_norms([param.grad])
        # On a GPU, reading each norm here would synchronize and stall the backward pass.
        if self._may_hold_back and param.is_cpu and not math.isfinite(norms_in(readings)[0]):
            self._has_fault = True
            return False
        self._readings.append((param, readings))
        if self._keeps_grads:
            self.grads[self._names[id(param)]] = param.grad
        return True

    def norms(self) -> list[tuple[Tensor, float]]:
        """Return each parameter that was stepped, with the norm of this rank's gradient."""
        return [(param, norms_in(readings)[0]) for param, readings in self._readings]

    def notes(self) -> tuple[str, ...]:
        note = (
            f"The backward pass had already stepped {len(self._readings)} of the parameters, so "
            "the replay ran on their new values."
        )
        return (note,) if self._readings else ()

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(x): name for name, x in optimized_params(self._model).items() if x.requires_grad}

    @functools.cached_property
    def _has_bad_term(self) -> bool:
        return not all(map(math.isfinite, self._terms.values().values()))

    @functools.cached_property
    def _may_hold_back(self) -> bool:
        """False for a sharded model: ranks must step together, and cannot see others' faults."""
        return sharing_ranks(self._model) is None
