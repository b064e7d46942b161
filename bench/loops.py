"""Training loops on three architectures, with places where a fault can be planted."""

import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, AdamW

from bench.training_runs import Residual, corpus, digits, mlp, sample
from gradkeel import BGEAdam, GradientMonitor

OPTIMIZERS = {
    "AdamW": (AdamW, {"lr": 2e-3}),
    "SGD": (SGD, {"lr": 0.02, "momentum": 0.9}),
    "BGEAdam": (BGEAdam, {"lr": 2e-3}),
}


class Network(nn.Module):
    def __init__(self, stem, blocks, head):
        super().__init__()
        self.stem, self.blocks, self.head = stem, nn.ModuleList(blocks), head

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qk, self.v = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        parts = *self.qk(x).chunk(2, dim=-1), self.v(x)
        heads = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def perceptron():
    blocks = (Residual(nn.LayerNorm(32), mlp(32, 64, 32)) for _ in range(3))
    return Network(nn.Linear(64, 32), blocks, nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10)))


def convolutional():
    stem = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3))
    blocks = (Residual(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, 1, 1)) for _ in range(3))
    return Network(
        stem, blocks, nn.Sequential(nn.GroupNorm(1, 8), nn.Flatten(), nn.Linear(288, 10))
    )


def transformer():
    def block():
        attention = Residual(nn.LayerNorm(32), Attention(32))
        return nn.Sequential(attention, Residual(nn.LayerNorm(32), mlp(32, 64, 32)))

    tokens = corpus().vocabulary
    head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, tokens))
    return Network(nn.Embedding(tokens, 32), (block() for _ in range(3)), head)


def images():
    pixels, labels = sample(digits(), 32)
    return pixels + 0.2 * torch.randn_like(pixels), labels


def text():
    windows = corpus().sample(8, torch.default_generator)
    return windows[:, :24], windows[:, 1:25]


ARCHITECTURES = {
    "MLP": (perceptron, images),
    "CNN": (convolutional, images),
    "transformer": (transformer, text),
}


class Loop:
    """A healthy loop. A subclass changes one of its methods."""

    steps = 600
    architectures, optimizers = tuple(ARCHITECTURES), tuple(OPTIMIZERS)

    def __init__(self, architecture, optimizer, seed):
        torch.manual_seed(seed)
        make_model, self.batch = ARCHITECTURES[architecture]
        kind, settings = OPTIMIZERS[optimizer]
        self.model, self.rate = self.adapt(make_model()), settings["lr"]
        self.optimizer = kind(self.groups(), **settings)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.schedule)
        self.monitor = GradientMonitor(self.model, self.optimizer, activations=True)
        self.step, self.losses = 0, []

    def run(self):
        with self.monitor:
            for self.step in range(self.steps):  # noqa: B020
                self.clear()
                self.backward()
                self.update()
                self.end_step()
        return self.monitor.alerts

    def adapt(self, model):
        return model

    def groups(self):
        return [param for param in self.model.parameters() if param.requires_grad]

    def schedule(self, step):
        return 1

    def clear(self):
        self.optimizer.zero_grad()

    def loss(self, inputs, labels):
        if inputs.is_floating_point():
            inputs = inputs.to(next(self.model.parameters()).dtype)
        return functional.cross_entropy(self.model(inputs).flatten(0, -2).float(), labels.flatten())

    def backward(self, share=1):
        loss = self.loss(*self.batch())
        self.monitor.record(loss=loss)
        self.losses.append(loss.item())
        (share * loss).backward()

    def update(self):
        self.optimizer.step()

    def end_step(self):
        self.scheduler.step()
