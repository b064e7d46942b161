"""Putting back what a forward and a backward pass change."""

import contextlib
import random
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradkeel._backends.tensors import is_plain
from gradkeel._tracing.calls import Call, tensors_in
from gradkeel._tracing.storages import StorageNotes, identity_of, is_readable, place_of, storage_of

_OPAQUE = (Tensor, nn.Module, type, ModuleType, FunctionType, str, int, float)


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
                _overwrite(buffer, values)
        self._random.restore()


class Contents:
    """What is in the lists and dicts that modules hold, and in the objects among some arguments."""

    def __init__(self, model: nn.Module, arguments: object) -> None:
        pending = [(arguments, True), *((vars(module), False) for module in model.modules())]
        self._saved: dict[int, tuple[Any, Any]] = {}
        seen = set()
        while pending:
            item, is_argument = pending.pop()
            if isinstance(item, _OPAQUE) or id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, dict | list | deque):
                self._saved[id(item)] = item, dict(item) if isinstance(item, dict) else list(item)
            if isinstance(item, dict | list | deque | tuple):
                inside = item.values() if isinstance(item, dict) else item
                pending += ((each, is_argument) for each in inside)
            elif is_argument and isinstance(getattr(item, "__dict__", None), dict):
                pending.append((vars(item), True))

    def restore(self) -> None:
        for container, saved in self._saved.values():
            now, then = (
                [*x, *x.values()] if isinstance(x, dict) else x for x in (container, saved)
            )
            if list(map(id, now)) != list(map(id, then)):
                container.clear()
                (container.update if isinstance(saved, dict) else container.extend)(saved)


class Journal:
    """Saves each tensor and generator from outside a trace, just before the trace changes it.

    Attributes:
        leaves: The tensors that collect a gradient. Their own ``.grad`` is set aside meanwhile.
    """

    def __init__(self, snapshots: list[Snapshot | Contents]) -> None:
        self._snapshots = snapshots
        self.leaves: list[Tensor] = []
        self._grads: dict[int, Tensor | None] = {}
        self._made_here = StorageNotes[bool]()
        self._just_set: set[int] = set()
        self._writes: dict[Any, tuple[Tensor, Tensor]] = {}
        self._layouts: dict[int, tuple[Tensor, Tensor]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def run(self, call: Call) -> Any:
        self.prepare(call)
        self.note(call, result := call.run())
        return result

    def prepare(self, call: Call) -> None:
        for tensor in call.inputs:
            if tensor.requires_grad and tensor.is_leaf and not self.is_made_here(tensor):
                self.set_grad_aside(tensor)
        if call.operator.name == "copy" and identity_of(call.inputs[0]) in self._just_set:
            self._made_here[call.inputs[0]] = True  # This is how deepcopy fills new memory.
        for tensor in call.written:
            if not self.is_made_here(tensor):
                self.keep_layout(tensor)
                self._keep_values(tensor)
        if call.operator.is_random and (generator := call.arguments.get("generator")):
            self._generators.setdefault(generator._cdata, (generator, generator.get_state()))

    def note(self, call: Call, result: object) -> None:
        name = call.operator.name
        if name == "set":
            self._just_set.add(identity_of(call.inputs[0]))
        elif name not in ("empty", "detach"):
            self._just_set.clear()
        # torch.tensor() makes its result outside. Memory that numpy owns cannot be resized.
        if name == "lift_fresh" and call.inputs[0].untyped_storage().resizable():
            self._made_here[call.inputs[0]] = True
        elif not call.operator.is_view:
            given = [storage_of(tensor) for tensor in call.inputs]
            for tensor in tensors_in(result):
                if storage_of(tensor) not in given:
                    self._made_here[tensor] = True

    def is_made_here(self, tensor: Tensor) -> bool:
        return bool(self._made_here.get(tensor))

    def set_grad_aside(self, leaf: Tensor) -> None:
        if id(leaf) not in self._grads:
            self.leaves.append(leaf)
            self._grads[id(leaf)], leaf.grad = leaf.grad, None

    def keep_layout(self, tensor: Tensor) -> None:
        """Remember which memory a tensor is, against ``resize_`` and assignments to ``.data``."""
        if id(tensor) in self._layouts or not is_plain(tensor) or tensor.layout != torch.strided:
            return
        if is_plain(alias := tensor.detach()):  # Under a fake mode, nothing real is written.
            self._layouts[id(tensor)] = tensor, alias

    def rewind(self) -> None:
        """Go back to the start for another pass, with the gradients still set aside."""
        for leaf in self.leaves:
            leaf.grad = None
        for tensor, alias in self._layouts.values():
            if storage_of(tensor) is not storage_of(alias) or place_of(tensor) != place_of(alias):
                tensor.data = alias
        for alias, values in reversed(self._writes.values()):
            _overwrite(alias, values)
        for generator, state in self._generators.values():
            generator.set_state(state)
        for snapshot in self._snapshots:
            snapshot.restore()
        torch.clear_autocast_cache()

    def undo(self) -> None:
        self.rewind()
        for leaf in self.leaves:
            leaf.grad = self._grads[id(leaf)]

    def _keep_values(self, tensor: Tensor) -> None:
        if tensor.layout == torch.strided and is_readable(tensor):
            key = storage_of(tensor), place_of(tensor)
            if key not in self._writes and is_plain(alias := tensor.detach()):
                self._writes[key] = alias, alias.clone()


@contextlib.contextmanager
def leaving_unchanged(model: nn.Module, *further: Contents) -> Iterator[Journal]:
    """Undo the block's effects. Its operators must run through the journal that this yields."""
    journal = Journal([snapshot := Snapshot(model), *further])
    if any(map(nn.parameter.is_lazy, snapshot.parameters + snapshot.buffers)):
        raise ValueError("the model has lazy modules that are not yet initialized: run it once")
    # Autocast would reuse casts of the weights from before the trace, or leave behind its own.
    torch.clear_autocast_cache()
    try:
        for tensor in snapshot.parameters + snapshot.buffers:
            journal.keep_layout(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                journal.set_grad_aside(tensor)
        yield journal
    finally:
        journal.undo()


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


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    """Write without counting a new version, which would spoil a graph that awaits its backward."""
    with torch.inference_mode():
        target = tensor.data
        for dim, stride in enumerate(tensor.stride()):
            if stride == 0 and tensor.shape[dim] > 1:  # Expanded, which copy_ refuses.
                target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        target.copy_(values)
