"""One model, spread over the ranks in each of torch's ways."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

from gradkeel import BGEAdam

mesh_of = functools.cache(
    lambda *shape: init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 12), nn.Linear(12, 7)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def make_model(depth=2, dtype=torch.float32):
    """Seven rows split unevenly, and the head's single row leaves other ranks nothing."""
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(depth)), nn.Linear(7, 1)).to(dtype)


def _tensor_parallel(model, mesh):
    for block in model[:-1]:
        # The sequence-parallel norm is replicated, and gets a Partial gradient.
        split = parallel.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1)
        )
        plan = {
            "norm": parallel.SequenceParallel(),
            "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
            "down": parallel.RowwiseParallel(),
        }
        parallel.parallelize_module(block.norm, mesh, split)
        parallel.parallelize_module(block, mesh, plan)


def groups_for_muon(model):
    groups = BGEAdam.with_muon(model).param_groups
    return [{"params": group["params"], "update": group["update"]} for group in groups]


def spread(kind, model, muon=False, **settings):
    """Return the model to call, its optimizer, and this rank's place among the data's readers."""
    rank, size = dist.get_rank(), dist.get_world_size()
    reader = rank, size
    if kind in ("ddp", "zero"):
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif kind == "fsdp2":
        fully_shard(model, mesh=mesh_of(size))
    elif kind == "hsdp":
        fully_shard(model, mesh=mesh_of(2, 2))
    elif kind == "tp":
        _tensor_parallel(model, mesh_of(size))
        reader = 0, 1
    elif kind == "fsdp2+tp":
        _tensor_parallel(model, mesh_of(2, 2)["inner"])
        fully_shard(model, mesh=mesh_of(2, 2)["outer"])
        reader = rank // 2, 2
    if kind == "zero":
        params = groups_for_muon(model) if muon else model.parameters()
        optimizer = ZeroRedundancyOptimizer(params, BGEAdam, lr=0.01, **settings)
    elif muon:
        optimizer = BGEAdam.with_muon(model, lr=0.01, **settings)
    else:
        optimizer = BGEAdam(model.named_parameters(), lr=0.01, **settings)
    return model, optimizer, reader


def alone(model, muon=False, **settings):
    return (
        model,
        BGEAdam(groups_for_muon(model) if muon else model.parameters(), lr=0.01, **settings),
        (0, 1),
    )


def backward(run, seed):
    model, optimizer, (index, readers) = run
    x = torch.randn(12, 4, 7, generator=torch.Generator().manual_seed(seed)) ** (1 + seed % 3)
    x = x.chunk(readers)[index].to(next(model.parameters()).dtype)
    optimizer.zero_grad()
    (model(x) - x.sum(-1, keepdim=True).sin()).square().mean().backward()


def train(run, seeds):
    for seed in seeds:
        backward(run, seed)
        run[1].step()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(run):
    return [whole(param) for param in run[0].parameters()]


def inner(run):
    """Return the BGEAdam itself."""
    return getattr(run[1], "optim", run[1])
