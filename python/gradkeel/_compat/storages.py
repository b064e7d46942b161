"""A tensor's memory: its storage, its version counter, and notes that all its views share."""

from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

_Note = TypeVar("_Note")


def stored_values(tensor: Tensor) -> Tensor | None:
    """Return the dense tensor that holds a tensor's values, if there is one."""
    if tensor.layout == torch.sparse_coo:
        return tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        return tensor.values()
    return tensor if tensor.layout == torch.strided else None


def stored_count(tensor: Tensor) -> int:
    """Return the number of stored elements, which for a sparse tensor is less than ``numel``."""
    values = stored_values(tensor)
    return (tensor if values is None else values).numel()


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """Return the same object for every view of some memory, for as long as that lives."""
    values = stored_values(tensor)
    return None if values is None else values.untyped_storage()


def place_of(tensor: Tensor) -> tuple[object, ...]:
    """Return a key for a dense tensor's view of its storage: dtype, offset, shape and so on."""
    lazy = tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), lazy


def identity_of(tensor: Tensor | torch.Generator) -> int:
    """As ``id``, for the tensor or generator itself: its Python object may come and go."""
    return tensor._cdata  # type: ignore[union-attr]


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is one of the zeros without memory that forward-mode autograd makes."""
    return tensor._is_zerotensor()


def version_of(tensor: Tensor) -> int:
    """Return autograd's count of in-place writes. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


class StorageNotes(Generic[_Note]):
    """A mapping from tensors, by their storage, that keeps none alive."""

    def __init__(self) -> None:
        self._notes: WeakKeyDictionary[UntypedStorage, _Note] = WeakKeyDictionary()

    def get(self, tensor: Tensor) -> _Note | None:
        storage = storage_of(tensor)
        return None if storage is None else self._notes.get(storage)

    def __setitem__(self, tensor: Tensor, note: _Note) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._notes[storage] = note
