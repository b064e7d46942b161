"""A long monitored run with NaNs, checkpoints and resumes: `python -m bench.soak [STEPS]`."""

import gc
import io
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import gradkeel


class Soak(NamedTuple):
    model: nn.Module
    log: gradkeel.RunLog
    poisoned: list[int]
    resumes: int
    resident_bytes: list[int]  # at each checkpoint


def resident_bytes():
    gc.collect()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def start(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = gradkeel.BGEAdam(model.named_parameters(), max_grad_norm=1.0)
    return model, optimizer, gradkeel.GradientMonitor(model, optimizer, log_dir=folder)


def soak(folder, steps, nan_every=997, save_every=2500, resume_every=20_000):
    """A resume drops everything a little after a checkpoint, and so repeats some steps."""
    model, optimizer, monitor = parts = start(folder)
    stops = set(range(resume_every + save_every // 5, steps, resume_every))
    poisoned, resumes, memory = list(range(nan_every - 1, steps, nan_every)), len(stops), []
    step = 0
    while step < steps:
        if step % save_every == 0:
            torch.save([step, *(part.state_dict() for part in parts)], saved := io.BytesIO())
            memory.append(resident_bytes())
        if step in stops:
            stops.remove(step)
            monitor.close()
            model, optimizer, monitor = parts = start(folder)
            step, *states = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        x, noise = torch.randn(16, 9, generator=torch.Generator().manual_seed(step)).split(8, 1)
        optimizer.zero_grad()
        (model(x) - x[:, :1].sin() - noise / 10).square().mean().backward()
        if (step + 1) % nan_every == 0:
            model[0].weight.grad[0, 0] = torch.nan
        optimizer.step()
        step += 1
    monitor.close()
    return Soak(model, gradkeel.RunLog(folder), poisoned, resumes, memory)


def main(steps):
    warnings.simplefilter("ignore", gradkeel.GradkeelWarning)
    logging.disable()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        begin = time.perf_counter()
        run = soak(first, steps)
        print(f"{steps:,} steps in {time.perf_counter() - begin:.0f} s, {run.resumes} resumes")
        settled = [size / 1e6 for size in run.resident_bytes[1:]]
        print(f"memory after the first checkpoint: {min(settled):.1f} to {max(settled):.1f} MB")
        print("finite weights:", all(x.isfinite().all() for x in run.model.parameters()))
        print("whole log:", run.log.steps.tolist() == list(range(steps)) and not run.log.notes)
        found = [alert.step for alert in run.log.alerts if alert.kind == "nonfinite"]
        print(f"an alert for each of {len(run.poisoned)} NaNs:", found == run.poisoned)
        print("other alerts:", len(run.log.alerts) - len(found))
        unbroken = soak(second, steps, resume_every=steps).model.parameters()
        print("same bits without resumes:", all(map(torch.equal, run.model.parameters(), unbroken)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
