"""NaN and inf gradients."""

import math
import warnings

import pytest
import torch

from gradkeel import BGEAdam, GradkeelWarning, NonFiniteGradientError
from tests.helpers import Wrapper, assert_identical, make_params, set_grads, snapshot, train

poisons = pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])


def poisoned(poison=math.nan, at=0, dtype=torch.float32, **settings):
    """Return a trained optimizer whose second parameter has a bad gradient."""
    params = make_params(50, 40_003, 9, dtype=dtype)
    optimizer = BGEAdam(zip(["first", "culprit", "last"], params, strict=True), **settings)
    train(optimizer, [0])
    set_grads(params, 1)
    params[1].grad[at] = poison
    return optimizer


@poisons
@pytest.mark.parametrize("at", [0, 20_000, -1])
def test_skip_tensor_leaves_that_tensor_alone(backend, dtype, poison, at):
    optimizer = poisoned(poison, at, dtype, backend=backend)
    healthy = poisoned(0.0, at, dtype, backend=backend)
    before = snapshot(optimizer)
    with pytest.warns(GradkeelWarning, match="'culprit'") as caught:
        optimizer.step()
    healthy.step()
    assert_identical(snapshot(optimizer)[1], before[1])
    assert_identical(snapshot(optimizer)[::2], snapshot(healthy)[::2])
    assert not math.isfinite(optimizer.grad_norm)
    assert caught[0].filename == __file__


@poisons
@pytest.mark.parametrize("settings", [{"nonfinite": "skip_step"}, {"max_grad_norm": 1.0}])
def test_skip_step_and_clipping_leave_everything_alone(backend, poison, settings):
    optimizer = poisoned(poison, backend=backend, **settings)
    before = snapshot(optimizer)
    with pytest.warns(GradkeelWarning, match="'culprit' and skipped the whole step"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@poisons
def test_raise_comes_before_any_write(backend, poison):
    optimizer = poisoned(poison, nonfinite="raise", backend=backend)
    before = snapshot(optimizer)
    with pytest.raises(NonFiniteGradientError, match="'culprit'"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("bad", [0, 1])
def test_one_back_end_stops_the_other(bad):
    params = [torch.ones(4), Wrapper(torch.ones(4))]
    optimizer = BGEAdam(params, lr=0.5, nonfinite="skip_step")
    for param in params:
        param.grad = param.clone()
    params[bad].grad[0] = math.nan
    with pytest.warns(GradkeelWarning, match=rf"parameter {bad} of group 0 \(shape \(4,\)\)"):
        optimizer.step()
    assert all((param == 1).all() for param in params)


def test_warnings_do_not_flood():
    params = make_params(*[2] * 200)
    optimizer = BGEAdam(params, max_consecutive_skips=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for param in params:
            optimizer.zero_grad()
            param.grad = torch.full((2,), math.nan)
            optimizer.step()
    assert len(caught) == 5  # three new culprits, then skips 10 and 100
    assert optimizer.performance_stats().skips == 200


def test_one_warning_covers_a_model_full_of_nan():
    params = make_params(*[2] * 50)
    set_grads(params, 0, math.nan)
    with pytest.warns(GradkeelWarning, match="and 47 more") as caught:
        BGEAdam(params).step()
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
@pytest.mark.parametrize(("settings", "limit"), [({}, 100), ({"max_consecutive_skips": 3}, 3)])
def test_too_many_skips_in_a_row_raise(settings, limit):
    params = make_params(3)
    optimizer = BGEAdam([("culprit", params[0])], **settings)
    for _ in range(2):
        train(optimizer, [0])  # One good step starts the count afresh.
        set_grads(params, 0, math.nan)
        for _ in range(limit - 1):
            optimizer.step()
    with pytest.raises(NonFiniteGradientError, match=f"'culprit'.* {limit} skips in a row"):
        optimizer.step()
