"""A step with Muon, beside torch's two optimizers and its clipping. Nothing asserts a speed."""

import os
from functools import partial
from unittest import mock

import pytest
import torch

from bench.shapes import GPT2, muon_steps, parameters_of, transformer
from gradkeel.optim._muon import newton_schulz

CASES = {
    "width 64, 2 blocks": (transformer(100, 64, 64, 2), 200),
    "width 256, 6 blocks": (transformer(8192, 256, 256, 6), 25),
    "GPT-2 124M": (GPT2, 11),
}


def in_float32(step):
    """Torch's Muon always multiplies in bfloat16. Without the cast, it keeps the weights' type."""
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float):
        step()


@pytest.mark.parametrize("name", CASES)
def test_muon(race, monkeypatch, name):
    if "ONEDNN_MAX_CPU_ISA" in os.environ:  # This stands in for a processor without bfloat16.
        monkeypatch.setattr(newton_schulz, "cpu_has_bfloat16_products", lambda: False)
    shapes, rounds = CASES[name]
    params = parameters_of(shapes)
    matrices = [param for param in params[2:] if param.ndim == 2]
    ours, theirs = muon_steps(params, matrices)
    dtype = newton_schulz.product_dtype(torch.float32, torch.device("cpu"), matrices[0].shape)
    peers = {"torch's Muon + fused AdamW + `clip_grad_norm_`": theirs}
    if dtype != torch.bfloat16:
        peers["the same, with products in float32"] = partial(in_float32, theirs)
    race("Muon", f"{name}, {str(dtype).removeprefix('torch.')}", ours, peers, rounds)
