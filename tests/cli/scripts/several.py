"""One kind of loop after another. The fourth step of each has a NaN in its batch."""

import gc
import weakref

import accelerate
import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import gradkeel

DATA = torch.arange(24.0).view(12, 2) / 24
DATA[7, 0] = torch.nan


def adversarial():
    nets = nn.ModuleDict({"maker": nn.Linear(2, 2), "judge": nn.Linear(2, 1)})
    for_judge, for_maker = (torch.optim.SGD(nets[x].parameters(), 0.1) for x in ("judge", "maker"))
    for x in DATA.split(2):
        nets.zero_grad()
        for name, offset in ("judge", 100), ("maker", 200):
            (nets[name](x).mean() + offset).backward()
        for_judge.step()
        for_maker.step()


def in_parts():
    encoder, decoder, scale = nn.Linear(2, 2), nn.Linear(2, 1), torch.ones((), requires_grad=True)
    optimizer = gradkeel.BGEAdam([*encoder.parameters(), *decoder.parameters(), scale])
    for x in DATA.split(2):
        optimizer.zero_grad()
        (decoder(encoder(x)).mean() * scale).backward()
        optimizer.step()
    return weakref.ref(encoder)


def compiled_with_a_scaler():
    graphs, scaler = [], torch.amp.GradScaler("cpu")
    model = torch.compile(nn.Linear(2, 1), backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in DATA.split(2):
        optimizer.zero_grad()
        scaler.scale(model(x).mean() + 100).backward()
        scaler.step(optimizer)
        scaler.update()
    assert len(graphs) == 1
    # Older versions of torch cannot compile the clipping as one graph, even without gradkeel.
    options = {"backend": "eager", "fullgraph": torch.__version__ >= "2.13"}
    clip = torch.compile(lambda x: nn.utils.clip_grad_norm_(x, 1), **options)
    clip(list(model.parameters()))


def accelerated():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(DATA, 2))
    for x in loader:
        optimizer.zero_grad()
        accelerator.backward(model(x).mean())
        optimizer.step()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        return {"loss": self.layer(x).mean() + 100}

    def training_step(self, x):
        return self.layer(x).mean() + 100

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def in_lightning():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "barebones": True}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(Module(), DataLoader(DATA))


def in_transformers():
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(DataLoader([{"x": x, "labels": 0} for x in DATA]))

        def compute_loss(self, model, inputs, **_):
            inputs.pop("labels")
            return model(**inputs)["loss"]

    args = transformers.TrainingArguments(
        "out", max_steps=6, gradient_accumulation_steps=2, use_cpu=True, save_strategy="no"
    )
    Trainer(Module(), args, train_dataset=DATA).train()


adversarial()
encoder = in_parts()
gc.collect()
assert encoder() is None
for loop in compiled_with_a_scaler, accelerated, in_lightning, in_transformers:
    loop()
raise KeyError("the script's own")
