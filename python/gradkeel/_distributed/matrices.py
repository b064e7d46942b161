"""Working on each sharded matrix whole, on one rank, with the matrices shared out among the ranks.

The shards travel to a matrix's owner along one mesh dimension after another, the last one first,
and the result travels back. Each leg is a single all-to-all for all matrices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


class MatrixShard(NamedTuple):
    """This rank's values of a tensor that is distributed as ``model`` is.

    Attributes:
        is_stack: Whether each index of the first dimension has a matrix of its own.
        cost: The work for one of its matrices, in any unit.
    """

    model: DTensor
    values: Tensor
    is_stack: bool
    cost: int


class _Split(NamedTuple):
    """How the ranks along a mesh dimension divide a tensor of this shape. Replicas have no dim."""

    shape: tuple[int, ...]
    dim: int | None
    spans: list[list[range]]

    def shape_at(self, place: int) -> tuple[int, ...]:
        size = sum(map(len, self.spans[place]))
        return tuple(size if dim == self.dim else old for dim, old in enumerate(self.shape))

    def part_at(self, place: int, tensor: Tensor) -> Tensor:
        if self.dim is None:
            return tensor
        parts = [tensor.narrow(self.dim, x.start, len(x)) for x in self.spans[place]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        assert self.dim is not None
        pieces = [
            part.split(list(map(len, spans)), self.dim)
            for part, spans in zip(parts, self.spans, strict=True)
        ]
        return torch.cat([piece for turn in zip(*pieces, strict=True) for piece in turn], self.dim)


@dataclass
class _Matrix:
    """A matrix that travels to the rank that owns it, and back.

    Attributes:
        home: This rank's shard.
        held: The part that this rank currently holds. It is stale once the rank has sent it on.
        splits: How each mesh dimension divides the matrix.
        owner: The coordinate, along each mesh dimension, of the rank that works on the matrix.
    """

    home: Tensor
    held: Tensor
    splits: dict[int, _Split]
    cost: int
    owner: dict[int, int] = field(default_factory=dict)


def on_one_rank_each(work: Callable[[list[Tensor]], None], shards: Sequence[MatrixShard]) -> None:
    """Have ``work`` change each whole matrix in place, and put the results into the shards.

    All ranks of a mesh must call this with the same tensors in the same order.
    """
    alike: dict[tuple[DeviceMesh, tuple[int, ...], torch.dtype], list[_Matrix]] = defaultdict(list)
    for shard in shards:
        mesh, splits = shard.model.device_mesh, _splits_of(shard)
        # An offloaded shard goes to the device that can send it, which is also the faster one.
        alike[mesh, tuple(splits), shard.values.dtype] += [
            _Matrix(home, home.to(mesh.device_type), splits, shard.cost)
            for home in (shard.values.unbind() if shard.is_stack else [shard.values])
        ]
    for (mesh, dims, _), matrices in alike.items():
        _share_out(matrices, {dim: mesh.size(dim) for dim in dims})
        place = {dim: mesh.get_local_rank(dim) for dim in dims}
        # A matrix passes only through ranks that match its owner along the later dimensions.
        passing, legs = matrices, []
        for dim in reversed(dims):
            legs.append((dim, passing))
            _gather([x for x in passing if x.splits[dim].dim is not None], mesh, dim)
            passing = [matrix for matrix in passing if matrix.owner[dim] == place[dim]]
        work([matrix.held for matrix in passing])
        for dim, passing in reversed(legs):
            _scatter(passing, mesh, dim)
        for matrix in matrices:
            matrix.home.copy_(matrix.held)


def _splits_of(shard: MatrixShard) -> dict[int, _Split]:
    """Return a split for each mesh dimension whose ranks have a part in the same matrices."""
    model, skipped = shard.model, int(shard.is_stack)
    mesh, shape, splits = model.device_mesh, tuple(model.shape[skipped:]), {}
    for index, placement in enumerate(model.placements):
        dim, ranks = getattr(placement, "dim", None), mesh.size(index)
        if ranks == 1 or (shard.is_stack and dim == 0):
            continue
        if dim is None:
            splits[index] = _Split(shape, None, [[]] * ranks)
        else:
            spans = _spans_of(placement, shape[dim - skipped], ranks)
            splits[index] = _Split(shape, dim - skipped, spans)
        shape = splits[index].shape_at(mesh.get_local_rank(index))
    return splits


def _spans_of(placement: Placement, size: int, ranks: int) -> list[list[range]]:
    """Return each rank's indices. FSDP2 over tensor parallel gives a rank several stretches."""
    stretches = _chunks(range(size), getattr(placement, "split_factor", 1))
    return list(map(list, zip(*(_chunks(each, ranks) for each in stretches), strict=True)))


def _chunks(indices: range, count: int) -> list[range]:
    size = -(len(indices) // -count)
    return [indices[place * size : (place + 1) * size] for place in range(count)]


def _share_out(matrices: list[_Matrix], sizes: dict[int, int]) -> None:
    """Give the costliest matrix that is left to the rank that has the least work so far."""
    loads = np.zeros(tuple(sizes.values()))
    for matrix in sorted(matrices, key=lambda matrix: -matrix.cost):
        idlest = np.unravel_index(loads.argmin(), loads.shape)
        loads[idlest] += matrix.cost
        matrix.owner = dict(zip(sizes, map(int, idlest), strict=True))


def _gather(matrices: list[_Matrix], mesh: DeviceMesh, dim: int) -> None:
    if not matrices:
        return
    owned, here = _by_owner(matrices, mesh, dim), mesh.get_local_rank(dim)
    received = _exchange(
        [[matrix.held for matrix in theirs] for theirs in owned],
        [[x.splits[dim].shape_at(place) for x in owned[here]] for place in range(len(owned))],
        mesh.get_group(dim),
        like=matrices[0].held,
    )
    for matrix, *parts in zip(owned[here], *received, strict=True):
        matrix.held = matrix.splits[dim].join(parts)


def _scatter(matrices: list[_Matrix], mesh: DeviceMesh, dim: int) -> None:
    if not matrices:
        return
    owned, here = _by_owner(matrices, mesh, dim), mesh.get_local_rank(dim)
    received = _exchange(
        [
            [x.splits[dim].part_at(place, x.held) for x in owned[here]]
            for place in range(len(owned))
        ],
        [[matrix.splits[dim].shape_at(here) for matrix in theirs] for theirs in owned],
        mesh.get_group(dim),
        like=matrices[0].held,
    )
    for theirs, parts in zip(owned, received, strict=True):
        for matrix, part in zip(theirs, parts, strict=True):
            matrix.held = part


def _by_owner(matrices: list[_Matrix], mesh: DeviceMesh, dim: int) -> list[list[_Matrix]]:
    owned: list[list[_Matrix]] = [[] for _ in range(mesh.size(dim))]
    for matrix in matrices:
        owned[matrix.owner[dim]].append(matrix)
    return owned


def _exchange(
    sent: list[list[Tensor]],
    shapes: list[list[tuple[int, ...]]],
    group: dist.ProcessGroup,
    like: Tensor,
) -> list[list[Tensor]]:
    """Send each rank its list of tensors. Return the lists, of these shapes, that they sent."""
    sizes = [[torch.Size(shape).numel() for shape in theirs] for theirs in shapes]
    incoming = like.new_empty(sum(totals := list(map(sum, sizes))))
    outgoing = torch.cat([like.new_empty(0), *(x.flatten() for theirs in sent for x in theirs)])
    sent_totals = [sum(tensor.numel() for tensor in theirs) for theirs in sent]
    dist.all_to_all_single(incoming, outgoing, totals, sent_totals, group=group)
    return [
        [piece.view(shape) for piece, shape in zip(flat.split(own), theirs, strict=True)]
        for flat, own, theirs in zip(incoming.split(totals), sizes, shapes, strict=True)
    ]
