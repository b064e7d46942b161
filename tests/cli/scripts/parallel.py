"""DDP, with a bad batch on rank 1 at step 2."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.AdamW(model.parameters())
data = torch.full((4, 2), float(dist.get_rank()))
data[2] = torch.nan if dist.get_rank() else 0
for x in torch.utils.data.DataLoader(data):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
dist.destroy_process_group()
time.sleep(1)  # As in examples/fsdp2.py, gloo's threads must be idle before Python exits.
