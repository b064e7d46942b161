"""single_pass=True against the float64 oracle, and what it does with gradients it has not seen."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, NonFiniteGradientError
from gradkeel._backends import exact_weights
from tests.helpers import (
    LAYOUTS,
    assert_identical,
    assert_matches,
    make_params,
    set_grads,
    snapshot,
    train,
)
from tests.oracle import Oracle, to_numpy

SHAPES = (), 3, (33, 5), (33, 5), 1024, 40_001


class Run:
    def __init__(self, params, backend, **options):
        self.params = params
        self.optimizer = BGEAdam(params, backend=backend, single_pass=True, **options)
        self.oracles = [Oracle(param, single_pass=True, **options) for param in params]

    def step(self):
        self.optimizer.step()
        for param, oracle in zip(self.params, self.oracles, strict=True):
            oracle.step(param.grad)

    def train(self, seeds, scale=1.0):
        for seed in seeds:
            set_grads(self.params, seed, scale)
            self.step()

    def check(self):
        for param, oracle in zip(self.params, self.oracles, strict=True):
            assert_matches(self.optimizer, param, oracle)


@pytest.mark.parametrize("mode", ["centered", "absolute"])
def test_the_previous_sums_steer(backend, dtype, mode):
    run = Run(make_params(*SHAPES, dtype=dtype), backend, lr=0.05, entropy_mode=mode)
    run.train(range(6))
    run.check()
    norm = math.hypot(*(param.grad.double().norm() for param in run.params))
    assert run.optimizer.grad_norm == pytest.approx(norm, rel=1e-6)


@settings(max_examples=15)
@given(
    sizes=st.lists(st.integers(0, 200) | st.integers(16_300, 16_500), min_size=1, max_size=3),
    exponents=st.lists(st.integers(-6, 9), min_size=2, max_size=4),
    options=st.fixed_dictionaries(
        {
            "entropy_scaling": st.floats(0, 5),
            "entropy_weighting": st.booleans(),
            "adaptive_parameters": st.booleans(),
            "maximize": st.booleans(),
        }
    ),
)
def test_q_is_capped_however_the_gradient_jumps(backend, dtype, sizes, exponents, options):
    run = Run(make_params(*sizes, dtype=dtype), backend, lr=0.05, **options)
    for seed, exponent in enumerate(exponents):
        run.train([seed], 10.0**exponent)
    run.check()


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_keep_their_residual(backend, kind):
    run = Run(make_params(5000, dtype=kind), backend)
    run.train(range(4))
    exact = exact_weights(run.params[0].detach(), run.optimizer.state[run.params[0]]["residual"])
    assert abs(to_numpy(exact) - run.oracles[0].p).max() < 2e-6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, layout):
    run = Run([LAYOUTS[layout](torch.randn(70, 9))], backend, lr=0.05)
    run.train(range(3))
    run.check()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_nonfinite_element_alone_is_skipped_and_counted(backend, dtype, poison):
    run = Run(make_params(7, 20_003, 50, dtype=dtype), backend, lr=0.05)
    run.train(range(2))
    before, places = snapshot(run.optimizer)[1], [0, 777, 16_384, 20_002]
    set_grads(run.params, 2)
    run.params[1].grad[places] = poison
    with pytest.warns(GradkeelWarning, match="parameter 1 of group 0.*skipped those elements"):
        run.step()
    after = snapshot(run.optimizer)[1]
    for key in "param", "exp_avg", "exp_avg_sq":
        assert_identical(after[key][places], before[key][places])
    assert all(value.isfinite().all() for value in after.values())
    assert run.optimizer.performance_stats().skips == 1
    run.check()
    # Those sums cannot steer, so the next step measures first.
    run.train(range(3, 5))
    run.check()


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_lasting_nans_stop_the_tensor_and_use_up_the_skip_budget(backend):
    (param,) = make_params(100)
    optimizer = BGEAdam([param], single_pass=True, backend=backend, max_consecutive_skips=3)
    train(optimizer, [0])
    param.grad[0] = math.nan
    optimizer.step()
    before = snapshot(optimizer)
    optimizer.step()
    with pytest.raises(NonFiniteGradientError, match="3 skips in a row"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The oracle's moments do overflow.
@pytest.mark.parametrize(("state_bits", "tolerance"), [(32, 1e-4), (16, 0.01), (8, 0.1)])
def test_a_huge_element_does_not_overflow_the_moments(backend, dtype, state_bits, tolerance):
    param = torch.zeros(5000, dtype=dtype)
    run = Run([param], backend, state_bits=state_bits)
    for seed in range(5):
        set_grads([param], seed, 1e-3)
        if seed in (1, 2):
            param.grad[0] = torch.finfo(dtype).max / 2
        run.step()
    assert all(x.isfinite().all() for x in run.optimizer.state_dict()["state"][0].values())
    # Its own steps keep their usual size, and only its block of 8-bit moments feels it.
    expected = torch.from_numpy(run.oracles[0].p[64:])
    assert 0 < param[0].abs() <= param[:64].abs().max() < expected.abs().max()
    assert (param[64:] - expected).norm() < tolerance * expected.norm()


def test_a_zero_gradient_is_found_one_step_late(backend):
    run = Run(make_params(100), backend, lr=0.05)
    for scale, count in (0, 0), (1, 1), (0, 2), (0, 2), (1, 3):
        run.train([count], scale)
        assert run.optimizer.state[run.params[0]]["step"] == count
        run.check()


@pytest.mark.parametrize(
    "policy", [{"max_grad_norm": 0.5}, {"nonfinite": "skip_step"}, {"nonfinite": "raise"}], ids=str
)
def test_settings_that_need_all_sums_measure_first(backend, policy):
    single, double = (
        BGEAdam(make_params(*SHAPES), backend=backend, single_pass=x, **policy) for x in (1, 0)
    )
    for optimizer in single, double:
        train(optimizer, range(3))
    before = snapshot(single)
    assert_identical([x["param"] for x in before], [x["param"] for x in snapshot(double)])
    single.param_groups[0]["params"][-1].grad[-1] = math.nan
    must_raise = policy.get("nonfinite") == "raise"
    with pytest.raises(NonFiniteGradientError) if must_raise else pytest.warns(GradkeelWarning):
        single.step()
    assert_identical(snapshot(single), before)


@pytest.mark.parametrize("state_bits", [32, 16, 8])
def test_a_monitor_sees_this_steps_gradients_and_changes_nothing(backend, state_bits):
    options = {"single_pass": True, "state_bits": state_bits, "backend": backend}
    model = torch.nn.ParameterList(make_params(*SHAPES))
    watched, plain = (
        BGEAdam(model.parameters(), **options),
        BGEAdam(make_params(*SHAPES), **options),
    )
    with GradientMonitor(model, watched) as monitor:
        for optimizer in watched, plain:
            train(optimizer, range(4))
        layers = monitor.results().layers
    assert_identical(snapshot(watched), snapshot(plain))
    for name, param in model.named_parameters():
        assert layers[name].norm == pytest.approx(param.grad.norm().item(), rel=1e-5)
        assert layers[name].max == param.grad.max()


def test_it_resumes_exactly_and_can_be_switched(backend):
    first = BGEAdam(make_params(*SHAPES), single_pass=True, backend=backend)
    train(first, range(3))
    second = BGEAdam(copy.deepcopy(first.param_groups[0]["params"]), backend=backend)
    second.load_state_dict(first.state_dict())
    for optimizer in first, second:
        train(optimizer, range(3, 6))
    assert_identical(snapshot(second), snapshot(first))

    first.param_groups[0]["single_pass"] = False
    train(first, [6])
    assert all("previous_sums" not in state for state in first.state.values())


def test_groups_may_differ(backend):
    params = make_params(5000, 5000)
    groups = [{"params": params[:1], "single_pass": True}, {"params": params[1:]}]
    optimizer = BGEAdam(groups, backend=backend)
    oracles = Oracle(params[0], single_pass=True), Oracle(params[1])
    for seed in range(4):
        train(optimizer, [seed])
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(param.grad)
            assert_matches(optimizer, param, oracle)


def test_parameters_that_share_memory_are_stepped_in_turn():
    results = []
    for threads in 1, 4:
        torch.set_num_threads(threads)
        base = torch.ones(200_000)
        train(BGEAdam([base[:], base[50_000:]], single_pass=True), range(3))
        results.append(base)
    assert_identical(*results)
