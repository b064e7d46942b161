"""step() does not wait for the GPU, and what the GPU finds reaches the host later."""

import math
from pathlib import Path

import pytest
import torch

from gradkeel import BGEAdam, GradkeelWarning, NonFiniteGradientError
from tests.gpu.helpers import (
    DTYPES,
    GPU,
    Oracles,
    keep_busy,
    make_params,
    no_waiting,
    poison,
    set_grads,
    snapshot,
    train,
)
from tests.helpers import assert_identical

policies = pytest.mark.parametrize(
    "settings", [{}, {"nonfinite": "skip_step"}, {"max_grad_norm": 1.0}], ids=str
)


def trained(**settings):
    params = make_params(50, 20_003, 9)
    optimizer = BGEAdam(zip(["first", "culprit", "last"], params, strict=True), **settings)
    train(optimizer, [0])
    set_grads(params, 1)
    return optimizer, params


@policies
@pytest.mark.parametrize("narrow", [{}, {"single_pass": True, "state_bits": 8}], ids=str)
def test_no_step_waits_not_even_the_first(backend, settings, narrow):
    shapes = [(4, 10), (64, 64)] if narrow else [(4, 10)]
    params = [param for kind in DTYPES for param in make_params(*shapes, dtype=kind)]
    settings = settings | narrow
    optimizer = BGEAdam(params, lr=torch.full((), 0.1, device=GPU), backend=backend, **settings)
    set_grads(params, 0)
    params[0].grad = params[0].grad.T.contiguous().T
    with no_waiting():
        for _ in range(3):
            optimizer.step()
    assert optimizer.performance_stats().steps == 3


def test_a_table_too_large_for_a_launch_does_not_wait_either():
    params = make_params(*[40] * 500)
    optimizer = BGEAdam(params, backend="native")
    set_grads(params, 0)
    with no_waiting():
        optimizer.step()
    assert optimizer.performance_stats().steps == 1


def test_step_returns_while_the_gpu_is_still_busy():
    optimizer, _ = trained(max_grad_norm=1.0, backend="native")
    optimizer.step()
    torch.cuda.synchronize()
    optimizer.step()  # Takes in those steps, which leaves their pinned memory for the next.
    keep_busy()
    earlier_work = torch.cuda.Event()
    earlier_work.record(torch.cuda.current_stream(GPU))
    optimizer.step()
    assert not earlier_work.query()


@policies
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_skip_is_decided_on_the_gpu_and_told_later(backend, settings, value):
    optimizer, params = trained(backend=backend, **settings)
    before = snapshot(optimizer)
    poison(params[1], value)
    with pytest.warns(GradkeelWarning, match="'culprit' and skipped") as caught:  # noqa: PT031
        with no_waiting():
            optimizer.step()
        after = snapshot(optimizer)
        train(optimizer, [2])
    assert Path(caught.pop(GradkeelWarning).filename).parent == Path(__file__).parent
    assert_identical(after[1], before[1])
    if settings:
        assert_identical(after, before)
    else:
        assert [state["step"] for state in after] == [2, 1, 2]
    assert optimizer.performance_stats().skips == 1
    assert math.isfinite(optimizer.grad_norm)


def test_raise_waits_and_comes_before_any_write(backend):
    optimizer, params = trained(nonfinite="raise", backend=backend)
    before = snapshot(optimizer)
    poison(params[1])
    keep_busy()
    with pytest.raises(NonFiniteGradientError, match="'culprit'"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_the_skip_budget_raises_once_from_a_later_step(backend):
    optimizer, params = trained(max_consecutive_skips=3, backend=backend)
    poison(params[1])
    optimizer.step()
    optimizer.step()
    with pytest.raises(NonFiniteGradientError, match=r"'culprit'.* 3 skips in a row"):  # noqa: PT012
        optimizer.step()
        torch.cuda.synchronize()
        optimizer.step()
    train(optimizer, [2, 3])
    assert math.isfinite(optimizer.grad_norm)


def test_reading_statistics_never_raises_but_says_what_is_due(emulated):
    optimizer, params = trained(max_consecutive_skips=1)
    poison(params[1])
    optimizer.step()
    with pytest.warns(GradkeelWarning, match="step.. will raise.*'culprit'"):
        assert math.isnan(optimizer.grad_norm)
    with pytest.raises(NonFiniteGradientError):
        train(optimizer, [2])


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_going_back_to_a_checkpoint_voids_an_error_that_is_on_its_way():
    optimizer, params = trained(max_consecutive_skips=1)
    saved = optimizer.state_dict()
    poison(params[1])
    torch.cuda.synchronize()
    keep_busy()
    optimizer.step()
    optimizer.load_state_dict(saved)
    train(optimizer, [2, 3])
    assert optimizer.performance_stats().skips == 1


def test_settings_that_are_tensors_are_read_on_the_gpu(backend):
    params = make_params(50, 9000)
    lr, beta1 = torch.zeros(1, device=GPU), torch.zeros((), dtype=torch.float64, device=GPU)
    optimizer, oracles = BGEAdam(params, lr, (beta1, 0.99), backend=backend), Oracles(params)
    for seed, (rate, beta) in enumerate([(0.5, 0.7), (0.125, 0.8)]):
        set_grads(params, seed)
        with no_waiting():
            lr.fill_(rate)
            beta1.fill_(beta)
            optimizer.step()
        for oracle in oracles.each:
            oracle.settings |= {"lr": rate, "betas": (beta, 0.99)}
        oracles.step()
    oracles.check(optimizer)


@pytest.mark.parametrize("damaged", ["lr", "step", "entropy_state"])
def test_values_out_of_range_on_the_gpu_write_nothing_and_raise_later(backend, damaged):
    (param,) = make_params(50)
    optimizer = BGEAdam([param], lr=torch.full((), 0.1, device=GPU), backend=backend)
    train(optimizer, [0])
    (optimizer.param_groups[0] | optimizer.state[param])[damaged].fill_(-5)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="out of range"):
        train(optimizer, [1, 2])
    assert_identical(snapshot(optimizer), before)


def test_work_goes_to_the_current_stream(backend):
    params = make_params(9000)
    optimizer, oracles = BGEAdam(params, backend=backend), Oracles(params)
    set_grads(params, 0)
    grad, stream = params[0].grad.clone(), torch.cuda.Stream()
    params[0].grad.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        keep_busy()
        params[0].grad.copy_(grad)
        optimizer.step()
    torch.cuda.synchronize()
    oracles.step()
    oracles.check(optimizer)


@pytest.mark.parametrize(
    ("settings", "kernels"), [({}, 2), ({"max_grad_norm": 1.0}, 4), ({"single_pass": True}, 5)]
)
@pytest.mark.parametrize(("tensors", "uploads"), [(1, 1), (170, 1), (1000, 0)])
def test_the_launches_of_a_step_are_few(emulated, settings, kernels, tensors, uploads):
    params = make_params(*[32] * tensors)
    optimizer, before = BGEAdam(params, **settings), emulated.launches
    train(optimizer, [0])
    assert emulated.launches - before == uploads + kernels
