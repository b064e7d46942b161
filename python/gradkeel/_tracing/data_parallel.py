"""Finding the ranks that train a model together, and running the model on one rank alone."""

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkeel._compat.dispatch import map_tensors
from gradkeel._compat.modules import is_joining
from gradkeel._compat.sharding.ddp import without_communication
from gradkeel._compat.sharding.fsdp2 import is_under_fsdp2
from gradkeel._compat.wrappers import Peers, is_flattened_by_fsdp1, peers_in
from gradkeel._distributed import is_distributed

_T = TypeVar("_T")


def find_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    """Return the DDP wrappers of any part of the model."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    if inside := [x for x in model.modules() if isinstance(x, DistributedDataParallel)]:
        return inside
    return wrappers_around(model.parameters())


def wrappers_around(params: Iterable[torch.Tensor]) -> list[DistributedDataParallel]:
    """Return the DDP wrappers of any of these parameters, by searching all live wrappers."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    own, every = set(map(id, params)), instances_of(DistributedDataParallel)
    return [wrapper for wrapper in every if not own.isdisjoint(map(id, wrapper.parameters()))]


def instances_of(kind: type[_T]) -> list[_T]:
    """Return all instances of a class. This searches the whole heap, so it is slow."""
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [x for x in gc.get_referrers(*kinds) if issubclass(type(x), kind)]


def census_of(kind: type) -> int:
    """Return a number that changes when an instance of the class is created or freed.

    It is the reference count of the class and its subclasses, to which each instance adds one.
    """
    return sys.getrefcount(kind) + sum(map(census_of, kind.__subclasses__()))


def peers_of(wrappers: list[DistributedDataParallel]) -> Peers | None:
    """Return the ranks that run each backward pass of the wrapped model in step with this one."""
    for wrapper in wrappers:
        # Under join(), ranks that are out of data answer DDP's own collectives only.
        if is_joining(wrapper):
            return None
        return Peers(wrapper.process_group, wrapper.device)
    return None


def sharing_ranks(model: nn.Module) -> Peers | None:
    """Return all ranks if the model is sharded, in which case no rank can run it alone."""
    ranks = all_ranks(model)
    if ranks and (any(map(is_sharded, model.parameters())) or is_under_fsdp2(model)):
        return peers_in(*ranks)
    return None


def all_ranks(model: nn.Module) -> Peers | None:
    if not (dist.is_available() and (world := dist.group.WORLD)):
        return None
    return Peers(world, next(model.parameters(), torch.empty(0)).device)


def is_sharded(param: torch.Tensor) -> bool:
    return is_distributed(param) or is_flattened_by_fsdp1(param)


@contextlib.contextmanager
def bypassing(wrappers: list[DistributedDataParallel]) -> Iterator[list[DistributedDataParallel]]:
    """Have each wrapper call its module directly, so that nothing is sent or awaited.

    Yields:
        A list that gains each wrapper that is called while gradients are enabled.
    """
    called: list[DistributedDataParallel] = []

    # A dry run restores the lists that it can reach, but does not look inside gradkeel's closures.
    def prepare(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            called.append(wrapper)
        if wrapper.device_ids:
            return map_tensors(lambda tensor: tensor.to(wrapper.device), (args, kwargs))
        return args, kwargs

    with contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(without_communication(wrapper, partial(prepare, wrapper)))
        yield called


def _fsdp2_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Importing it would take a second.
    return [x for x in model.modules() if isinstance(x, fsdp.FSDPModule)] if fsdp else []


def reshard(model: nn.Module) -> None:
    """Make FSDP2 free its gathered parameters, so that its state matches the sharded ones."""
    for module in _fsdp2_modules(model):
        module.reshard()


def refuse_fsdp1(model: nn.Module, tool: str = "LossDebugger") -> None:
    if any(map(is_flattened_by_fsdp1, model.parameters())):
        raise NotImplementedError(
            f"{tool} cannot diagnose parameters that FSDP1 has flattened and sharded: use FSDP2 "
            f"(fully_shard), or run {tool} on an unsharded copy of the model with the same batch"
        )
