"""Telling ordinary tensors from wrappers and from tensors without values."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are in its own storage, unlike a wrapper subclass's."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch._is_functional_tensor(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor is more than a shape, as meta and fake tensors are not."""
    return not tensor.is_meta and (is_plain(tensor) or not is_fake(tensor))
