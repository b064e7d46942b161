"""The update rule, against the float64 oracle and against AdamW."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradkeel import BGEAdam
from tests.helpers import assert_identical, assert_matches, make_params, set_grads, snapshot, train
from tests.oracle import Oracle


def follow_oracle(params, backend, steps, scale=1.0, **settings):
    optimizer = BGEAdam(params, backend=backend, **settings)
    oracles = [Oracle(param, **settings) for param in params]
    for seed in range(steps):
        set_grads(params, seed, scale)
        optimizer.step()
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(param.grad)
    for param, oracle in zip(params, oracles, strict=True):
        assert_matches(optimizer, param, oracle)
    return oracles


@pytest.mark.parametrize("mode", ["centered", "absolute"])
@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=3)))
def test_every_mode_and_switch(backend, dtype, mode, switches):
    params = make_params((), 2, 7, (33, 5), 40_000, dtype=dtype)
    names = "bias_correction", "entropy_weighting", "adaptive_parameters"
    follow_oracle(
        params, backend, 6, lr=0.05, entropy_mode=mode, **dict(zip(names, switches, strict=True))
    )


@given(
    sizes=st.lists(st.integers(0, 130) | st.integers(16_370, 70_000), min_size=1, max_size=4),
    exponent=st.integers(-7, 12),
    settings=st.fixed_dictionaries(
        {
            "lr": st.floats(0, 0.1),
            "betas": st.tuples(st.floats(0, 0.995), st.floats(0.5, 0.99999)),
            "eps": st.sampled_from([1e-12, 1e-8, 1e-3]),
            "weight_decay": st.floats(0, 1),
            "entropy_mode": st.sampled_from(["centered", "absolute"]),
            "entropy_scaling": st.floats(0, 5),
            "beta1_adaptation": st.floats(0, 0.3),
            "beta2_adaptation": st.floats(0, 0.1),
            "min_entropy": st.sampled_from([0, 1e-6, 1.5]),
            "maximize": st.booleans(),
        }
    ),
)
def test_any_sizes_values_and_settings(backend, dtype, sizes, exponent, settings):
    follow_oracle(make_params(*sizes, dtype=dtype), backend, 3, 10.0**exponent, **settings)


def test_long_run_passes_the_floor_of_the_running_mean(backend, dtype):
    follow_oracle(make_params(50, dtype=dtype), backend, 250, lr=0.01)


@pytest.mark.parametrize("scaling", [0.1, 30.0, 1e4])
def test_one_element_that_dominates_its_gradient_is_damped(backend, dtype, scaling):
    (param,) = make_params(500, dtype=dtype)
    optimizer = BGEAdam([param], entropy_scaling=scaling, backend=backend)
    oracle = Oracle(param, entropy_scaling=scaling)
    set_grads([param], 0)
    param.grad[3] = 1e4
    optimizer.step()
    oracle.step(param.grad)
    assert_matches(optimizer, param, oracle)


def test_absolute_mode_pins_the_betas(backend):
    (oracle,) = follow_oracle(make_params(1000), backend, 3, entropy_mode="absolute")
    assert oracle.betas == [(0.99, 0.9)] * 3


@pytest.mark.parametrize("maximize", [False, True])
def test_without_entropy_it_is_adamw_even_on_zero_gradients(backend, dtype, maximize):
    settings = {"lr": 0.02, "betas": (0.05, 0.99999), "weight_decay": 0.3, "maximize": maximize}
    ours, theirs = make_params(0, 5, 300, dtype=dtype), make_params(0, 5, 300, dtype=dtype)
    optimizer = BGEAdam(
        ours, entropy_weighting=False, adaptive_parameters=False, backend=backend, **settings
    )
    adamw = torch.optim.AdamW(theirs, **settings)
    for seed, scale in enumerate([0, 1, 0, 1e-12, 1, 1]):
        set_grads(ours, seed, scale)
        set_grads(theirs, seed, scale)
        optimizer.step()
        adamw.step()
    torch.testing.assert_close(ours, theirs)
    assert [optimizer.state[param]["step"] for param in ours] == [6, 6, 6]


@pytest.mark.parametrize("scale", [0, 1e-12])
def test_a_negligible_gradient_leaves_its_tensor_alone_but_gets_state(backend, scale):
    params = make_params(10)
    optimizer = BGEAdam(params, backend=backend)
    set_grads(params, 0, scale)
    optimizer.step()
    assert_identical(params, make_params(10))
    assert optimizer.state[params[0]]["step"] == 0

    train(optimizer, [1])
    before = snapshot(optimizer)
    set_grads(params, 2, scale)
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_each_tensor_counts_its_own_steps(backend):
    params = make_params(20, 20, 20)
    optimizer = BGEAdam(params, lr=0.1, backend=backend)
    oracles = [Oracle(param, lr=0.1) for param in params]
    for seed in range(7):
        set_grads(params, seed)
        for period, (param, oracle) in zip(
            (3, 1, 2), zip(params, oracles, strict=True), strict=True
        ):
            if (seed + 1) % period:
                param.grad = None
            else:
                oracle.step(param.grad)
        optimizer.step()
    assert [oracle.t for oracle in oracles] == [2, 7, 3]
    for param, oracle in zip(params, oracles, strict=True):
        assert_matches(optimizer, param, oracle)


def test_zero_eps_keeps_unused_and_underflowing_elements_finite(backend):
    param = torch.zeros(64)
    optimizer = BGEAdam([param], lr=0.1, eps=0, backend=backend)
    for values in ([0.0, 0.0], [1.0, 1e-25]):
        param.grad = torch.tensor(values + [0.0] * 62)
        optimizer.step()
    assert param.abs().max() == pytest.approx(0.1)


@pytest.mark.parametrize("size", [1e-19, 3e-18, 1e-17])
def test_gradients_too_small_to_square_cause_no_outsized_step(backend, size):
    param = torch.zeros(64)
    param.grad = torch.full((64,), size)
    optimizer = BGEAdam([param], lr=1, eps=0, weight_decay=0, backend=backend)
    for _ in range(1000):
        param.zero_()
        optimizer.step()
    assert -1.001 < param[0] < 0
