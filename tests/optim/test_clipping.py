"""max_grad_norm, and gradients too large to square."""

import numpy as np
import pytest
import torch

from gradkeel import BGEAdam
from tests.helpers import Wrapper, assert_identical, assert_matches, make_params, set_grads
from tests.oracle import Oracle, to_numpy

SHAPES = 5, (30, 7), 70_000


@pytest.mark.parametrize("max_norm", [0.01, 1e6, float("inf")])
def test_it_is_clip_grad_norm_over_all_groups_then_a_step(backend, dtype, max_norm):
    params, twins = make_params(*SHAPES, dtype=dtype), make_params(*SHAPES, dtype=torch.float64)
    groups = [{"params": params[:1]}, {"params": params[1:]}]
    optimizer = BGEAdam(groups, lr=0.1, max_grad_norm=max_norm, backend=backend)
    oracles = [Oracle(param, lr=0.1) for param in params]
    assert optimizer.grad_norm is None
    for seed in range(3):
        set_grads(params, seed)
        grads = [param.grad.clone() for param in params]
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = grad.double().clone()
        norm = torch.nn.utils.clip_grad_norm_(twins, max_norm)
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-6)
        assert_identical([param.grad for param in params], grads)
        for oracle, twin in zip(oracles, twins, strict=True):
            oracle.step(twin.grad)
    for param, oracle in zip(params, oracles, strict=True):
        assert_matches(optimizer, param, oracle)


def test_the_norm_spans_both_back_ends():
    params = [torch.zeros(9), Wrapper(torch.zeros(16))]
    optimizer = BGEAdam(params, max_grad_norm=0.5, entropy_weighting=False)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(5)
    assert optimizer.performance_stats().backend == "mixed"
    for param in params:
        assert optimizer.state[param]["exp_avg"][0].item() == pytest.approx(0.1 * 0.1)


def test_a_float64_gradient_beyond_the_range_of_its_parameter():
    param = torch.nn.Parameter(torch.zeros(2))
    param.grad_dtype = torch.float64
    param.grad = torch.tensor([1e60, -1e60], dtype=torch.float64)
    BGEAdam([param], lr=1, max_grad_norm=1.0, backend="torch").step()
    assert param.tolist() == pytest.approx([-1, 1])


def test_a_gradient_clipped_below_eps_is_negligible(backend):
    params = [torch.ones(4), torch.ones(4)]
    optimizer = BGEAdam(params, max_grad_norm=1.0, backend=backend)
    params[0].grad, params[1].grad = torch.full((4,), 1e9), torch.full((4,), 1e-3)
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [1, 0]


@pytest.mark.parametrize("max_norm", [1.0, 1e-5])
@pytest.mark.parametrize("scale", [1e18, 1e30, 1e37])
def test_huge_gradients_are_measured_and_clipped_correctly(backend, dtype, scale, max_norm):
    params = make_params(100, 70_000, dtype=dtype)
    optimizer = BGEAdam(params, lr=0.1, max_grad_norm=max_norm, backend=backend)
    oracles = [Oracle(param, lr=0.1) for param in params]
    set_grads(params, 0, scale)
    norm = np.linalg.norm(np.concatenate([to_numpy(param.grad) for param in params]))
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(norm, rel=1e-6)
    for param, oracle in zip(params, oracles, strict=True):
        oracle.step(param.grad, max_norm / norm)
        assert_matches(optimizer, param, oracle)


@pytest.mark.parametrize("everywhere", [True, False])
@pytest.mark.parametrize(
    ("kind", "value"), [(torch.float32, 1e30), (torch.float32, 3e38), (torch.float64, 1e300)]
)
def test_unclipped_huge_gradients_leave_finite_state_and_usual_steps(
    backend, kind, value, everywhere
):
    (param,) = make_params(1000, dtype=kind)
    optimizer, oracle = BGEAdam([param], lr=0.01, backend=backend), Oracle(param, lr=0.01)
    for seed in range(12):
        set_grads([param], seed)
        if seed in (0, 5, 6):
            param.grad[: None if everywhere else 1] = value
        optimizer.step()
        # The rule's steps do not depend on how huge a gradient is, and the oracle can square this.
        oracle.step(param.grad.double().clamp(max=1e100))
        np.testing.assert_allclose(to_numpy(param), oracle.p, rtol=0, atol=1e-4)
        assert all(tensor.isfinite().all() for tensor in optimizer.state[param].values())
    assert optimizer.performance_stats().skips == 0
