"""Train a sharded model on the CPU with FSDP2, and resume it on any number of ranks.

torchrun --nproc-per-node 2 examples/fsdp2.py [--checkpoint FOLDER]
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradkeel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="resumed from if it exists, and saved to")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1)
    )
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)

    # After sharding, as with any optimizer. The clipping norm is that of the whole model.
    optimizer = gradkeel.BGEAdam(model.named_parameters(), lr=3e-3, max_grad_norm=1.0)

    def gather_state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if options.checkpoint and (options.checkpoint / ".metadata").exists():
        state = gather_state()
        dcp.load(state, checkpoint_id=options.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    torch.manual_seed(1 + dist.get_rank())
    for step in range(options.steps):
        x = torch.randn(64, 8)
        loss = nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % 20 == 0 or step == options.steps - 1):
            print(f"step {step:3}  loss {loss.item():.4f}  gradient norm {optimizer.grad_norm:.4f}")

    if options.checkpoint:
        dcp.save(gather_state(), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()
    # The mesh keeps gloo's threads alive. If one still holds the last collective's tensors when
    # Python exits, PyTorch aborts the process, so they get a moment to release them.
    time.sleep(1)


if __name__ == "__main__":
    main()
