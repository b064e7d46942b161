"""Steps on a GPU against the float64 oracle."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradkeel import BGEAdam
from gradkeel._backends.torch_ops import blocks
from gradkeel.optim._router import route
from tests.gpu.helpers import DTYPES, GPU, SHAPES, Oracles, make_params, set_grads, snapshot, train
from tests.helpers import LAYOUTS, assert_identical


def follow_oracle(params, backend, steps=3, scale=1.0, **options):
    optimizer, oracles = BGEAdam(params, backend=backend, **options), Oracles(params, **options)
    for seed in range(steps):
        set_grads(params, seed, scale)
        optimizer.step()
        oracles.step()
    oracles.check(optimizer)
    assert optimizer.grad_norm == pytest.approx(oracles.norm, rel=1e-6)
    assert optimizer.performance_stats().backend == backend
    return optimizer, oracles


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize("mode", ["centered", "absolute"])
@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_every_type_and_mode(backend, kind, mode, max_grad_norm):
    params = make_params(*SHAPES, dtype=kind)
    optimizer, oracles = follow_oracle(
        params, backend, lr=0.05, entropy_mode=mode, max_grad_norm=max_grad_norm
    )
    entropies = [entropy for oracle in oracles.each for entropy in oracle.entropies]
    assert optimizer.entropy_stats().mean == pytest.approx(sum(entropies) / len(entropies), 1e-5)


@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=3)))
def test_every_switch(backend, switches):
    names = "bias_correction", "entropy_weighting", "adaptive_parameters"
    follow_oracle(make_params(7, 9000), backend, lr=0.05, **dict(zip(names, switches, strict=True)))


@settings(max_examples=15)
@given(
    sizes=st.lists(st.integers(0, 130) | st.integers(8180, 20_000), min_size=1, max_size=3),
    exponent=st.integers(-7, 12),
    options=st.fixed_dictionaries(
        {
            "lr": st.floats(0, 0.1),
            "betas": st.tuples(st.floats(0, 0.995), st.floats(0.5, 0.99999)),
            "eps": st.sampled_from([1e-12, 1e-8, 1e-3]),
            "weight_decay": st.floats(0, 1),
            "entropy_scaling": st.floats(0, 5),
            "beta1_adaptation": st.floats(0, 0.3),
            "min_entropy": st.sampled_from([0, 1e-6, 1.5]),
            "maximize": st.booleans(),
        }
    ),
)
def test_any_sizes_values_and_settings(backend, dtype, sizes, exponent, options):
    follow_oracle(make_params(*sizes, dtype=dtype), backend, scale=10.0**exponent, **options)


@pytest.mark.parametrize("scale", [1e-30, 1e18, 1e36])
def test_extreme_gradients_are_measured_and_clipped(backend, scale):
    follow_oracle(make_params(100, 9000), backend, 2, scale, lr=0.1, max_grad_norm=1.0)


def test_unclipped_huge_gradients_leave_finite_state(backend):
    (param,) = make_params(1000)
    optimizer, before = BGEAdam([param], lr=0.01, backend=backend), param.detach().cpu()
    param.grad = torch.full_like(param, 3e38)
    optimizer.step()
    (state,) = snapshot(optimizer)
    assert all(tensor.isfinite().all() for tensor in state.values())
    torch.testing.assert_close(state["param"], before * (1 - 1e-4) - 0.01)


def test_a_zero_gradient_leaves_its_tensor_alone(backend):
    params = make_params(10, 10)
    optimizer = BGEAdam(params, backend=backend)
    train(optimizer, [0])
    before = snapshot(optimizer)
    params[0].grad.zero_()
    optimizer.step()
    assert_identical(snapshot(optimizer)[0], before[0])
    assert snapshot(optimizer)[1]["step"] == 2


@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_weights_that_are_not_finite_are_not_hidden_or_changed_by_a_skip(backend, kind):
    weights = torch.tensor([torch.nan, -torch.inf, 1], dtype=kind)
    param = weights.to(GPU)
    optimizer = BGEAdam([param], backend=backend)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(param.cpu(), weights, equal_nan=True)
    train(optimizer, [0, 1])
    assert param.isfinite().tolist() == [False, False, True]


def test_groups_and_types_mix(backend, monkeypatch):
    monkeypatch.setattr(blocks, "_DEVICE_LIMITS", (9000, 18_000))
    params = [
        param for kind in DTYPES for param in make_params(50, 9000, 9000, 50, 9000, dtype=kind)
    ]
    groups = [{"params": params[:3], "lr": 0.1, "max_entropy_history": 0}, {"params": params[3:]}]
    optimizer, oracles = BGEAdam(groups, backend=backend), Oracles(params)
    for oracle in oracles.each[:3]:
        oracle.settings["lr"] = 0.1
    for seed in range(3):
        train(optimizer, [seed])
        oracles.step()
    oracles.check(optimizer)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_float32_gradients_of_16_bit_weights(backend, narrow):
    (param,) = make_params(9001, dtype=narrow)
    param.grad_dtype = torch.float32
    param.grad = torch.randn(9001).to(GPU)
    optimizer, oracles = BGEAdam([param], backend=backend), Oracles([param])
    for _ in range(2):
        optimizer.step()
        oracles.step()
    oracles.check(optimizer)


VIEWS = {
    "transposed": lambda x: x.T.contiguous().T,
    "gaps": lambda x: torch.stack([x, x], dim=-1)[..., 0],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "negated": LAYOUTS["negated"],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("odd_one", ["param", "grad"])
def test_any_layout(backend, view, odd_one):
    (param,) = (p.detach() for p in make_params((93, 101)))
    param = VIEWS[view](param) if odd_one == "param" else param
    optimizer, oracles = BGEAdam([param], lr=0.1, backend=backend), Oracles([param], lr=0.1)
    for _ in range(2):
        grad = torch.randn(93, 101).to(GPU)
        param.grad = VIEWS[view](grad) if odd_one == "grad" else grad
        optimizer.step()
        oracles.step()
    oracles.check(optimizer)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_more_tensors_than_a_launch_carries(max_grad_norm):
    follow_oracle(make_params(*range(32, 332)), "native", 2, max_grad_norm=max_grad_norm)


def test_the_bits_depend_on_neither_the_run_nor_the_order_of_work():
    results = []
    for nonfinite in ("skip_tensor", "skip_tensor", "skip_step"):
        optimizer = BGEAdam(make_params(*SHAPES, 300_000), nonfinite=nonfinite, backend="native")
        train(optimizer, range(2))
        results.append([snapshot(optimizer), optimizer.grad_norm])
    assert_identical(results[1:], [results[0]] * 2)


def test_parameters_that_share_memory_are_stepped_in_turn():
    results = []
    for device in (GPU, "cpu"):
        (base,) = (param.detach() for param in make_params(30_000, device=device))
        train(BGEAdam([base[:20_000], base[10_000:]], lr=0.1, backend="native"), range(2))
        results.append(base.cpu())
    torch.testing.assert_close(*results)


def test_autograd_learns_of_the_write(backend):
    params = make_params(5)
    optimizer = BGEAdam(params, backend=backend)
    for seed in range(2):
        version = params[0]._version
        train(optimizer, [seed])
        assert params[0]._version > version


def test_a_tensor_of_more_than_2_to_the_31_elements():
    if torch.cuda.get_device_name(0) == "emulator" or torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB of GPU memory")
    param = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device=GPU)
    param.grad = torch.ones_like(param)
    optimizer = BGEAdam([param], lr=0.5, backend="native")
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx((2**31 + 5) ** 0.5, rel=1e-9)
    assert param.min() == param.max() == -0.5


@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_infinite_weights_stay_infinite(backend, kind):
    (param,) = make_params(100, dtype=kind)
    optimizer = BGEAdam([param], lr=0.01, backend=backend)
    train(optimizer, range(2))
    param.detach()[:50].fill_(-torch.inf)
    train(optimizer, range(2, 5))
    assert (param.detach().cpu()[:50] == -torch.inf).all()
    assert param.detach().cpu()[50:].isfinite().all()


def test_a_bfloat16_residual_does_not_move_a_float16_weight(backend):
    (param,) = make_params(1000, dtype=torch.bfloat16)
    optimizer = BGEAdam([param], lr=0.01, backend=backend)
    train(optimizer, range(3))
    param.grad, param.data = None, param.data.half()
    before, optimizer.param_groups[0]["lr"] = param.detach().cpu(), 0.0
    train(optimizer, [3])
    assert torch.equal(param.detach().cpu(), before)


def test_each_parameter_may_have_its_own_factor(backend):
    params = make_params(50, 50, 9000)
    optimizer, oracles = BGEAdam(params, backend=backend), Oracles(params)
    set_grads(params, 0)
    (batch,) = route(optimizer.param_groups, optimizer.state, backend).whole
    factors = torch.tensor([0.5, torch.nan, 0.01], dtype=torch.float64)
    batch.update(batch.measure(with_stats=False).table, factors.to(GPU))
    for index in 0, 2:
        oracles.each[index].step(params[index].grad.cpu(), factors[index].item())
    oracles.check(optimizer)
