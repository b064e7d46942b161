"""Saving what can change about a tensor: its values, its memory and its place in autograd."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradkeel._compat.autograd_graph import hook_tables
from gradkeel._compat.storages import is_zero_tensor, place_of, set_version, storage_of, version_of
from gradkeel._compat.tensors import has_values, is_plain
from gradkeel._tensors import is_freed
from gradkeel._tracing.saved_objects import Restorers

# Small tensors are copied at once, since numpy and extensions write without calling an operator.
_SMALL_BYTES = 64 << 10
_MAX_COPIED_BYTES = 32 << 20


class SavedTensors:
    """The state of each tensor at the time when it was first seen.

    Attributes:
        has_uncopied: Whether some tensor was not copied up front, so that its values are saved only
            when an operator is about to write to it.
    """

    def __init__(self) -> None:
        self.has_uncopied = False
        self._names: dict[int, str] = {}
        self._layouts, self._autograd = Restorers(), Restorers()
        self._has_layout: set[int] = set()
        self._has_autograd_state: set[int] = set()
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._written: set[object] = set()
        self._sparse: dict[int, tuple[Tensor, Tensor]] = {}
        self._bytes_to_copy = _MAX_COPIED_BYTES

    def keep(self, name: str, tensor: Tensor) -> None:
        """Save a tensor that the function can reach, with its values if it is small."""
        if nn.parameter.is_lazy(tensor):
            return
        self._names[id(tensor)] = name
        self.keep_autograd_state(tensor)
        self._keep_layout(tensor)
        if not _is_dense(tensor):
            self.has_uncopied |= tensor.is_sparse
            return
        self._versions.setdefault(id(tensor), (tensor, version_of(tensor)))
        # Other processes may be training on shared memory, and their writes must stay.
        is_private = tensor.is_cpu and not tensor.is_shared()
        if is_private and tensor.nbytes <= min(_SMALL_BYTES, self._bytes_to_copy):
            self._bytes_to_copy -= tensor.nbytes
            self._copy(tensor)
        else:
            self.has_uncopied = True

    def keep_autograd_state(self, tensor: Tensor) -> None:
        if tensor.is_leaf and id(tensor) not in self._has_autograd_state:
            self._has_autograd_state.add(id(tensor))
            state = tensor.requires_grad, tensor.grad, list(map(dict, hook_tables(tensor)))
            self._autograd[partial(_restore_autograd_state, tensor, *state)] = self._name(tensor)

    def keep_values(self, tensor: Tensor) -> None:
        """Save a tensor that is about to be written."""
        self._keep_layout(tensor)
        if tensor.is_sparse and is_plain(tensor):
            if id(tensor) not in self._sparse:
                self._sparse[id(tensor)] = tensor, tensor.detach().clone()
        elif tensor.layout == torch.strided and is_readable(tensor):
            self._versions.setdefault(id(tensor), (tensor, version_of(tensor)))
            self._written.add(self._copy(tensor))

    def restore(self, *, is_thorough: bool) -> None:
        """Restore all tensors if ``is_thorough``, or else only those known to have changed."""
        self._layouts.run(is_thorough=is_thorough)
        # Copies may overlap, and the earliest must be written last.
        for key, (alias, values) in reversed(self._copies.items()):
            if is_freed(alias):  # FSDP frees what it has gathered. Writing there would crash.
                continue
            if key in self._written or (is_thorough and not _has_same_bits(alias, values)):
                self._written.add(key)
                overwrite(alias, values)
        for tensor, values in self._sparse.values():
            tensor.data = values.clone()
        self._autograd.run(is_thorough=is_thorough)

    def finish(self) -> list[str]:
        """Call after the last ``restore``. Return the names of the tensors that stay changed."""
        restored = {storage for storage, _ in self._copies}
        failed = self._layouts.failed + self._autograd.failed
        # Views share a counter, whose earliest value must be set last.
        for tensor, version in reversed(self._versions.values()):
            if version_of(tensor) == version:
                continue
            if storage_of(tensor) in restored:
                # The values are the old ones, so a graph that awaits its backward pass is valid.
                set_version(tensor, version)
            else:
                failed.append(self._name(tensor))
        return failed

    def _name(self, tensor: Tensor) -> str:
        return self._names.get(id(tensor), "a tensor")

    def _keep_layout(self, tensor: Tensor) -> None:
        """Save a tensor's storage and layout, to undo ``resize_`` or an assignment to ``.data``."""
        is_strided = is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
        if is_strided and id(tensor) not in self._has_layout:
            self._has_layout.add(id(tensor))
            self._layouts[partial(_restore_layout, tensor, tensor.detach())] = self._name(tensor)

    def _copy(self, tensor: Tensor) -> object:
        key = storage_of(tensor), place_of(tensor)
        if key not in self._copies:
            self._copies[key] = tensor.detach(), tensor.detach().clone()
        return key


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and is_readable(tensor)


def _has_same_bits(first: Tensor, second: Tensor) -> bool:
    """NaN is not equal to itself, and not every dtype can be compared."""
    copies = (x.clone(memory_format=torch.contiguous_format) for x in (first, second))
    return torch.equal(*(x.view(x.numel()).view(torch.uint8) for x in copies))


def _restore_layout(tensor: Tensor, alias: Tensor) -> bool:
    if storage_of(tensor) is storage_of(alias) and place_of(tensor) == place_of(alias):
        return False
    tensor.data = alias
    return True


def _restore_autograd_state(
    tensor: Tensor, requires_grad: bool, grad: Tensor | None, hooks: list[dict[int, Any]]
) -> bool:
    is_same = tensor.is_leaf and tensor.requires_grad == requires_grad and tensor.grad is grad
    if is_same and hook_tables(tensor) == hooks:
        return False
    if not tensor.is_leaf:  # It was updated in place from a tensor that requires a gradient.
        tensor.detach_()
    tensor.requires_grad, tensor.grad = requires_grad, grad
    for table, saved in zip(hook_tables(tensor), hooks, strict=True):
        table.clear()
        table.update(saved)
    return True


def is_readable(tensor: Tensor) -> bool:
    """Whether a dense tensor has elements that may be read from below autograd."""
    return (
        not tensor.is_nested
        and tensor.numel() > 0
        and is_plain(tensor)
        and has_values(tensor)
        and not is_zero_tensor(tensor)
        and not is_freed(tensor)
    )


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Write without raising the version counter, which would break a pending backward pass."""
    with torch.inference_mode():
        target = tensor.data
        for dim, stride in enumerate(tensor.stride()):
            if stride == 0 and tensor.shape[dim] > 1:  # Expanded, which copy_ refuses.
                target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        target.copy_(values)
