"""Whole calls, beside their peers. Nothing here asserts a speed."""

import numpy as np
import pytest
import torch
from torch.optim import AdamW

from bench.shapes import GPT2, parameters_of, transformer, twins_of
from gradkeel import BGEAdam, GradientMonitor, NormTracker, tensor_stats

# Shapes, and how many rounds they are timed for.
CASES = {
    "GPT-2 124M": (GPT2, 25),
    "5M transformer": (transformer(1024, 256, 256, 6), 200),
    "1,000 x 1,024": ([(1024,)] * 1000, 60),
    "one of 10k": ([(10_000,)], 3000),
    "one of 100k": ([(100_000,)], 2000),
}


@pytest.fixture
def dtype():
    return torch.float32


@pytest.fixture(params=CASES)
def case(request, dtype):
    shapes, rounds = CASES[request.param]
    return request.param, parameters_of(shapes, dtype), rounds


def test_step(case, race, traffic):
    name, params, rounds = case
    peers = {
        "fused AdamW": AdamW(params, fused=True).step,
        "foreach AdamW": AdamW(params, foreach=True).step,
        "default AdamW": AdamW(params).step,
        '`backend="torch"`': BGEAdam(params, backend="torch").step,
        "memory traffic alone": traffic(params, read_first=False),
        "the same, gradients read twice": traffic(params, read_first=True),
    }
    race("`BGEAdam.step()`", name, BGEAdam(params).step, peers, rounds)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_step(case, race, dtype):
    name, params, rounds = case
    peers = {"fused AdamW in the same type": AdamW(twins_of(params), fused=True).step}
    race(f"`{dtype}`", name, BGEAdam(params).step, peers, rounds)


def test_clipped_step(case, race):
    name, params, rounds = case
    fused = AdamW(params, fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        fused.step()

    peers = {"`clip_grad_norm_` + fused AdamW": clip_and_step}
    race("With `max_grad_norm`", name, BGEAdam(params, max_grad_norm=1.0).step, peers, rounds)


def test_tensor_stats(case, race):
    name, params, rounds = case
    grads = [param.grad for param in params]
    peers = {"`torch._foreach_norm`": lambda: torch._foreach_norm(grads)}
    race("`tensor_stats`", name, lambda: tensor_stats(grads).norm, peers, rounds)


def test_monitored_step(case, race, tmp_path):
    name, params, rounds = case
    fused, ours = AdamW(params, fused=True), BGEAdam(params, max_grad_norm=1.0)
    grads = [param.grad for param in params]

    def measure_clip_and_step():
        torch._foreach_norm(grads)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        fused.step()

    peers = {
        "`_foreach_norm` + `clip_grad_norm_` + fused AdamW": measure_clip_and_step,
        "the same step unmonitored": BGEAdam(params, max_grad_norm=1.0).step,
    }
    with GradientMonitor(torch.nn.ParameterList(params), ours, log_dir=tmp_path):
        race("With `max_grad_norm`, a monitor and its log", name, ours.step, peers, rounds)


@pytest.mark.parametrize("rules", ["robust", "classic"])
def test_rules(race, rules):
    generator = np.random.default_rng(0)
    rows = generator.lognormal(0, 0.3, (1500, 1)) * generator.lognormal(0, 0.1, (1500, 1000))
    tracker = NormTracker([f"{i}.weight" for i in range(1000)], rules=rules, history=rows[:200])
    later = iter(rows[200:])
    peers = {"`np.median` of a window alone": lambda: np.median(rows[:100], axis=0)}
    race(
        "`NormTracker.update`, 1,000 tensors",
        rules,
        lambda: tracker.update(next(later)),
        peers,
        1000,
    )
