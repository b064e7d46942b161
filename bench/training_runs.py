"""Small real training runs, healthy and sick. As a script, it records the healthy ones' norms."""

import argparse
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.nn import functional
from torch.optim import SGD, AdamW, RMSprop

from gradkeel import BGEAdam
from gradkeel.cli._demo.char_model import CharTransformer, Corpus
from gradkeel.cli._text import python_documentation

STEPS = 1500


@functools.cache
def digits():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return images.float() / 16, labels


@functools.cache
def diabetes():
    features, targets = (torch.tensor(x).float() for x in load_diabetes(return_X_y=True))
    return features / features.std(), (targets - targets.mean()) / targets.std()


@functools.cache
def corpus():
    return Corpus(python_documentation().content)


def sample(data, size):
    rows = torch.randint(len(data[0]), (size,))
    return data[0][rows], data[1][rows]


def classify(model, size=32):
    images, labels = sample(digits(), size)
    return functional.cross_entropy(model(images + 0.1 * torch.randn_like(images)), labels)


def regress(model):
    features, targets = sample(diabetes(), 16)
    return functional.mse_loss(model(features)[:, 0], targets)


def predict_text(model):
    return model(corpus().sample(4, torch.default_generator))


def mlp(*widths, activation=nn.ReLU):
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class Residual(nn.Module):
    def __init__(self, *layers, width=None):
        super().__init__()
        self.branch = nn.Sequential(*layers)
        self.gamma = nn.Parameter(torch.full((width,), 1e-6)) if width else 1

    def forward(self, x):
        return x + self.gamma * self.branch(x)


def resnet():
    """Each block starts as the identity, so its inner gradients start at zero."""

    def block():
        last = nn.BatchNorm2d(8)
        nn.init.zeros_(last.weight)
        convs = [nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(2)]
        return Residual(convs[0], nn.BatchNorm2d(8), nn.ReLU(), convs[1], last)

    stem = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8)
    return nn.Sequential(*stem, block(), block(), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))


def layer_scale():
    blocks = [
        Residual(nn.LayerNorm(32), mlp(32, 64, 32, activation=nn.GELU), width=32) for _ in range(3)
    ]
    return nn.Sequential(nn.Linear(64, 32), *blocks, nn.Dropout(0.2), nn.Linear(32, 10))


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.tokens = nn.Embedding(corpus().vocabulary, 32)
        self.cell = cell(32, 48, num_layers=2, batch_first=True)
        self.head = nn.Linear(48, corpus().vocabulary)

    def forward(self, windows):
        hidden, _ = self.cell(self.tokens(windows[:, :24]))
        return functional.cross_entropy(self.head(hidden).mT, windows[:, 1:25])


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(64, 64, 16), mlp(8, 64, 64)

    def forward(self):
        images, _ = sample(digits(), 32)
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        logits = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        error = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        return (error + divergence) / len(images)


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter that starts at zero."""

    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return x + functional.gelu(self.base(x) + self.up(self.down(x)))


def lora():
    return nn.Sequential(*(Adapted(64) for _ in range(4)), nn.Linear(64, 10))


def image_transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    stem = nn.Unflatten(1, (4, 16)), nn.Linear(16, 32)
    return nn.Sequential(*stem, nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(128, 10))


def group_norm_cnn():
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.GroupNorm(2, outputs), nn.SiLU()

    stages = *stage(1, 8), *stage(8, 8), *stage(8, 16)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *stages, nn.Flatten(), nn.Linear(64, 10))


def tiny_bert():
    config = transformers.BertConfig(
        vocab_size=corpus().vocabulary,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
    )
    return transformers.BertForSequenceClassification(config)


def classify_text(model):
    """Tell text from common characters. Once that is learnt, the rare mistakes dominate."""
    windows, labels = corpus().sample(8, torch.default_generator)[:, :32], torch.randint(2, (8,))
    noise = corpus().sample(8, torch.default_generator)[:, :32] % 20
    return model(torch.where(labels[:, None] == 1, windows, noise), labels=labels).loss


class Mixture(nn.Module):
    """Top-1 routing. Without ``imbalance`` in the loss, most experts fall idle."""

    def __init__(self, width=32, experts=8):
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, experts)
        self.experts = nn.ModuleList(mlp(width, width, width) for _ in range(experts))

    def forward(self, x):
        hidden = self.norm(x)
        shares = self.router(hidden).softmax(-1)
        weights, choices = shares.max(-1)
        loads = torch.bincount(choices, minlength=len(self.experts)) / len(x)
        self.imbalance = len(self.experts) * loads @ shares.mean(0)
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (rows := choices == number).any():
                output[rows] = weights[rows, None] * expert(hidden[rows])
        return x + output


def mixture():
    return nn.Sequential(nn.Linear(64, 32), Mixture(), Mixture(), nn.Linear(32, 10))


def classify_and_balance(model):
    return classify(model) + 0.01 * (model[1].imbalance + model[2].imbalance)


def deep_narrow():
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU()) for _ in range(12)]
    return nn.Sequential(nn.Linear(64, 16), *blocks, nn.Linear(16, 10))


def warm_cosine(step):
    return min((step + 1) / 100, (1 + math.cos(math.pi * step / STEPS)) / 2)


class Run(NamedTuple):
    model: Callable
    loss: Callable
    optimizer: Callable
    schedule: Callable = lambda step: 1


def using(optimizer, lr, **settings):
    return functools.partial(optimizer, lr=lr, **settings)


def transformer():
    return CharTransformer(corpus().vocabulary, 32, 3)


HEALTHY = {
    "resnet": Run(resnet, classify, using(SGD, 0.02, momentum=0.9), lambda t: 0.1 ** (t // 600)),
    "lstm": Run(lambda: Recurrent(nn.LSTM), predict_text, using(AdamW, 3e-3)),
    "vae": Run(Vae, lambda model: model(), using(BGEAdam, 2e-3)),
    "layer_scale": Run(layer_scale, classify, using(AdamW, 2e-3), warm_cosine),
    "regression": Run(lambda: mlp(10, 32, 32, 1), regress, using(SGD, 0.01, momentum=0.9)),
    "lora": Run(lora, classify, using(AdamW, 1e-3)),
    "warmed_lm": Run(transformer, predict_text, using(BGEAdam, 3e-3), warm_cosine),
    "bert": Run(tiny_bert, classify_text, using(AdamW, 1e-3)),
    "mixture": Run(mixture, classify_and_balance, using(AdamW, 1e-3)),
    "unbalanced_mixture": Run(mixture, classify, using(AdamW, 1e-3)),
    "deep_narrow": Run(deep_narrow, functools.partial(classify, size=8), using(AdamW, 1e-3)),
}
# The rules' constants were not tuned on these.
HELD_OUT = {
    "gru": Run(lambda: Recurrent(nn.GRU), predict_text, using(RMSprop, 2e-3)),
    "vit": Run(image_transformer, classify, using(AdamW, 1e-3), warm_cosine),
    "group_norm": Run(group_norm_cnn, classify, using(BGEAdam, 2e-3)),
    "deep_tanh": Run(
        lambda: mlp(64, *[48] * 6, 10, activation=nn.Tanh), classify, using(AdamW, 1e-3)
    ),
}
SICK = {
    "rate too high": Run(
        lambda: mlp(10, 32, 32, 1), regress, using(SGD, 0.01, momentum=0.9), lambda t: 1.02**t
    ),
    "deep sigmoid net": Run(
        lambda: mlp(64, *[32] * 10, 10, activation=nn.Sigmoid), classify, using(SGD, 0.1)
    ),
    "dying ReLUs": Run(lambda: mlp(64, 64, 64, 10), classify, using(AdamW, 0.2)),
}


def start(run, seed=0):
    """Return the model, its optimizer, and a function that takes one step."""
    torch.manual_seed(seed)
    model = run.model()
    optimizer = run.optimizer([param for param in model.parameters() if param.requires_grad])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, run.schedule)

    def step(monitor=None):
        optimizer.zero_grad()
        loss = run.loss(model)
        if monitor:
            monitor.record(loss=loss)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    return model, optimizer, step


def record(name, run, folder, seed):
    model, _, step = start(run, seed)
    params = {key: param for key, param in model.named_parameters() if param.requires_grad}
    losses, norms = [], []
    for _ in range(STEPS):
        losses.append(step())
        norms.append([0 if x.grad is None else x.grad.norm().item() for x in params.values()])
    np.savez_compressed(folder / name, names=list(params), norms=np.float32(norms))
    print(f"{name}: loss {np.mean(losses[:20]):.3g} -> {np.mean(losses[-100:]):.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="+", default=list(HEALTHY | HELD_OUT))
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.runs:
        record(name, (HEALTHY | HELD_OUT)[name], args.folder, args.seed)
