"""Restoring whatever a function changes while one of the tools runs it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradkeel._compat.dispatch import Call, tensors_in, unobserved
from gradkeel._compat.storages import StorageNotes, identity_of, storage_of
from gradkeel._compat.tensors import collects_gradient
from gradkeel._dry_run import dry_run
from gradkeel._errors import warn
from gradkeel._interrupts import deferring_interrupts
from gradkeel._text import some_of
from gradkeel._tracing.data_parallel import reshard
from gradkeel._tracing.saved_objects import SavedObjects
from gradkeel._tracing.saved_tensors import SavedTensors
from gradkeel._tracing.snapshots import RandomState

_NOT_RESTORED = (
    "running the function changed {}, which gradkeel cannot restore. If that matters, give the "
    "function a copy. If the function reads a batch from an iterator, read it before the call"
)
_APPENDED = (
    "running the function appended to {}. gradkeel left the new items there, in case you are "
    "collecting results; remove them if you are not"
)
_NOT_CHECKED = (
    "gradkeel cannot tell whether running the function changed {}, because it is too large to "
    "check. If that matters, give the function only the part that it needs"
)


class Journal:
    """Saves the objects that a function can reach, and other tensors just before they change.

    Attributes:
        leaves: The leaf tensors that accumulate a gradient. Their existing ``.grad`` is set aside
            during the run, unless ``keeps_grads`` is true.
        tensors: The saved state of tensors.
        optimizers: The optimizers that have taken a step during the run.
    """

    def __init__(self, may_stop: Callable[[], None], keeps_grads: bool) -> None:
        self.leaves: list[Tensor] = []
        self.tensors = SavedTensors()
        self.optimizers: list[Optimizer] = []
        self._may_stop, self._keeps_grads = may_stop, keeps_grads
        self._objects = SavedObjects()
        self._leaf_ids: set[int] = set()
        self._made_here = StorageNotes[bool]()
        self._just_set: set[int] = set()
        self._generator_ids: set[int] = set()
        self._thread = threading.get_ident()

    def save(self, roots: Mapping[str, Any]) -> None:
        """Save every object that is reachable from these roots and has not been saved yet."""
        with unobserved():
            found = self._objects.add(roots)
            for name, tensor in found:
                if not self.is_made_here(tensor):
                    self.tensors.keep(name, tensor)
            self._objects.generators.append(RandomState(tensor for _, tensor in found).restore)

    def save_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """Save an optimizer before it steps. As a step hook, this finds unreachable ones too."""
        if threading.get_ident() == self._thread and optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            self.save({type(optimizer).__name__: optimizer})

    def run(self, call: Call) -> Any:
        self.prepare(call)
        self.note(call, result := call.run())
        return result

    def prepare(self, call: Call) -> None:
        self._may_stop()
        for tensor in call.inputs:
            if collects_gradient(tensor) and not self.is_made_here(tensor):
                self.set_grad_aside(tensor)
        if call.operator.name == "copy" and identity_of(call.inputs[0]) in self._just_set:
            self._made_here[call.inputs[0]] = True  # This is how deepcopy fills new memory.
        for tensor in call.written:
            if not self.is_made_here(tensor):
                with unobserved():  # A fake mode lets some writes through to real tensors.
                    self.tensors.keep_values(tensor)
        generator = call.arguments.get("generator") if call.operator.is_random else None
        if generator and identity_of(generator) not in self._generator_ids:
            self._generator_ids.add(identity_of(generator))
            self._objects.generators.append(partial(generator.set_state, generator.get_state()))

    def note(self, call: Call, result: object) -> None:
        name = call.operator.name
        if name == "set":
            self._just_set.add(identity_of(call.inputs[0]))
        elif name not in ("empty", "detach"):
            self._just_set.clear()
        # torch.tensor() allocates outside the dispatcher and then calls lift_fresh. So does
        # from_numpy(), whose memory is not new, and can be told apart because it is not resizable.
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
        if id(leaf) not in self._leaf_ids:
            self._leaf_ids.add(id(leaf))
            self.leaves.append(leaf)
            self.tensors.keep_autograd_state(leaf)
            if not self._keeps_grads:
                leaf.grad = None

    def rewind(self) -> None:
        """Go back to the start for another pass, with the gradients still set aside."""
        self._restore(is_thorough=True)
        self._restore_randomness()
        for leaf in () if self._keeps_grads else self.leaves:
            leaf.grad = None

    def rewind_for_call(self, *, is_thorough: bool) -> None:
        """Restore the state before one of many calls, except for the random generators.

        If ``is_thorough`` is false, only the objects that an earlier call changed are checked.
        """
        self._may_stop()
        self._restore(is_thorough=is_thorough)

    def undo(self) -> list[str]:
        """Restore the state for the last time, and return warnings about what was not restored."""
        self._restore(is_thorough=True)
        self._restore_randomness()
        names = {
            _NOT_RESTORED: self.tensors.finish() + self._objects.unrestored(),
            _APPENDED: self._objects.grown_lists(),
            _NOT_CHECKED: self._objects.unchecked,
        }
        return [text.format(some_of([*dict.fromkeys(own)])) for text, own in names.items() if own]

    def _restore(self, *, is_thorough: bool) -> None:
        self._objects.restorers.run(is_thorough=is_thorough)
        with unobserved():
            self.tensors.restore(is_thorough=is_thorough)
        torch.clear_autocast_cache()

    def _restore_randomness(self) -> None:
        # Where a generator was saved twice, the earlier state must win.
        for rewind in reversed(self._objects.generators):
            rewind()


@contextlib.contextmanager
def leaving_unchanged(
    model: nn.Module, *, keeps_grads: bool = False, **roots: Any
) -> Iterator[Journal]:
    """Undo the block's effects, and warn about those that cannot be undone.

    Args:
        model: The model. It is restored, along with every object that is reachable from it.
        keeps_grads: Whether the block sees the existing gradients, as an optimizer's step must.
        **roots: The function that will run, and its arguments. They are restored like the model.

    Yields:
        The journal. A write to a large tensor is undone only if it goes through ``journal.run``.
    """
    reshard(model)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise ValueError(
            "the model has lazy modules that are not yet initialized: run one forward pass first"
        )
    # Autocast would reuse casts of the weights from before the trace, or leave behind its own.
    torch.clear_autocast_cache()
    with deferring_interrupts() as may_stop, dry_run():
        journal = Journal(may_stop, keeps_grads)
        # A scripted module keeps its children and its tensors where no walk finds them.
        modules = {f"model.{name}".rstrip("."): x for name, x in model.named_modules()}
        journal.save(modules | {f"model.{name}": x for name, x in tensors.items()} | roots)
        try:
            for tensor in tensors.values():
                if tensor.requires_grad and tensor.is_leaf:
                    journal.set_grad_aside(tensor)
            with register_optimizer_step_pre_hook(journal.save_optimizer):
                yield journal
        finally:
            reshard(model)
            messages = journal.undo()
    for message in messages:
        warn(message)
