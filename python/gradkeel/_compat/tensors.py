"""Kinds of tensors, the insides of DTensor, and foreach operations."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

# The tensors that stand for another, each with its module and the attribute that holds the other.
_DISTRIBUTED_WRAPPERS = (
    ("torch.distributed.tensor", "DTensor", "_local_tensor"),
    ("torch.distributed._functional_collectives", "AsyncCollectiveTensor", "elem"),
)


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


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place writes, which a tensor made in inference mode does not keep."""
    return 0 if tensor.is_inference() else tensor._version


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(destinations), list(sources))


def add_scalars(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
    torch._foreach_add_(list(tensors), list(scalars))


def local_shard(tensor: Any) -> Tensor:
    """As ``DTensor.to_local``, which is several times slower and records a node for autograd."""
    shard: Tensor = tensor._local_tensor
    return shard


def _inner_attribute(kind: type) -> str | None:
    for module, name, attribute in _DISTRIBUTED_WRAPPERS if kind is not Tensor else ():
        # Until someone has imported the class there can be no instance, and the import is slow.
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return attribute
    return None


def is_distributed_type(kind: type) -> bool:
    """Whether this is DTensor, or the type of the result of an unfinished collective."""
    return _inner_attribute(kind) is not None


def innermost(tensor: Tensor) -> Tensor:
    """Return the tensor that has the memory on this rank. Its values may not have arrived yet."""
    while attribute := _inner_attribute(type(tensor)):
        tensor = getattr(tensor, attribute)
    return tensor


def is_sharded_alike(tensor: Any, model: Any) -> bool:
    """Whether two DTensors have one shape, mesh and placements, without their slow properties."""
    spec, other = model._spec, tensor._spec
    return other is spec or (
        other.placements == spec.placements
        and other.mesh is spec.mesh
        and other.shape == spec.shape
    )


def distributed_like(model: Any, shard: Tensor) -> Tensor:
    """Return a DTensor that is split like ``model``, and has this shard where it is.

    ``DTensor.from_local`` would move an offloaded shard to the device of its mesh.
    """
    from torch.distributed.tensor import DTensor

    meta = model._spec.tensor_meta._replace(dtype=shard.dtype)
    return DTensor(shard, model._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def uneven_shard(values: Tensor, whole_size: int, mesh: Any) -> Tensor:
    """Return a vector that is sharded over the mesh, with any number of its values on each rank.

    Torch's operators assume even shards, so it is for our own steps and reductions alone.
    """
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size([whole_size]), (1,), values.dtype)
    return DTensor(values, DTensorSpec(mesh, (Shard(0),), meta), requires_grad=False)


def collects_gradient(tensor: Tensor) -> bool:
    """Whether the tensor is a leaf that accumulates a gradient.

    A view of a weight that was made under no_grad looks like such a leaf, but gets no gradient.
    """
    base = tensor._base
    return tensor.requires_grad and not (base is not None and base.requires_grad) and tensor.is_leaf


def cpu_has_bfloat16_products() -> bool:
    """Whether torch multiplies bfloat16 matrices with instructions for them, as few CPUs can."""
    uses_onednn = torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()
    return bool(uses_onednn and torch.cpu._is_avx512_bf16_supported())


def without_autocast() -> AbstractContextManager[object]:
    """As ``torch.autocast(enabled=False)`` for every type of device."""
    guard: AbstractContextManager[object] = torch._C._DisableAutocast()
    return guard
