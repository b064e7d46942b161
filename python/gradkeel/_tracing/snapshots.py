"""Copies of the state that a pass may change without calling an operator."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradkeel._compat.modules import tensor_tables
from gradkeel._tracing.saved_tensors import overwrite

# A forward pass may spoil the running statistics that its replay reads, so buffers are copied.
_MAX_BUFFER_BYTES = 4 << 20


class RandomState:
    """The random state of torch, numpy and Python, and of the devices that the tensors are on."""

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

    def to_saved(self) -> dict[str, Any]:
        """Return it in a form that ``torch.load(weights_only=True)`` accepts."""
        of_torch, of_python, of_numpy = self._on_host
        inner = {key: np.asarray(x).tolist() for key, x in of_numpy["state"].items()}
        return {
            "torch": of_torch,
            "python": of_python,
            "numpy": of_numpy | {"state": inner},
            "devices": {device.type: state for device, state in self._on_devices.items()},
        }

    @staticmethod
    def from_saved(saved: dict[str, Any], device: torch.device) -> "RandomState":
        """Rebuild a state from ``to_saved``. ``device`` gets the state saved for its type."""
        state = RandomState(())
        state._on_host = saved["torch"], saved["python"], saved["numpy"]
        if device.type in saved["devices"]:
            state._on_devices[device] = saved["devices"][device.type]
        return state


@contextlib.contextmanager
def keeping_random_state(tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    state = RandomState(tensors)
    try:
        yield
    finally:
        state.restore()


class Snapshot:
    """The random state and the modules' attributes, with the values of the smallest buffers.

    Unlike a journal, it is cheap enough to take at every training step.

    Attributes:
        uncopied: The dense buffers whose values did not fit.
    """

    def __init__(self, model: nn.Module) -> None:
        # An attribute may describe a buffer, as the length of a cache does, so restore both.
        tables = [table for module in model.modules() for table in tensor_tables(module)]
        self._tables = [(table, table.copy()) for table in tables if isinstance(table, dict)]
        self._random = RandomState(model.parameters())
        self._copies, room = [], _MAX_BUFFER_BYTES
        dense = [x for x in model.buffers() if type(x) is Tensor and x.layout == torch.strided]
        dense.sort(key=lambda buffer: buffer.nbytes)
        for buffer in dense:
            if (room := room - buffer.nbytes) < 0:
                break
            self._copies.append((buffer, buffer.detach().clone()))
        self.uncopied = dense[len(self._copies) :]

    def restore(self) -> None:
        for table, saved in self._tables:
            table.update(saved)
            for key in table.keys() - saved.keys():
                del table[key]
        for buffer, values in self._copies:
            if buffer.shape == values.shape:
                overwrite(buffer, values)
        self._random.restore()
