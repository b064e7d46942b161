"""Runs with known events, and reading the data of their pages."""

import base64
import json
import re
import zlib

import numpy as np
import torch

from gradkeel import Alert
from gradkeel.monitor import RunSummary
from gradkeel.monitor._results import FIELDS
from gradkeel.monitor.summary.overview import Overview
from tests.monitor.test_log import Run

HOSTILE = (
    "</script><img src=x onerror=document.title=1>",
    '<a href="x">&amp;{{ 1 }}',
    "[red]\x1b[2J",
)
NAMES = (*HOSTILE[:2], *(f"block{index}.weight" for index in range(2, 40)))
SPIKED, BROKEN, FADING = NAMES[:15], NAMES[20], NAMES[30]


def troubled_run():
    """Return the monitor of a run with a spike at 400, a NaN at 900, and a fade from 1,200."""
    norms = np.random.default_rng(0).lognormal(0, 0.05, (1500, len(NAMES)))
    norms[400, : len(SPIKED)] *= 200
    norms[900, NAMES.index(BROKEN)] = np.nan
    norms[1200:, NAMES.index(FADING)] *= 0.96 ** np.arange(300)
    losses = 1 + 2 * np.exp(-np.arange(1500) / 300)
    losses[400] *= 20
    run, gradients = Run(None, NAMES), torch.zeros(len(NAMES), 1).double()
    for param, gradient in zip(run.model.parameters(), gradients, strict=True):
        param.grad = gradient
    for row, loss in zip(torch.from_numpy(norms), losses.tolist(), strict=True):
        gradients[:, 0] = row
        run.monitor.record(loss=loss)
        run.monitor.update()
    return run.monitor


def lora_run(folder, blocks=4, frozen_in_a_block=19):
    """Return a run in which the last 3 parameters of each block train, and the others do not."""
    own = [*(f"base{index}" for index in range(frozen_in_a_block)), "lora_a", "lora_b", "lora_c"]
    run = Run(folder, [f"block{block}.{name}" for block in range(blocks) for name in own])
    for name, param in run.model.named_parameters():
        param.requires_grad_("lora" in name)
    return run


def noisy_summary(names, steps, spikes, alerts=()):
    """Return a run in which every field is noise, and the layers in ``spikes`` jump at a step."""
    generator, overview, alerts = np.random.default_rng(0), Overview(names), list(alerts)
    levels = generator.lognormal(-3, 1, len(names)).astype(np.float32)
    for step in range(steps):
        values = levels * (1 + generator.random((len(FIELDS), len(names)), np.float32))
        values[FIELDS.index("health")] = 0
        if (layer := spikes.get(step)) is not None:
            values[0, layer], values[FIELDS.index("health"), layer] = 1000, 2
            name = names[layer]
            alerts.append(Alert("exploding", name, step, 1000, 1, (name,), "a spike", size=1e4))
        overview.add(step, values, {"loss": 1 + step % 7})
    return RunSummary(overview, alerts, [])


def data_of(path):
    return json.loads(re.search(r'id="run-data">(.*?)</script>', path.read_text("utf-8"))[1])


def unpacked(packed):
    planes = np.frombuffer(zlib.decompress(base64.b64decode(packed["data"])), np.uint8)
    unsigned = planes.reshape(4, -1).T.copy().view("<i4")[:, 0]
    codes = np.cumsum((unsigned >> 1) ^ -(unsigned & 1), dtype=np.int32)
    return (codes << packed["shift"]).view(np.float32)
