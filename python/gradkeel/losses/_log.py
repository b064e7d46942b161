"""The debugger's bounded record of its calls."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradkeel._tracing.calls import map_tensors, tensors_in
from gradkeel.losses._results import LogEntry

_MAX_KEPT_BYTES = 1 << 30


def add_entry(logs: list[LogEntry], entry: LogEntry, max_logs: int) -> None:
    """Append an entry. The oldest go, and past a gigabyte the older ones lose their tensors."""
    logs.append(entry)
    del logs[:-max_logs]
    if entry.grads is None:
        return
    size = _size(entry)
    for index in reversed(range(len(logs) - 1)):
        if (size := size + _size(logs[index])) > _MAX_KEPT_BYTES and logs[index].grads is not None:
            logs[index] = dataclasses.replace(
                logs[index], grads=None, term_grads=None, outputs=None
            )


def copies(value: Any) -> Any:
    return map_tensors(_copy, value)


@contextlib.contextmanager
def last_outputs(model: nn.Module | None) -> Iterator[list[Any]]:
    """Yield a list that ends up with what the model last returned in the block, if it ran."""
    found: list[Any] = []

    def keep(_: nn.Module, args: Any, outputs: Any) -> None:
        found[:] = [outputs]

    with contextlib.nullcontext() if model is None else model.register_forward_hook(keep):
        yield found


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _size(entry: LogEntry) -> int:
    tensors = tensors_in([entry.grads, entry.term_grads, entry.outputs])
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)
