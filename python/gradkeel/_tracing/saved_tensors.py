"""Saving what can change about a tensor: its values, its memory and its place in autograd."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradkeel._compat.storages import place_of, storage_of
from gradkeel._compat.tensors import has_values, is_plain
from gradkeel._tensors import is_freed
from gradkeel._tracing.snapshots import overwrite

# Small tensors are copied at once, since numpy and extensions write without calling an operator.
_SMALL_BYTES = 64 << 10
_MAX_COPIED_BYTES = 32 << 20
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class SavedTensors:
    """The first state that was seen of each tensor.

    Attributes:
        has_uncopied: Whether the values of some known tensor are saved only if a write is seen.
    """

    def __init__(self) -> None:
        self.has_uncopied = False
        self._names: dict[int, str] = {}
        self._layouts: dict[int, tuple[Tensor, Tensor]] = {}
        self._autograd: dict[int, tuple[Tensor, bool, Tensor | None, list[dict[int, Any]]]] = {}
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._written: set[object] = set()
        self._changing: set[int] = set()
        self._sparse: dict[int, tuple[Tensor, Tensor]] = {}
        self._failed: list[str] = []
        self._bytes_to_copy = _MAX_COPIED_BYTES

    def keep(self, name: str, tensor: Tensor) -> None:
        """Save a tensor that the function can reach, with its values if it is small."""
        if nn.parameter.is_lazy(tensor):
            return
        self._names[id(tensor)] = name
        self.keep_autograd_state(tensor)
        self.keep_layout(tensor)
        if not _is_dense(tensor):
            self.has_uncopied |= tensor.is_sparse
            return
        self._keep_version(tensor)
        # Other processes may be training on shared memory, and their writes must stay.
        is_private = tensor.is_cpu and not tensor.is_shared()
        if is_private and tensor.nbytes <= min(_SMALL_BYTES, self._bytes_to_copy):
            self._bytes_to_copy -= tensor.nbytes
            self._copy(tensor)
        else:
            self.has_uncopied = True

    def keep_autograd_state(self, tensor: Tensor) -> None:
        if tensor.is_leaf and id(tensor) not in self._autograd:
            state = tensor, tensor.requires_grad, tensor.grad, _hooks_of(tensor)
            self._autograd[id(tensor)] = state

    def keep_layout(self, tensor: Tensor) -> None:
        """Remember which memory a tensor is, against ``resize_`` and assignments to ``.data``."""
        if id(tensor) in self._layouts or not is_plain(tensor) or tensor.layout != torch.strided:
            return
        # Under a fake mode the alias is not plain, and nothing real is written.
        if not tensor.is_nested and is_plain(alias := tensor.detach()):
            self._layouts[id(tensor)] = tensor, alias

    def keep_values(self, tensor: Tensor) -> None:
        """Save the values of a tensor that is about to be written."""
        if tensor.is_sparse and is_plain(tensor):
            if id(tensor) not in self._sparse and is_plain(alias := tensor.detach()):
                self._sparse[id(tensor)] = tensor, alias.clone()
        elif tensor.layout == torch.strided and is_readable(tensor) and (key := self._copy(tensor)):
            self._keep_version(tensor)
            self._written.add(key)

    def restore(self, *, is_thorough: bool) -> None:
        """Unless it ``is_thorough``, only what has changed before is put back."""
        self._restore_each(self._layouts, _restore_layout, is_thorough)
        # Copies may overlap, and the earliest must be written last.
        for key, (alias, values) in reversed(self._copies.items()):
            if key in self._written or (is_thorough and not _has_same_bits(alias, values)):
                self._written.add(key)
                overwrite(alias, values)
        for tensor, values in self._sparse.values():
            tensor.data = values.clone()
        self._restore_each(self._autograd, _restore_autograd_state, is_thorough)

    def finish(self) -> list[str]:
        """Call after the last ``restore``. Return the names of the tensors that stay changed."""
        restored = {storage for storage, _ in self._copies}
        # Views share a counter, whose earliest value must be set last.
        for tensor, version in reversed(self._versions.values()):
            if tensor._version == version:
                continue
            if storage_of(tensor) in restored:
                # The values are the old ones, so a graph that awaits its backward pass is valid.
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
            else:
                self._failed.append(self._names.get(id(tensor), "a tensor"))
        return self._failed

    def _keep_version(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self._versions.setdefault(id(tensor), (tensor, tensor._version))

    def _copy(self, tensor: Tensor) -> object:
        key = storage_of(tensor), place_of(tensor)
        if key not in self._copies:
            if not is_plain(alias := tensor.detach()):
                return None
            self._copies[key] = alias, alias.clone()
        return key

    def _restore_each(
        self, saved: Mapping[int, Any], restore: Callable[..., bool], is_thorough: bool
    ) -> None:
        for key in list(saved if is_thorough else filter(saved.__contains__, self._changing)):
            try:
                if restore(*saved[key]):
                    self._changing.add(key)
            except RuntimeError:  # One stubborn tensor must not keep the others from going back.
                self._failed.append(self._names.get(key, "a tensor"))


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
    if is_same and _hooks_of(tensor) == hooks:
        return False
    if not tensor.is_leaf:  # It was updated in place from a tensor that requires a gradient.
        tensor.detach_()
    tensor.requires_grad, tensor.grad = requires_grad, grad
    for name, saved in zip(_HOOKS, hooks, strict=True):
        if (table := getattr(tensor, name)) is not None:
            table.clear()
            table.update(saved)
    return True


def _hooks_of(tensor: Tensor) -> list[dict[int, Any]]:
    return [dict(getattr(tensor, name) or {}) for name in _HOOKS]


def is_readable(tensor: Tensor) -> bool:
    """Whether a dense tensor has elements that may be read from below autograd."""
    return (
        not tensor.is_nested
        and tensor.numel() > 0
        and is_plain(tensor)
        and has_values(tensor)
        and not tensor._is_zerotensor()
        and not is_freed(tensor)
    )
