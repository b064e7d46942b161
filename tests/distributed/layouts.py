"""A model with places to plant a fault, sharded in each way that the tools must follow."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.utils.checkpoint import checkpoint

from tests.distributed.setups import mesh_of
from tests.helpers import assert_identical

FSDP2 = {
    "root": {},
    "blocks": {},
    "kept": {"reshard_after_forward": False},
    "resharded": {"reshard_after_forward": True},
    "mixed": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "offloaded": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    "checkpointed": {},
    "reentrant": {},
}
TENSOR_PARALLEL = ["tp", "dtensors", "sequence", "tp checkpointed"]
ON_TWO_RANKS = [*FSDP2, *TENSOR_PARALLEL]
ON_FOUR_RANKS = ["hsdp", "fsdp2 over sequence"]


def unchanged(x):
    return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 12), nn.Linear(12, 7)
        self.tap = unchanged  # Under tensor parallelism, it gets half of the features.

    def forward(self, x):
        return self.down(self.tap(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    """Seven rows split unevenly, and the head's single row leaves other ranks nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Linear(5, 7), nn.ModuleList([Block(), Block()])
        self.head, self.side = nn.Linear(7, 1), nn.Linear(7, 4)
        self.checkpointing = None

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = (
                block(x)
                if self.checkpointing is None
                else checkpoint(block, x, **self.checkpointing)
            )
        return self.head(x).sin(), self.side(x).sin()


def _split_layers(model, mesh, layout):
    plain = "dtensors" not in layout
    plan = {
        "blocks.*.up": parallel.ColwiseParallel(use_local_output=plain),
        "blocks.*.down": parallel.RowwiseParallel(),
    }
    if not plain:
        plan["side"] = parallel.ColwiseParallel(use_local_output=False)
    if "sequence" in layout:
        plan = {
            "stem": parallel.ColwiseParallel(output_layouts=Shard(1)),
            "blocks.*.norm": parallel.SequenceParallel(),
            "blocks.*.up": parallel.ColwiseParallel(input_layouts=Shard(1)),
            "blocks.*.down": parallel.RowwiseParallel(output_layouts=Shard(1)),
            "head": parallel.RowwiseParallel(input_layouts=Shard(1)),
            "side": parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
    parallel.parallelize_module(model, mesh, plan)


def sharded(layout, model=None):
    """Return the model in this layout, and a copy that is not sharded."""
    model = Net() if model is None else model
    if "checkpointed" in layout or layout == "reentrant":
        model.checkpointing = {"use_reentrant": layout == "reentrant"}
    alone, mesh = copy.deepcopy(model), mesh_of(dist.get_world_size())
    if layout in TENSOR_PARALLEL:
        _split_layers(model, mesh, layout)
        return model, alone
    if layout == "hsdp":
        mesh = mesh_of(2, 2)
    elif layout == "fsdp2 over sequence":
        _split_layers(model, mesh_of(2, 2)["inner"], layout)
        mesh = mesh_of(2, 2)["outer"]
    for module in [model] if layout == "root" else [*model.blocks, model]:
        fully_shard(module, mesh=mesh, **FSDP2.get(layout, {}))
    return model, alone


def batch_for(layout):
    """Ranks that split the layers have the same batch."""
    rank = dist.get_rank()
    seed = 0 if layout in TENSOR_PARALLEL else rank // 2 if "over" in layout else rank
    return torch.randn(6, 4, 5, generator=torch.Generator().manual_seed(seed))


def on_shard(function, x):
    """Apply a function to what this rank holds, so that it can differ between the ranks."""
    if not isinstance(x, DTensor):
        return function(x)
    return DTensor.from_local(function(x.to_local()), x.device_mesh, x.placements)


def state_of(model):
    """Return copies of this rank's weights, and of the gradients that there are."""
    params = list(model.parameters())
    tensors = params + [x.grad for x in params if x.grad is not None]
    return [(x.to_local() if isinstance(x, DTensor) else x).detach().clone() for x in tensors]


def terms_of(model, x, suspect=unchanged):
    def terms():
        prediction, z = model(x)
        return {"fit": prediction.square().mean(), "suspect": on_shard(suspect, z).mean()}

    return terms


def assert_trains_on(model, layout):
    """One more step must give the gradients of a model that no tool has touched."""
    untouched, _ = sharded(layout)
    for each in model, untouched:
        each.zero_grad()
        prediction, z = each(batch_for(layout))
        (prediction.sum() + (z.full_tensor() if isinstance(z, DTensor) else z).sum()).backward()
    assert_identical(state_of(model), state_of(untouched))
