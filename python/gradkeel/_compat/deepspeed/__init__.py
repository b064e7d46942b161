"""Detecting DeepSpeed ZeRO around an optimizer, and mapping its flat partitions to parameters."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from gradkeel._compat.deepspeed.layouts import spans_in
from gradkeel._compat.tensors import uneven_shard
from gradkeel._compat.wrappers import calling_frames, peers_in
from gradkeel._errors import warn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The Partitioning is stored in this attribute of the optimizer, so that both are freed together.
# The optimizer neither pickles nor saves the attribute.
_ATTRIBUTE = "_gradkeel_partitioning"
# What DeepSpeed adds to the norm when it clips.
_CLIP_EPS = 1e-6
_RATE_KEYS = "lr", "initial_lr", "max_lr"


class Piece(NamedTuple):
    """One of the model's parameters, and the span of a partition that has its elements, if any."""

    param: Tensor
    name: str
    span: slice
    mesh: DeviceMesh

    def as_shard(self, values: Tensor) -> Tensor:
        """Return a DTensor as long as the whole parameter, of which this rank has these values."""
        return uneven_shard(values, whole_numel(self.param), self.mesh)


class Partition(NamedTuple):
    """A flat tensor in the optimizer. On every rank, it has a piece for the same parameters."""

    flat: Tensor
    pieces: list[Piece]


class Partitioning:
    """The partitions of a ZeRO optimizer, which steps them in one call or in one call each.

    Attributes:
        param_groups: The model's own parameters with their names, as an optimizer would list them,
            and the learning rates that they were last handed over with.
    """

    def __init__(self, host: Any) -> None:
        self._host = host
        self._partitions = {id(each.flat): each for each in _partitions_in(host)}
        self._groups: dict[int, dict[str, Any]] = {
            key: {"params": [x.param for x in pieces], "param_names": [x.name for x in pieces]}
            for key, (_, pieces) in self._partitions.items()
        }
        self.param_groups = list(self._groups.values())

    def handed_to(self, optimizer: Optimizer) -> list[tuple[dict[str, Any], Partition]]:
        """Return the partitions that the present call of ``step()`` is for, with their groups."""
        handed = [
            (group, self._partitions[id(flat)])
            for group in optimizer.param_groups
            for flat in group["params"]
            if flat.grad is not None and id(flat) in self._partitions
        ]
        for group, partition in handed:
            own = self._groups[id(partition.flat)]
            own |= {key: group[key] for key in _RATE_KEYS if key in group}
        return handed

    def place_of(self, handed: Sequence[tuple[object, Partition]]) -> tuple[bool, bool]:
        """Return whether the call for these partitions is the first of a step, and the last."""
        keys, order = [id(partition.flat) for _, partition in handed], list(self._partitions)
        return order[0] in keys, order[-1] in keys

    def clip_factor(self) -> Tensor | None:
        """Return what DeepSpeed's own clipping has multiplied this step's gradients by."""
        if (norm := self._unclipped_norm()) is None or not self._host.clip_grad:
            return None
        factor: Tensor = (self._host.clip_grad / (norm + _CLIP_EPS)).clamp_max(1)
        return factor

    def whole_norm(self) -> Tensor | None:
        """Return the norm of all gradients as the optimizer gets them, if DeepSpeed took it."""
        norm, factor = self._unclipped_norm(), self.clip_factor()
        return norm if norm is None or factor is None else norm * factor

    def _unclipped_norm(self) -> Tensor | None:
        if (norm := self._host._global_grad_norm) is None:
            return None
        norm = torch.as_tensor(norm).detach().double().reshape(())
        return torch.where(norm < 0, torch.nan, norm)  # DeepSpeed reports a NaN norm as -1.


def is_zero_optimizer(candidate: object) -> bool:
    module = sys.modules.get("deepspeed.runtime.base_optimizer")
    return module is not None and isinstance(candidate, module.ZeROOptimizer)


def is_engine(candidate: object) -> bool:
    module = sys.modules.get("deepspeed.runtime.engine")
    return module is not None and isinstance(candidate, module.DeepSpeedEngine)


def whole_numel(param: Tensor) -> int:
    """Under stage 3, a parameter is empty except while its layer runs."""
    return getattr(param, "ds_numel", None) or param.numel()


def partitioning_of(optimizer: Optimizer) -> Partitioning | None:
    """Return how ZeRO splits the optimizer's parameters, if it is calling us or has been seen."""
    if "deepspeed" not in sys.modules:
        return None
    if _ATTRIBUTE not in vars(optimizer):
        for frame in calling_frames():
            if frame.f_globals.get("__name__", "").startswith("deepspeed."):
                host: Any = frame.f_locals.get("self")
                if is_zero_optimizer(host) and host.optimizer is optimizer:
                    note_host(host)
                    break
    return vars(optimizer).get(_ATTRIBUTE)


def note_host(host: Any) -> None:
    """Let ``partitioning_of`` answer for the optimizer inside this ZeRO optimizer."""
    if _ATTRIBUTE in (known := vars(host.optimizer)):
        return
    try:
        known[_ATTRIBUTE] = Partitioning(host)
    except (AttributeError, LookupError) as error:
        known[_ATTRIBUTE] = None
        warn(
            f"DeepSpeed's {type(host).__name__} does not show where each parameter lies in its "
            f"flat partitions ({error}). BGEAdam will compute entropy, clip and skip steps for "
            "each rank's partition instead of for each parameter, and a GradientMonitor will not "
            "see any parameter's gradient. To clip, set gradient_clipping in DeepSpeed's config"
        )


def _partitions_in(host: Any) -> Iterator[Partition]:
    from torch.distributed.device_mesh import DeviceMesh

    @functools.cache
    def mesh_of(group: Any) -> DeviceMesh:
        return DeviceMesh.from_group(group, peers_in(group, torch.device("cuda")).device.type)

    for flat, group, spans in spans_in(host):
        names, mesh = host.param_names, mesh_of(group or dist.group.WORLD)
        yield Partition(flat, [Piece(x, names.get(x, ""), span, mesh) for x, span in spans])
