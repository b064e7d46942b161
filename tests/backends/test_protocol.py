"""What the driver may ask of every back end, and what the torch path promises."""

import inspect
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradkeel import BGEAdam, tensor_stats
from gradkeel._backends import COLUMNS
from gradkeel.optim._driver import run_step
from gradkeel.optim._router import route
from gradkeel.optim._settings import DEFAULTS, read_policy
from tests.helpers import (
    LAYOUTS,
    Wrapper,
    assert_identical,
    assert_matches,
    make_params,
    set_grads,
    snapshot,
    train,
)
from tests.oracle import Oracle

SHAPES = 300, 7, 300, (5, 4), 300


def batch_of(optimizer, backend):
    (batch,) = route(optimizer.param_groups, optimizer.state, backend).whole
    return batch


def test_each_parameter_may_have_its_own_factor(backend):
    optimizer = BGEAdam(params := make_params(*SHAPES))
    oracles, factors = list(map(Oracle, params)), [0.5, 1.0, math.nan, 1e-3, 0.25]
    for seed in range(2):
        set_grads(params, seed)
        batch = batch_of(optimizer, backend)
        applied = batch.update(
            batch.measure(True).table, torch.tensor(factors, dtype=torch.float64)
        )
        for param, oracle, factor, used in zip(params, oracles, factors, applied, strict=True):
            if not math.isnan(factor):
                oracle.step(param.grad, factor)
            assert_matches(optimizer, param, oracle)
            expected = (*oracle.betas[-1], factor) if oracle.t else math.nan
            np.testing.assert_allclose(used[:3], expected, rtol=1e-6)


def test_statistics_come_with_the_same_sums(backend):
    optimizer = BGEAdam(params := make_params(*SHAPES))
    set_grads(params, 1)
    table = batch_of(optimizer, backend).measure(True).table
    np.testing.assert_array_equal(table[:, :3], batch_of(optimizer, backend).measure(False).table)
    for name, expected in tensor_stats([param.grad for param in params]).to_dict().items():
        np.testing.assert_allclose(table[:, COLUMNS.index(name)], expected, rtol=1e-5, atol=1e-7)


def test_stepping_subsets_in_turn_is_stepping_all(backend):
    def make():
        params = make_params(3, 40, 500, 9)
        return params, BGEAdam(
            [{"params": params[:3]}, {"params": params[3:], "lr": 0.1}], backend=backend
        )

    (params, optimizer), (_, reference) = make(), make()
    groups = optimizer.param_groups
    for seed in range(3):
        set_grads(params, seed)
        for subset in {1: params[3:], 0: params[1:2]}, {0: params[:3:2]}:
            result = run_step(
                route(groups, optimizer.state, backend, subset), read_policy(groups), None
            )
        assert result.norm == pytest.approx(math.hypot(*(x.grad.norm() for x in params[:3:2])))
    train(reference, range(3))
    assert_identical(snapshot(optimizer), snapshot(reference))


def test_the_signature_has_every_setting_at_its_default():
    parameters = inspect.signature(BGEAdam).parameters
    assert {name: parameters[name].default for name in DEFAULTS} == DEFAULTS


class NoFloat64(Wrapper):
    """Stands for a tensor on a device such as MPS."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for tensor in torch.utils._pytree.tree_leaves((args, kwargs, result)):
            assert getattr(tensor, "dtype", None) != torch.float64, func
        return result


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_the_torch_path_needs_no_float64_on_the_device(kind):
    twins = make_params(5, 300, dtype=kind)
    params = [NoFloat64(twin.detach().clone()) for twin in twins]
    optimizers = [BGEAdam(each, lr=0.01, max_grad_norm=1.0) for each in (params, twins)]
    for seed in range(3):
        set_grads(twins, seed)
        for param, twin in zip(params, twins, strict=True):
            param.grad = NoFloat64(twin.grad.clone())
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([param.inner for param in params], [x.detach() for x in twins])
    assert tensor_stats(params).norm == pytest.approx(tensor_stats(twins).norm, rel=1e-3)


def test_the_torch_path_takes_no_more_operations_for_more_tensors():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **kwargs or {})

    counts = []
    for tensors in 4, 100:
        train(optimizer := BGEAdam(make_params(*[300] * tensors), backend="torch"), [0])
        with Counter() as counter:
            optimizer.step()
        counts.append(counter.count)
    assert counts[0] == counts[1]


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_parameter_that_is_listed_twice_takes_two_steps(backend):
    (param,) = make_params(40)
    optimizer, oracle = BGEAdam([param, param], backend=backend), Oracle(param)
    train(optimizer, [0])
    oracle.step(param.grad)
    oracle.step(param.grad)
    assert_matches(optimizer, param, oracle)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), lambda: torch.autocast("cpu")])
def test_a_step_ignores_the_default_device_and_autocast(backend, context):
    plain, inside = (
        BGEAdam(make_params(40, 40, dtype=torch.float16), backend=backend) for _ in "ab"
    )
    train(plain, [0])
    set_grads(inside.param_groups[0]["params"], 0)
    with context():
        inside.step()
    assert_identical(snapshot(inside), snapshot(plain))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_parameter_is_updated_in_slices(layout):
    param = LAYOUTS[layout](make_params((701, 800))[0].detach())
    optimizer, oracle = BGEAdam([param], lr=0.1, backend="torch"), Oracle(param, lr=0.1)
    for seed in range(2):
        train(optimizer, [seed])
        oracle.step(param.grad)
    assert_matches(optimizer, param, oracle)
