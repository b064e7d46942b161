"""Long monitored runs with planted faults, checkpoints and resumes: `make soak`."""

import argparse
import contextlib
import gc
import io
import logging
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import gradkeel

# Each has BGEAdam's settings, and whether it steps in the backward pass.
SETUPS = {
    "clipped": ({"max_grad_norm": 1.0}, False),
    "single pass, 16 bits": ({"single_pass": True, "state_bits": 16}, False),
    "8 bits, spike_clip, in backward": ({"state_bits": 8, "spike_clip": 2.0}, True),
    "Muon, 8 bits": ({"muon": True, "state_bits": 8, "max_grad_norm": 1.0}, False),
}
STALL_STEPS = 100


class Faults(NamedTuple):
    """The steps with a NaN gradient, those with a bad batch, and those from which lr is 0."""

    nans: range
    bad_batches: range
    stalls: range

    @classmethod
    def spread_over(cls, steps, every):
        return cls(*(range(every * k // 4, steps - STALL_STEPS, every) for k in (2, 3, 4)))

    def named_in(self, log):
        """Return how many of each have an alert of the right kind, at the right step."""

        def count(steps, kinds, delay=0):
            found = [alert.step for alert in log.alerts if alert.kind in kinds]
            return sum(any(0 <= late - step <= delay for late in found) for step in steps)

        return (
            count(self.nans, {"nonfinite"}),
            count(self.bad_batches, {"exploding", "loss"}),
            count(self.stalls, {"stalled"}, STALL_STEPS),
        )

    def is_near(self, step):
        return any(0 <= step - start <= STALL_STEPS for steps in self for start in steps)


class Soak(NamedTuple):
    model: nn.Module
    log: gradkeel.RunLog
    faults: Faults
    resumes: int
    resident_bytes: list[int]  # at each checkpoint


def resident_bytes():
    gc.collect()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def start(folder, muon=False, **settings):
    torch.manual_seed(0)
    # The middle weight is large enough for 8-bit state.
    model = nn.Sequential(
        nn.Linear(8, 72), nn.Tanh(), nn.Linear(72, 72), nn.Tanh(), nn.Linear(72, 1)
    )
    if muon:
        optimizer = gradkeel.BGEAdam.with_muon(model, **settings)
    else:
        optimizer = gradkeel.BGEAdam(model.named_parameters(), **settings)
    monitor = gradkeel.GradientMonitor(
        model, optimizer, log_dir=folder, activations=True, keep_incidents=3
    )
    return model, optimizer, monitor


def train_step(model, optimizer, monitor, step, faults, is_in_backward):
    is_stalled = any(step - late in faults.stalls for late in range(STALL_STEPS))
    for group in optimizer.param_groups:
        group["lr"] = 0.0 if is_stalled else 1e-3
    x, noise = torch.randn(16, 9, generator=torch.Generator().manual_seed(step)).split(8, 1)
    target = x[:, :1].sin() + noise * (30 if step in faults.bad_batches else 0.1)
    optimizer.zero_grad()
    loss = (model(x) - target).square().mean()
    monitor.record(loss=loss, batch=x)
    if step in faults.nans:
        loss = loss + (model[0].weight[0, 0] * 0).sqrt()
    with optimizer.step_in_backward() if is_in_backward else contextlib.nullcontext():
        loss.backward()
    optimizer.step()


def soak(folder, setup, steps, fault_every=997, save_every=2500, resume_every=10_000):
    """A resume drops everything a little after a checkpoint, and so repeats some steps."""
    settings, is_in_backward = SETUPS[setup]
    model, _, monitor = parts = start(folder, **settings)
    stops = set(range(resume_every + save_every // 5, steps, resume_every))
    faults, resumes, memory = Faults.spread_over(steps, fault_every), len(stops), []
    step = 0
    while step < steps:
        if step % save_every == 0:
            torch.save([step, *(part.state_dict() for part in parts)], saved := io.BytesIO())
            memory.append(resident_bytes())
        if step in stops:
            stops.remove(step)
            monitor.close()
            model, _, monitor = parts = start(folder, **settings)
            step, *states = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        train_step(*parts, step, faults, is_in_backward)
        step += 1
    monitor.close()
    return Soak(model, gradkeel.RunLog(folder), faults, resumes, memory)


def describe(setup, steps):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        run, unbroken = soak(first, setup, steps), soak(second, setup, steps, resume_every=steps)
        named = zip(run.faults.named_in(run.log), run.faults, strict=True)
        settled = run.resident_bytes[1:] or run.resident_bytes
        weights = zip(run.model.parameters(), unbroken.model.parameters(), strict=True)
        return [
            setup,
            run.resumes,
            *(f"{count} of {len(planted)}" for count, planted in named),
            sum(not run.faults.is_near(alert.step) for alert in run.log.alerts),
            f"{(max(settled) - min(settled)) / 1e6:.1f} MB",
            run.log.steps.tolist() == list(range(steps)) and not run.log.notes,
            all(torch.equal(*pair) for pair in weights),  # A NaN weight would be unequal too.
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", gradkeel.GradkeelWarning)
    logging.disable()
    titles = "Resumes", "NaNs named", "Bad batches named", "Stalls named", "Other alerts"
    print(
        "| Setup", *titles, "Range of memory", "Whole log", "Same bits without resumes |", sep=" | "
    )
    print("|---" * 9 + "|")
    for setup in SETUPS:
        print("|", " | ".join(map(str, describe(setup, steps))), "|", flush=True)


if __name__ == "__main__":
    main()
