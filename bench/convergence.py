"""Validation loss of AdamW and both entropy modes, over three tasks, five rates and three seeds."""

import argparse
import math
import statistics
from functools import partial
from pathlib import Path

import matplotlib.figure
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from gradkeel import BGEAdam
from gradkeel.cli._demo.char_model import CharTransformer, Corpus
from gradkeel.cli._text import python_documentation

RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
SEEDS = (0, 1, 2)
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, fused=True),
    "centered": partial(BGEAdam, entropy_mode="centered"),
    "absolute": partial(BGEAdam, entropy_mode="absolute"),
}


class Characters:
    name = "character transformer"
    steps = 500

    def __init__(self):
        self.corpus = Corpus(python_documentation().content)
        self.validation = self.corpus.validation

    def model(self):
        return CharTransformer(self.corpus.vocabulary, width=64, depth=2)

    def sample(self, generator):
        return self.corpus.sample(16, generator)

    def loss(self, model, batch):
        return model(batch)


class Digits:
    steps = 400

    def __init__(self):
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        self.images, self.labels = images.float() / 16, labels
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self.validation, self.training = order[:400], order[400:]

    def sample(self, generator):
        return self.training[torch.randint(len(self.training), (64,), generator=generator)]


class DigitClassifier(Digits):
    name = "CNN on digits"

    def model(self):
        return nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)),
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(512, 10)),
        )

    def loss(self, model, rows):
        return functional.cross_entropy(model(self.images[rows]), self.labels[rows])


class DigitAutoencoder(Digits):
    name = "autoencoder on digits"

    def model(self):
        return nn.Sequential(
            *(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 8)),
            *(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 64)),
        )

    def loss(self, model, rows):
        return functional.mse_loss(model(self.images[rows]), self.images[rows])


def validation_loss(task, make_optimizer, rate, seed):
    torch.manual_seed(seed)
    model = task.model()
    optimizer = make_optimizer(model.parameters(), lr=rate)
    batches = torch.Generator().manual_seed(seed)
    for _ in range(task.steps):
        optimizer.zero_grad()
        task.loss(model, task.sample(batches)).backward()
        optimizer.step()
    with torch.no_grad():
        loss = task.loss(model, task.validation).item()
    return loss if math.isfinite(loss) else math.inf


def sweep(task):
    """Print a Markdown row for each optimizer, and return its losses by rate and seed."""
    losses = {}
    for name, make_optimizer in OPTIMIZERS.items():
        losses[name] = [
            [validation_loss(task, make_optimizer, rate, seed) for seed in SEEDS] for rate in RATES
        ]
        cells = " | ".join(f"{statistics.median(seeds):#.3g}" for seeds in losses[name])
        print(f"| {task.name} | {name} | {cells} |", flush=True)
    return losses


def draw(axes, task, losses):
    for (name, by_rate), style in zip(losses.items(), ("o-", "x--", "s:"), strict=True):
        axes.loglog(RATES, list(map(statistics.median, by_rate)), style, label=name)
        axes.fill_between(RATES, list(map(min, by_rate)), list(map(max, by_rate)), alpha=0.15)
    axes.set(title=f"{task.name}, {task.steps} steps", xlabel="learning rate")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/convergence.png"))
    plot = parser.parse_args().plot
    torch.set_num_threads(1)  # Torch's own sums depend on the thread count.

    print("| Task | Optimizer | " + " | ".join(f"lr {rate:g}" for rate in RATES) + " |")
    print("|---" * (2 + len(RATES)) + "|")
    figure = matplotlib.figure.Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, 3)
    tasks = (Characters(), DigitClassifier(), DigitAutoencoder())
    for axes, task in zip(panels, tasks, strict=True):
        draw(axes, task, sweep(task))
    panels[0].set_ylabel("validation loss (median and range of seeds)")
    panels[0].legend()
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    main()
