"""Ranks that each hold different parameters of one model, as pipeline stages do."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from gradkeel._compat.wrappers import Peers, peers_in
from gradkeel._distributed.shards import is_distributed, local


def partition_peers(group: object, params: Iterable[Tensor]) -> Peers:
    """Return the ranks of a ``process_group`` argument, after checking it."""
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "process_group must be a ProcessGroup that this rank is in, such as "
            f"mesh['pp'].get_group(), or None; got {type(group).__name__}"
        )
    params = list(params)
    others = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
    for mesh in {param.device_mesh for param in params if is_distributed(param)}:
        if shared := others.intersection(mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"rank {min(shared)} is in process_group and also holds shards of this rank's "
                "parameters, so their gradient norm would count twice. BGEAdam already reduces "
                "over a DTensor's device mesh. Pass a process group whose ranks hold different "
                "parameters, such as pipeline stages"
            )
    return peers_in(group, local(params[0]).device if params else torch.device("cpu"))
