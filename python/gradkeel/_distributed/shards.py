"""Distributed tensors: this rank's part of one, and other tensors laid out the same way."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from gradkeel._compat.tensors import is_sharded_alike, local_shard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


def is_distributed(tensor: object) -> TypeGuard[DTensor]:
    # Until someone has imported the class there can be no instance, and the import is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_elsewhere(tensor: Tensor) -> bool:
    """Whether the tensor is distributed over ranks that do not include this one."""
    return is_distributed(tensor) and tensor.device_mesh.get_coordinate() is None


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard, or the tensor itself if it is not distributed."""
    if not is_distributed(tensor):
        return tensor
    shard: Any = local_shard(tensor)
    # The result of a collective is wrapped until something has waited for it.
    ready: Tensor = shard.wait() if hasattr(shard, "wait") else shard
    return ready


def whole(tensor: Tensor) -> Tensor:
    """Return all of a tensor's values. For a distributed one, all its ranks must call this."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def layout_of(tensor: DTensor) -> tuple[DeviceMesh, tuple[Placement, ...]]:
    return tensor.device_mesh, tensor.placements


def first_element(tensor: Tensor) -> int:
    """Return where this rank's shard starts in the whole tensor. Replicas get the same index.

    Only a split of the first dimension makes a shard a stretch of the whole tensor's memory.
    """
    if not is_distributed(tensor):
        return 0
    mesh, sizes, index = tensor.device_mesh, list(tensor.shape), 0
    places = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    for placement, place, ranks in places:
        if (dim := getattr(placement, "dim", None)) is not None:
            sizes[dim] = -(sizes[dim] // -ranks)
            index += place * sizes[dim] * tensor.stride(dim)
    return index


def is_placed_like(tensor: Tensor, model: Tensor) -> bool:
    """Whether each rank holds the same elements of both."""
    if is_distributed(tensor) and is_distributed(model):
        return layout_of(tensor) == layout_of(model)
    return not is_distributed(tensor) and not is_distributed(model)


def shards_if_alike(model: DTensor, tensors: Sequence[object]) -> list[Tensor] | None:
    """Return this rank's shards of the tensors, if all are split as ``model`` is."""
    if all(isinstance(x, type(model)) and is_sharded_alike(x, model) for x in tensors):
        return list(map(local_shard, tensors))
    return None


def shard_like(model: Tensor, tensor: Tensor) -> Tensor:
    """Return the elements of ``tensor`` that this rank holds of ``model``. It may communicate."""
    if is_placed_like(tensor, model):
        return local(tensor)
    if not is_distributed(model):
        return whole(tensor)
    from torch.distributed.tensor import DTensor

    if is_distributed(tensor) and tensor.device_mesh == model.device_mesh:
        placed = tensor
    else:
        placed = DTensor.from_local(whole(tensor), model.device_mesh)
    # from_local moves tensors to the mesh's device, where an offloaded shard is not.
    return local(placed.redistribute(placements=model.placements)).to(local(model).device)


def finish_reductions(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors with their ``Partial`` placements reduced, many in one collective."""
    if not any(map(is_distributed, tensors)):
        return list(tensors)
    from torch.distributed.tensor import DTensor, Partial, Replicate

    buckets = defaultdict(list)
    for index, tensor in enumerate(tensors):
        # Subclasses of Partial carry data of their own, so they are left to redistribute().
        if is_distributed(tensor) and Partial in map(type, tensor.placements):
            pending = tuple(p if type(p) is Partial else Replicate() for p in tensor.placements)
            buckets[tensor.device_mesh, pending, tensor.dtype].append((index, tensor))

    results = list(tensors)
    for (mesh, pending, _), bucket in buckets.items():
        parts = [local(tensor) for _, tensor in bucket]
        flat = DTensor.from_local(torch.cat([part.flatten() for part in parts]), mesh, pending)
        pieces = flat.full_tensor().split([part.numel() for part in parts])
        for (index, tensor), part, piece in zip(bucket, parts, pieces, strict=True):
            placements = [Replicate() if type(p) is Partial else p for p in tensor.placements]
            results[index] = DTensor.from_local(
                piece.view(part.shape), mesh, placements, shape=tensor.shape, stride=tensor.stride()
            )
    return results
