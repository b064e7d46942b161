"""The single pass and narrow state on GPT-2's shapes. Nothing here asserts a speed."""

import importlib.util
import math
from functools import partial

import pytest
import torch
from torch.optim import AdamW

from bench.shapes import GPT2, parameters_of, twins_of
from gradkeel import BGEAdam, GradientMonitor
from gradkeel._backends import cpu

ROUNDS = 25
SETTINGS = {
    "default": {},
    "single pass": {"single_pass": True},
    "16 bits": {"state_bits": 16},
    "single pass, 16 bits": {"single_pass": True, "state_bits": 16},
    "single pass, 8 bits": {"single_pass": True, "state_bits": 8},
}


def in_cache(dtype, settings):
    """Return steps on as many elements as GPT-2 has, but on tensors that stay in cache."""
    shapes = [(1 << 18,)] * 4
    optimizer = BGEAdam(parameters_of(shapes, dtype), **settings)
    count = round(sum(map(math.prod, GPT2)) / sum(map(math.prod, shapes)))
    return lambda: [optimizer.step() for _ in range(count)]


def on_instruction_set(name, step):
    with cpu.using_instruction_set(name):
        step()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_settings(race, traffic, dtype, name):
    params, settings = parameters_of(GPT2, dtype), SETTINGS[name]
    ours, bits = BGEAdam(params, **settings), settings.get("state_bits", 32)
    peers = {
        "fused AdamW": AdamW(
            twins_of(params) if dtype == torch.float16 else params, fused=True
        ).step
    }
    if dtype == torch.float32 or bits != 32:  # The loop has no residual.
        peers["memory traffic alone"] = traffic(params, not settings.get("single_pass"), bits)
    peers["the same work in cache"] = in_cache(dtype, settings)
    if cpu.instruction_set() == "avx512":
        peers["itself on AVX2"] = partial(on_instruction_set, "avx2", ours.step)
    race(f"GPT-2 in `{dtype}`", name, ours.step, peers, ROUNDS)


@pytest.mark.parametrize("state_bits", [32, 16, 8])
def test_clipped_and_monitored(race, tmp_path, state_bits):
    params = parameters_of(GPT2)
    fused, ours = (
        AdamW(params, fused=True),
        BGEAdam(params, max_grad_norm=1.0, state_bits=state_bits),
    )

    def measure_clip_and_step():
        torch._foreach_norm([param.grad for param in params])
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        fused.step()

    peers = {"`_foreach_norm` + `clip_grad_norm_` + fused AdamW": measure_clip_and_step}
    with GradientMonitor(torch.nn.ParameterList(params), ours, log_dir=tmp_path):
        race("GPT-2, clipped and monitored", f"{state_bits} bits", ours.step, peers, ROUNDS)


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@needs("deepspeed")
@pytest.mark.parametrize("name", ["single pass", "single pass, 16 bits"])
def test_beside_deepspeed(race, monkeypatch, name):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    params = parameters_of(GPT2)
    peers = {"DeepSpeed's CPU Adam": DeepSpeedCPUAdam(params).step}
    race("GPT-2, optional peers", name, BGEAdam(params, **SETTINGS[name]).step, peers, ROUNDS)


@needs("torchao")
def test_beside_torchao(race):
    from torchao.optim import AdamW8bit

    # It compiles a kernel for each shape, which takes too long for the whole model.
    params, name = parameters_of(GPT2[2:14]), "single pass, 8 bits"
    peers = {"torchao's AdamW8bit": AdamW8bit(params).step}
    race("One block of GPT-2", name, BGEAdam(params, **SETTINGS[name]).step, peers, rounds=7)
