"""Weights & Biases, offline."""

import json
import math

import pytest
import torch
import wandb

from gradkeel import GradientMonitor
from gradkeel.integrations.wandb import write_to_wandb


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in "DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(mode="offline", settings={"console": "off", "x_disable_stats": True}) as run:
        yield run
    wandb.teardown()


def test_values_and_alerts_reach_the_run_beside_the_callers_own_steps(run, tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    with GradientMonitor(model) as monitor:
        write_to_wandb(monitor, every=2)
        for step, norm in enumerate([1, math.nan, 3, 4]):
            model.weight.grad = torch.full((1, 1), float(norm))
            monitor.record(loss=0.5)
            monitor.update()
            run.log({"own": step}, step=step + 1)
    run.log({}, commit=True)
    summary = run.summary
    assert (summary["gradient_norm/weight"], summary["gradkeel/step"]) == (3, 2)
    assert (summary["monitor/loss"], summary["own"]) == (0.5, 3)
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/gradient_alerts*")
    ((step, severity, kind, layer, *_),) = json.loads(table.read_text())["data"]
    assert (step, severity, kind, layer) == (1, "critical", "nonfinite", "weight")
