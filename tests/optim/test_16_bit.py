"""bfloat16 and float16 parameters."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradkeel import BGEAdam, GradkeelWarning
from gradkeel._backends.torch_ops.residuals import exact_weights, store_weights
from tests.helpers import LAYOUTS, assert_identical, make_params, set_grads, snapshot, train
from tests.oracle import Oracle, to_numpy


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def narrow(request):
    return request.param


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@given(
    sizes=st.lists(st.integers(0, 70) | st.integers(16_370, 50_000), min_size=1, max_size=3),
    wide_gradients=st.booleans(),
    layout=st.sampled_from(list(LAYOUTS)),
    scale=st.sampled_from([1e-4, 1.0, 100.0]),
    mode=st.sampled_from(["centered", "absolute"]),
)
def test_it_follows_the_oracle_in_float32(
    backend, narrow, sizes, wide_gradients, layout, scale, mode
):
    shapes = [(size, 2) for size in sizes]
    params = [
        LAYOUTS[layout](p.detach()).requires_grad_() for p in make_params(*shapes, dtype=narrow)
    ]
    optimizer = BGEAdam(params, lr=0.01, entropy_mode=mode, backend=backend)
    oracles = [Oracle(param, lr=0.01, entropy_mode=mode) for param in params]
    torch.manual_seed(0)
    for _ in range(3):
        for param, oracle in zip(params, oracles, strict=True):
            param.grad = None
            param.grad_dtype = torch.float32 if wide_gradients else narrow
            param.grad = (torch.randn(param.shape) * scale).to(param.grad_dtype)
            oracle.step(param.grad)
        optimizer.step()
    for param, oracle in zip(params, oracles, strict=True):
        state = optimizer.state[param]
        assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.float32
        np.testing.assert_allclose(to_numpy(state["exp_avg_sq"]), oracle.v, rtol=1e-4)
        exact = exact_weights(param.detach(), state["residual"])
        np.testing.assert_allclose(to_numpy(exact), oracle.p, rtol=0, atol=2e-6)
        spacing = torch.finfo(narrow).eps
        np.testing.assert_allclose(to_numpy(param), oracle.p, rtol=spacing / 2, atol=2e-6)


@pytest.mark.parametrize(("lr", "grad"), [(1e-4, 1.0), (1e-4, 1e-4), (4e-6, 1.0)])
def test_small_updates_add_up(backend, narrow, lr, grad):
    param = torch.ones(100, dtype=narrow)
    param.grad = torch.full_like(param, grad)
    optimizer = BGEAdam([param], lr=lr, weight_decay=0, backend=backend)
    for _ in range(1000):
        optimizer.step()
    assert_identical(param, torch.full_like(param, 1 - 1000 * lr))


def test_bfloat16_weights_are_the_float32_run_rounded(instruction_set):
    (param,) = make_params(50_001, dtype=torch.bfloat16)
    twin = param.detach().float()
    optimizer, wide = BGEAdam([param], max_grad_norm=1.0), BGEAdam([twin], max_grad_norm=1.0)
    for seed in range(20):
        train(optimizer, [seed])
        twin.grad = param.grad.float()
        wide.step()
    assert_identical(exact_weights(param.detach(), optimizer.state[param]["residual"]), twin)


def test_every_gradient_value_is_read_exactly(instruction_set, narrow):
    values = every_value(narrow)
    # Beyond these bounds the moments are flushed or the gradient is rescaled.
    values = values[(values == 0) | ((values.abs() > 1e-30) & (values.abs().float() < 1e15))]
    param = torch.zeros_like(values)
    param.grad = values
    optimizer = BGEAdam([param], betas=(0, 0.9), entropy_weighting=False, adaptive_parameters=False)
    optimizer.step()
    assert_identical(optimizer.state[param]["exp_avg"], values.float())


@pytest.mark.parametrize("decay", [0, 2**-9, 2**-12, 0.3])
def test_every_weight_is_rounded_to_nearest(backend, narrow, decay):
    values = every_value(narrow)
    values = values[values.isfinite() & (values.abs() > 1e-30)]
    param = values.clone()
    param.grad = torch.zeros_like(param)
    settings = {"entropy_weighting": False, "adaptive_parameters": False, "backend": backend}
    BGEAdam([param], lr=1, weight_decay=decay, **settings).step()
    exact = values.float() - values.float() * decay
    assert_identical((param.float() - exact).abs(), (exact.to(narrow).float() - exact).abs())


def test_weights_that_the_user_overwrites_are_respected(backend, narrow):
    (param,) = make_params(1000, dtype=narrow)
    optimizer = BGEAdam([param], backend=backend)
    train(optimizer, range(3))
    param.data.normal_()[::2] = 0
    expected = param.detach().clone()
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, [3])
    assert_identical(param, expected)


@pytest.mark.parametrize("poison", [math.nan, -math.inf])
@pytest.mark.parametrize("at", [0, -1])
def test_nonfinite_gradients_are_skipped(backend, narrow, poison, at):
    params = make_params(40_003, dtype=narrow)
    optimizer = BGEAdam(params, backend=backend)
    train(optimizer, [0])
    before = snapshot(optimizer)
    params[0].grad[at] = poison
    with pytest.warns(GradkeelWarning):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_the_largest_gradients_are_clipped(backend, narrow):
    param = torch.zeros(100, dtype=narrow)
    param.grad = torch.full_like(param, torch.finfo(narrow).max)
    optimizer = BGEAdam([param], lr=1, max_grad_norm=1.0, backend=backend)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(10 * torch.finfo(narrow).max)
    assert (param == -1).all()


def test_resuming_on_other_threads_is_bit_identical(backend, narrow):
    params = make_params(70_001, 5, dtype=narrow) + make_params(30_000)
    optimizer = BGEAdam(params, backend=backend)
    train(optimizer, range(3))
    resumed = BGEAdam([param.detach().clone() for param in params], backend=backend)
    resumed.load_state_dict(optimizer.state_dict())
    train(optimizer, range(3, 6))
    if backend == "native":
        torch.set_num_threads(3)
    train(resumed, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(optimizer))


def test_state_follows_the_model_between_types(narrow):
    model = torch.nn.Linear(100, 100, bias=False)
    adamw = torch.optim.AdamW(model.bfloat16().parameters())
    train(adamw, [0])
    optimizer = BGEAdam(model.parameters(), max_entropy_history=0)
    optimizer.load_state_dict(adamw.state_dict())
    for kind, bytes_per_parameter in [(narrow, 10), (torch.float32, 8), (narrow, 10)]:
        set_grads(list(model.to(kind).parameters()), 1)
        optimizer.step()
        assert optimizer.memory_usage().total_bytes // 10_000 == bytes_per_parameter
    assert optimizer.state[model.weight]["step"] == 4


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16], ids=str)
def test_the_nan_that_gpus_make_stays_nan(kind):
    values, residual = torch.zeros(1, dtype=kind), torch.zeros(1, dtype=torch.int16)
    store_weights(
        torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32), values, residual
    )
    assert values.isnan()
    assert exact_weights(values, residual.fill_(4095)).isnan()
