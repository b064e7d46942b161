"""The debugger's bounded record of its calls."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradkeel._tracing import reachable_tensors
from gradkeel.losses._debugger.results import LogEntry

_MAX_KEPT_BYTES = 1 << 30


def add_entry(logs: list[LogEntry], entry: LogEntry, max_logs: int) -> None:
    """Append an entry and keep the last ``max_logs``. Past 1 GiB, older ones lose their tensors."""
    logs.append(entry)
    del logs[:-max_logs]
    if entry.grads is None:
        return
    size = entry._bytes
    for index in reversed(range(len(logs) - 1)):
        if (size := size + logs[index]._bytes) > _MAX_KEPT_BYTES and logs[index]._bytes:
            logs[index] = dataclasses.replace(
                logs[index], grads=None, term_grads=None, outputs=None, _bytes=0
            )


def with_copies(entry: LogEntry, **kept: Any) -> LogEntry:
    with _CopyingToHost() as copier:
        for field, value in kept.items():
            try:
                kept[field] = copy.deepcopy(value)
            except TypeError:  # An output may hold what cannot be copied, such as a generator.
                kept[field] = copy.deepcopy(reachable_tensors(value))
    return dataclasses.replace(entry, **kept, _bytes=copier.bytes)


class _CopyingToHost(TorchFunctionMode):
    """Makes deepcopy, which can take any object apart, give detached tensors on the CPU."""

    bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        self.bytes += args[0].numel() * args[0].itemsize
        return args[0].detach().to("cpu", copy=True)


@contextlib.contextmanager
def last_outputs(model: nn.Module | None) -> Iterator[list[Any]]:
    """Yield a list that ends up with what the model last returned in the block, if it ran."""
    found: list[Any] = []

    def keep(_: nn.Module, args: Any, outputs: Any) -> None:
        found[:] = [outputs]

    with contextlib.nullcontext() if model is None else model.register_forward_hook(keep):
        yield found
