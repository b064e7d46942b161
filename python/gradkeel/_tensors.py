"""Questions about a tensor's dtype, device and memory layout."""

import torch
from torch import Tensor

from gradkeel._compat.tensors import has_values, is_plain

KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type that sums and updates of such values are computed in."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize <= 4 else torch.float64


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def is_on_gpu(tensor: Tensor) -> bool:
    """Whether the tensor's own storage is on a CUDA device."""
    return tensor.is_cuda and is_plain(tensor)


def is_freed(tensor: Tensor) -> bool:
    """Whether the tensor's storage was resized away, as sharding libraries do between uses."""
    return (
        tensor.numel() > 0
        and is_plain(tensor)
        and has_values(tensor)
        and tensor.untyped_storage().nbytes() == 0
    )


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two indices surely name the same element, as after expand() or unfold()."""
    reaches = [
        (size - 1) * stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1
    ]
    return tensor.numel() > 0 and (0 in reaches or sum(reaches) + 1 < tensor.numel())


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape keep each element at the same offset."""
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.numel() == 0 or all(size == 1 or first == second for size, first, second in strides)


def dense_layout(tensor: Tensor) -> Tensor:
    """Return a tensor with these strides, or with their order if they leave gaps."""
    if tensor.is_contiguous():
        return tensor
    strided = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(strided)


def copy_values(destination: Tensor, source: Tensor) -> Tensor:
    """Like ``copy_``, but a lazily negated view keeps its sign from float16 to float32."""
    return destination.copy_(source.detach().resolve_neg())
