"""Putting back what a forward and a backward pass change."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradkeel._backends.tensors import is_plain
from gradkeel._looking import looking
from gradkeel._tracing.calls import Call
from gradkeel._tracing.containers import tensors_in
from gradkeel._tracing.interrupts import deferring_interrupts
from gradkeel._tracing.snapshots import Contents, Snapshot, overwrite
from gradkeel._tracing.storages import StorageNotes, identity_of, is_readable, place_of, storage_of


class Journal:
    """Saves each tensor and generator from outside a trace, just before the trace changes it.

    Attributes:
        leaves: The tensors that collect a gradient. Their own ``.grad`` is set aside meanwhile.
    """

    def __init__(self, snapshots: list[Snapshot | Contents], may_stop: Callable[[], None]) -> None:
        self._snapshots, self._may_stop = snapshots, may_stop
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
        self._may_stop()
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
            overwrite(alias, values)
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
    snapshot = Snapshot(model)
    if any(map(nn.parameter.is_lazy, tensors := snapshot.parameters + snapshot.buffers)):
        raise ValueError("the model has lazy modules that are not yet initialized: run it once")
    # Autocast would reuse casts of the weights from before the trace, or leave behind its own.
    torch.clear_autocast_cache()
    with deferring_interrupts() as may_stop, looking():
        journal = Journal([snapshot, *further], may_stop)
        try:
            for tensor in tensors:
                journal.keep_layout(tensor)
                if tensor.requires_grad and tensor.is_leaf:
                    journal.set_grad_aside(tensor)
            yield journal
        finally:
            journal.undo()
