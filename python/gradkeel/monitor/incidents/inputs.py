"""What goes into a step. It is only referred to here, and copied if the step has an incident."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from gradkeel._backends import is_capturing
from gradkeel._compat.dispatch import tensors_in
from gradkeel._compat.modules import OwnHook
from gradkeel._compat.tensors import version_of
from gradkeel._dry_run import is_dry_run
from gradkeel._tracing import RandomState

# This bounds the memory of a loop that runs the model and never steps.
_MAX_MICRO_BATCHES = 1024


class MicroBatch(NamedTuple):
    """One batch that the user has recorded, or else the arguments of one call of the model.

    Attributes:
        versions: Those of its tensors, which show whether they have been written to since.
        start: The random state before anything was done with it.
        at_forward: That when the model was called, if it is known and may differ.
    """

    batch: Any
    versions: list[int]
    start: RandomState
    at_forward: RandomState | None = None


def versions_in(batch: Any) -> list[int]:
    return [0 if x.is_inference() else version_of(x) for x in tensors_in(batch)]


def entries_of(model: nn.Module) -> list[nn.Module]:
    """Return the model, or if it only holds other modules together, those."""
    if "forward" in vars(model) or type(model).forward is not nn.Module.forward:
        return [model]
    return [entry for child in model.children() for entry in entries_of(child)]


class Inputs:
    """Notes the recorded batches and the model's calls since the last step.

    Attributes:
        on_evaluation: Called whenever the model is, without gradients.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.on_evaluation: Callable[[], None] = lambda: None
        self._records: deque[tuple[int | None, MicroBatch]] = deque(maxlen=_MAX_MICRO_BATCHES)
        self._calls: dict[int, MicroBatch] = {}
        self._call_count = 0
        self._handles = [
            module.register_forward_pre_hook(OwnHook(module, self._see_call), with_kwargs=True)
            for module in entries_of(model)
            if not isinstance(module, torch.jit.ScriptModule)  # It takes no hooks.
        ]

    def record(self, batch: Any, start: RandomState | None) -> None:
        """Note a batch. One that comes with its random state may come long after its call."""
        place = None if start else self._call_count
        self._records.append((place, self._note(batch, start)))

    def take(self) -> list[MicroBatch]:
        """Return the step's micro-batches, and start on the next step."""
        found = self._paired() if self._records else list(self._calls.values())
        self._records.clear()
        self._calls, self._call_count = {}, 0
        return found

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.take()

    def _paired(self) -> list[MicroBatch]:
        """Give each record the random state of its first call, which is before it or after it."""
        comes_first, last_place, found = self._records[0][0] == 0, 0, []
        # Records that all come at the end of a step go with its calls in order.
        is_late = len({place for place, _ in self._records}) == 1 < len(self._records)
        for index, (place, record) in enumerate(self._records):
            last_place = index * self._call_count // len(self._records) if is_late else last_place
            if place is not None and (
                call := self._calls.get(place if comes_first else last_place)
            ):
                start = record.start if comes_first else call.start
                record = record._replace(start=start, at_forward=call.start)
            found.append(record)
            last_place = place or 0
        return found

    def _note(self, batch: Any, start: RandomState | None = None) -> MicroBatch:
        start = start or RandomState([next(self._model.parameters())])
        return MicroBatch(batch, versions_in(batch), start)

    def _see_call(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        if not torch.is_grad_enabled():
            return self.on_evaluation()
        if is_dry_run() or is_capturing() or any(x.grad_fn for x in tensors_in((args, kwargs))):
            return  # What another module has made is no batch, and would keep its graph alive.
        given = (*args, kwargs) if kwargs else args
        self._calls[self._call_count] = self._note(given[0] if len(given) == 1 else given)
        self._calls.pop(self._call_count - _MAX_MICRO_BATCHES, None)
        self._call_count += 1
