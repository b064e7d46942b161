"""Copies of the state that a pass may change without calling an operator."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class RandomState:
    """That of torch, numpy and Python, and of the devices that some tensors are on."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._on_devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in {tensor.device for tensor in tensors}
            if device.type not in ("cpu", "meta")
        }
        self._on_host = torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)

    def restore(self) -> None:
        for device, state in self._on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        torch.set_rng_state(self._on_host[0])
        random.setstate(self._on_host[1])
        np.random.set_state(self._on_host[2])


@contextlib.contextmanager
def keeping_random_state(tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    state = RandomState(tensors)
    try:
        yield
    finally:
        state.restore()


class Snapshot:
    """The random state and the modules' attributes, with the values of the smallest buffers.

    Attributes:
        parameters: The model's, which are found on the way.
        buffers: Likewise.
        uncopied: The dense buffers whose values did not fit.
    """

    def __init__(self, model: nn.Module, buffer_bytes: int = 0) -> None:
        modules = _all_modules(model)
        # An attribute may describe a buffer, as the length of a cache does, so both go back.
        tables: list[Any] = [x for module in modules for x in (vars(module), module._buffers)]
        self._tables = [(table, table.copy()) for table in tables if isinstance(table, dict)]
        self.parameters = _unique(x for module in modules for x in module._parameters.values())
        self.buffers = _unique(x for module in modules for x in module._buffers.values())

        self._copies = []
        dense = [x for x in self.buffers if type(x) is Tensor and x.layout == torch.strided]
        dense.sort(key=lambda buffer: buffer.nbytes)
        for buffer in dense:
            if (buffer_bytes := buffer_bytes - buffer.nbytes) < 0:
                break
            self._copies.append((buffer, buffer.detach().clone()))
        self.uncopied = dense[len(self._copies) :]

        self._random = RandomState(self.parameters)

    def restore(self) -> None:
        for table, saved in self._tables:
            table.update(saved)
            for key in table.keys() - saved.keys():
                del table[key]
        for buffer, values in self._copies:
            if buffer.shape == values.shape:
                overwrite(buffer, values)
        self._random.restore()


def _all_modules(model: nn.Module) -> list[nn.Module]:
    """As ``modules()``, in another order. That builds each one's name, which takes longer."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen and child is not None:
                seen.add(id(child))
                found.append(child)
    return found


def _unique(tensors: Iterator[Tensor | None]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Write without counting a new version, which would spoil a graph that awaits its backward."""
    with torch.inference_mode():
        target = tensor.data
        for dim, stride in enumerate(tensor.stride()):
            if stride == 0 and tensor.shape[dim] > 1:  # Expanded, which copy_ refuses.
                target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        target.copy_(values)
