"""Whole calls on a GPU, beside their peers. Nothing here asserts a speed."""

import pytest
import torch
from torch.optim import AdamW

from bench.shapes import muon_steps, transformer
from gradkeel import BGEAdam, tensor_stats

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CASES = {
    "GPT-2 124M": transformer(50257, 1024, 768, 12),
    "1B transformer": transformer(50257, 2048, 2048, 18),
    "1,000 x 1,024": [(1024,)] * 1000,
}
ROUNDS = 15
CALLS = 10


def queued(function):
    """Several calls and then one wait, so that the host works ahead of the GPU as in training."""

    def run():
        for _ in range(CALLS):
            function()
        torch.cuda.synchronize()

    return run


def make_params(name, dtype=torch.float32):
    torch.manual_seed(0)
    params = [(torch.randn(shape, device="cuda") * 0.02).to(dtype) for shape in CASES[name]]
    for param in params:
        param.grad = torch.randn_like(param) * 1e-3
    return params


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture
def gpu_race(race, name):
    def run(table, ours, peer_name, peer):
        race(f"GPU, {CALLS} x {table}", name, queued(ours), {peer_name: queued(peer)}, ROUNDS)

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_step(name, gpu_race, dtype):
    params = make_params(name, dtype)
    ours, fused = BGEAdam(params, backend="native"), AdamW(params, fused=True)
    gpu_race(f"{str(dtype).removeprefix('torch.')} step", ours.step, "fused AdamW", fused.step)


@pytest.mark.parametrize("state_bits", [32, 16, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_single_pass(name, gpu_race, dtype, state_bits):
    params = make_params(name, dtype)
    ours = BGEAdam(params, single_pass=True, state_bits=state_bits, backend="native")
    table = f"{str(dtype).removeprefix('torch.')} single pass, {state_bits} bits"
    gpu_race(table, ours.step, "fused AdamW", AdamW(params, fused=True).step)


def test_clipped_step(name, gpu_race):
    params = make_params(name)
    ours, fused = BGEAdam(params, max_grad_norm=1.0, backend="native"), AdamW(params, fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        fused.step()

    gpu_race("clipped step", ours.step, "clip_grad_norm_ + fused AdamW", clip_and_step)


@pytest.mark.parametrize("name", ["GPT-2 124M"])
def test_muon(name, gpu_race):
    params = make_params(name)
    ours, theirs = muon_steps(params, [param for param in params[2:] if param.ndim == 2])
    gpu_race("Muon", ours, "torch's Muon + fused AdamW + clip_grad_norm_", theirs)


def test_tensor_stats(name, gpu_race):
    grads = [param.grad for param in make_params(name)]

    def norms_on_host():
        torch.stack(torch._foreach_norm(grads)).cpu()

    gpu_race("tensor_stats", lambda: tensor_stats(grads), "_foreach_norm", norms_on_host)
