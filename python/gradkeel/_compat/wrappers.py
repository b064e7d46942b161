"""Recognizing torch's wrappers that split a model among ranks without distributed tensors."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store
    from torch.distributed import ProcessGroup


class Peers(NamedTuple):
    """Ranks to reduce over, and the device that their collectives take."""

    group: ProcessGroup
    device: torch.device


def peers_in(group: ProcessGroup, preferred: torch.device) -> Peers:
    """Return the group with the preferred device, or else with one that its back end takes."""
    kinds = [device.type for device in group._device_types]
    if preferred.type in kinds and (preferred.type == "cpu" or torch.accelerator.is_available()):
        return Peers(group, preferred)
    return Peers(group, torch.device("cpu" if "cpu" in kinds else kinds[0]))


def default_store() -> Store:
    """Return the key-value store that the ranks met through, which no collective depends on."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far(group: ProcessGroup | None) -> int:
    """Return how many collectives a process group has run, or 0 if they are not counted."""
    try:
        group = group or torch.distributed.distributed_c10d._get_default_group()
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:
        return 0


def calling_frames() -> Iterator[FrameType]:
    # A frame that held itself in a local would keep all its callers' locals alive.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calling_zero_redundancy_optimizer() -> tuple[Optimizer, Peers] | None:
    """Return the ZeroRedundancyOptimizer that is calling us and its ranks, if there is one.

    It builds its inner optimizer on this rank's parameters and tells it nothing of the rest.
    """
    if not (module := sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")):
        return None
    for frame in calling_frames():
        if frame.f_globals is vars(module):
            owner = frame.f_locals.get("self")
            if isinstance(owner, module.ZeroRedundancyOptimizer):
                return owner, Peers(owner.process_group, owner._default_device)
    return None


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    """Whether this is one of FSDP1's flat parameters, or a rank's slice of an original one."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)
