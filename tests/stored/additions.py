"""What was added to format version 1 after the files in v1 were written.

`python -m tests.stored.additions FOLDER` writes a new set. Those in v1-additions are never written
again.
"""

import logging
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import gradkeel
from tests.stored.subjects import SAVED_STEPS

# Together, these have every key of the optimizer's state. The matrix is large enough for 8 bits.
GROUPS = {
    "single_pass": ((3, 4), {"single_pass": True, "spike_clip": 2.0}),
    "bits_16": ((200,), {"state_bits": 16}),
    "bits_8": ((32, 129), {"state_bits": 8}),
    "muon": ((5, 7), {"update": "muon"}),
}
BAD_STEP, BAD_ROW = 6, 2


def make_groups():
    sizes = {name: torch.Size(shape) for name, (shape, _) in GROUPS.items()}
    model = nn.ParameterDict({name: torch.zeros(size) for name, size in sizes.items()})
    groups = [{"params": [(name, model[name])], **own} for name, (_, own) in GROUPS.items()]
    return model, gradkeel.BGEAdam(groups, max_entropy_history=4)


def train_groups(model, optimizer, steps):
    for step in steps:
        for param in model.parameters():
            angles = torch.arange(param.numel(), dtype=torch.float64).square()
            param.grad = (angles + step * angles.cos()).sin().float().view_as(param)
        optimizer.step()


def make_network():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    for param in model.parameters():
        param.detach().copy_(torch.arange(param.numel()).cos().view_as(param) / 2)
    return model, gradkeel.BGEAdam(model.named_parameters())


def loss_terms(model, batch):
    return {"fit": model(batch.log()).square().mean(), "size": model[0][0].weight.abs().mean()}


def train_network(model, optimizer, monitor, steps):
    for step in steps:
        batch = (torch.arange(32.0) + step).sin().view(8, 4) + 2
        batch[BAD_ROW, 0] *= -1 if step == BAD_STEP else 1
        monitor.record(batch=batch)
        optimizer.zero_grad()
        monitor.record(loss=(terms := loss_terms(model, batch)))
        sum(terms.values()).backward()
        optimizer.step()


def write_optimizer(folder):
    model, optimizer = make_groups()
    train_groups(model, optimizer, SAVED_STEPS)
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "optimizer.pt")
    (folder / "optimizer.pkl").write_bytes(pickle.dumps((model, optimizer)))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "distributed")


def write_run(folder):
    model, optimizer = make_network()
    options = {"log_dir": folder / "run", "activations": True, "keep_incidents": 1}
    with gradkeel.GradientMonitor(model, optimizer, **options) as monitor:
        train_network(model, optimizer, monitor, SAVED_STEPS)
        torch.save([x.state_dict() for x in (model, optimizer, monitor)], folder / "training.pt")
    (folder / "run/.lock").unlink()


def write_analyses(folder):
    model, optimizer = make_network()
    batch = torch.ones(8, 4)
    text = gradkeel.capture_graph(model, batch, optimizer=optimizer).to_json()
    for prefix in Path(torch.__file__).parents[1], Path(__file__).parents[2]:
        text = text.replace(f"{prefix}/", "")
    (folder / "graph.json").write_text(text)
    plan = gradkeel.graph.plan_memory(model, batch, budget="1MB", optimizer=optimizer)
    (folder / "plan.pkl").write_bytes(pickle.dumps(plan))


if __name__ == "__main__":
    logging.disable()
    for write in write_optimizer, write_run, write_analyses:
        write(Path(sys.argv[1]))
