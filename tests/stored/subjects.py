"""What the stored files are of. `python -m tests.stored.subjects FOLDER` writes a new set.

The files of a released format are never written again.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import gradkeel

SAVED_STEPS, LATER_STEPS = range(30), range(30, 35)


def make_model():
    weights = {
        "wide": torch.arange(12.0).reshape(3, 4).cos(),
        "narrow": torch.arange(5.0).sin().bfloat16(),
    }
    return nn.ParameterDict(weights)


def make_optimizer(model):
    return gradkeel.BGEAdam(model.named_parameters(), max_entropy_history=4, nonfinite="skip_step")


def train(model, optimizer, steps):
    """The gradients use no generator, whose numbers may change with torch."""
    for step in steps:
        for param in model.parameters():
            grad = (torch.arange(param.numel()) * 1.7 + step).sin() * (100 if step == 25 else 1)
            param.grad = grad.reshape(param.shape).to(param.dtype)
        optimizer.step()


def write_training(folder):
    optimizer = make_optimizer(model := make_model())
    with gradkeel.GradientMonitor(model, optimizer, log_dir=folder / "run") as monitor:
        train(model, optimizer, SAVED_STEPS)
        for name, part in {"model": model, "optimizer": optimizer, "monitor": monitor}.items():
            torch.save(part.state_dict(), folder / f"{name}.pt")
    (folder / "run/.lock").unlink()


def write_analyses(folder):
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU())
    graph = gradkeel.capture_graph(model, torch.ones(8, 4), backward=True)
    text = graph.to_json().replace(str(Path(torch.__file__).parents[1]), "site-packages")
    (folder / "graph.json").write_text(text)

    auditor = gradkeel.GradientAuditor({"shapes": [(), "broadcast"]}, built_ins=False)
    auditor.register("add", torch.add, [(torch.ones(2), torch.ones(2))], "elementwise")
    auditor.register("bessel_j0", torch.special.bessel_j0, [torch.ones(2)], "special")
    auditor.register_non_differentiable("hash")
    auditor.audit_all().save(folder / "audit.json")


if __name__ == "__main__":
    write_training(Path(sys.argv[1]))
    write_analyses(Path(sys.argv[1]))
