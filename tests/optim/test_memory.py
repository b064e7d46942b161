"""What a kernel on raw pointers owes torch."""

import math
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from gradkeel import BGEAdam, tensor_stats
from tests.helpers import (
    LAYOUTS,
    Wrapper,
    assert_identical,
    assert_matches,
    make_params,
    run,
    set_grads,
    snapshot,
    train,
)
from tests.oracle import Oracle

layouts = st.sampled_from(list(LAYOUTS))


@given(
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    param_layout=layouts,
    steps=st.lists(st.tuples(layouts, layouts, layouts), min_size=2, max_size=3),
)
def test_every_tensor_may_have_its_own_layout(backend, shape, param_layout, steps):
    param = LAYOUTS[param_layout](make_params(shape)[0].detach())
    optimizer, oracle = BGEAdam([param], lr=0.1, backend=backend), Oracle(param, lr=0.1)
    for seed, (grad_layout, *moment_layouts) in enumerate(steps):
        set_grads([param], seed)
        param.grad = LAYOUTS[grad_layout](param.grad)
        optimizer.step()
        oracle.step(param.grad)
        assert_matches(optimizer, param, oracle)
        state = optimizer.state[param]
        for key, layout in zip(("exp_avg", "exp_avg_sq"), moment_layouts, strict=True):
            state[key] = LAYOUTS[layout](state[key])


def test_an_expanded_gradient(backend):
    (param,) = make_params((32, 32))
    optimizer, oracle = BGEAdam([param], lr=0.1, backend=backend), Oracle(param, lr=0.1)
    for _ in range(2):
        param.grad = torch.randn(32).expand(32, 32)
        optimizer.step()
        oracle.step(param.grad)
    assert_matches(optimizer, param, oracle)


@pytest.mark.parametrize("view", [(slice(None), slice(None, None, 2)), (1, slice(3, 20))])
def test_nothing_outside_a_view_is_written(backend, view):
    base = torch.ones(32, 64)
    train(BGEAdam([torch.nn.Parameter(base[view])], backend=backend), range(2))
    inside = torch.zeros_like(base, dtype=torch.bool)
    inside[view] = True
    assert_identical(base != 1, inside)


@pytest.mark.parametrize(
    "move",
    [
        lambda model: setattr(model.weight, "data", model.weight.data.clone()),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.double().float(),
        lambda model: model.share_memory(),
    ],
)
def test_pointers_and_strides_are_read_at_every_step(backend, move):
    model = torch.nn.Conv2d(8, 8, 3, bias=False)
    optimizer = BGEAdam(model.parameters(), lr=0.1, backend=backend)
    oracle = Oracle(model.weight, lr=0.1)
    for seed in range(4):
        train(optimizer, [seed])
        oracle.step(model.weight.grad)
        move(model)
        for tensor in optimizer.state[model.weight].values():
            tensor.data = tensor.data.clone()
    assert_matches(optimizer, model.weight, oracle)


def test_state_follows_a_change_of_type():
    model = torch.nn.Linear(8, 8, bias=False)
    optimizer, oracle = BGEAdam(model.parameters(), lr=0.1), Oracle(model.weight, lr=0.1)
    for seed, kind in enumerate([torch.float32, torch.float64, torch.float32]):
        model.to(kind)
        train(optimizer, [seed])
        oracle.step(model.weight.grad)
        assert optimizer.state[model.weight]["exp_avg"].dtype == kind
    assert_matches(optimizer, model.weight, oracle)


def test_a_copy_on_write_twin_keeps_its_values(backend):
    params = make_params(100)
    optimizer = BGEAdam(params, backend=backend)
    train(optimizer, [0])
    expected, twin = params[0].detach().clone(), torch._lazy_clone(params[0].detach())
    train(optimizer, [1])
    assert_identical(twin, expected)


@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
def test_a_stale_backward_is_refused(backend, layout):
    param = torch.nn.Parameter(LAYOUTS[layout](torch.ones(4, 4)))
    optimizer = BGEAdam([param], backend=backend)
    for seed in range(2):
        stale = (param * param).sum()
        train(optimizer, [seed])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_a_wrapper_subclass_takes_the_torch_path():
    values = torch.randn(5, 5)
    param, oracle = Wrapper(values), Oracle(values, lr=0.1)
    optimizer = BGEAdam([param], lr=0.1)
    for _ in range(2):
        param.grad = Wrapper(torch.randn(5, 5))
        optimizer.step()
        oracle.step(param.grad.inner)
    torch.testing.assert_close(values, torch.tensor(oracle.p).float())
    assert optimizer.performance_stats().backend == "torch"
    assert param._version > 0
    with pytest.raises(RuntimeError, match=r"parameter 0.*Wrapper.*backend='auto'"):
        BGEAdam([param], backend="native").step()


def test_a_subclass_with_its_own_memory_takes_the_kernels():
    class Tagged(torch.nn.Parameter):
        pass

    param = Tagged(torch.randn(40))
    optimizer, oracle = BGEAdam([param], backend="native"), Oracle(param)
    for seed in range(2):
        train(optimizer, [seed])
        oracle.step(param.grad)
    assert_matches(optimizer, param, oracle)


@pytest.mark.parametrize("without_values", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_values_get_state_and_no_kernel(without_values):
    with without_values():
        param = torch.nn.Parameter(torch.empty(3, 4))
        param.grad = torch.empty(3, 4)
        optimizer = BGEAdam([param], max_grad_norm=1.0)
        optimizer.step()
        optimizer.step()
        with pytest.raises(RuntimeError, match="backend='native' has no kernel"):
            BGEAdam([param], backend="native").step()
    assert optimizer.memory_usage().moment_bytes == 2 * 12 * 4
    assert optimizer.performance_stats().backend == "torch"


@pytest.mark.parametrize("offset", [0, 100_000])
@pytest.mark.parametrize("victim", ["param", "grad", "exp_avg"])
def test_freed_storage_is_an_error(backend, victim, offset):
    params = make_params(8, 8)
    optimizer = BGEAdam(params, backend=backend)
    train(optimizer, [0])
    tensors = {"param": params[1], "grad": params[1].grad, **optimizer.state[params[1]]}
    tensors[victim].data = torch.ones(offset + 8)[offset:]
    tensors[victim].untyped_storage().resize_(0)
    before = params[0].detach().clone()
    with pytest.raises(RuntimeError, match=r"parameter 1.*storage"):
        optimizer.step()
    assert_identical(params[0], before)


def test_a_zero_gradient_without_memory(backend):
    (param,) = make_params((10, 10))
    optimizer = BGEAdam(
        [param], entropy_weighting=False, adaptive_parameters=False, backend=backend
    )
    expected = param.detach() * (1 - 1e-5)
    (torch.randn(3, 10) @ param.sgn()).sum().backward()
    optimizer.step()
    torch.testing.assert_close(param, expected, rtol=2e-7, atol=0)


def test_a_parameter_made_under_inference_mode(backend):
    with torch.inference_mode():
        param = torch.ones(4)
    train(BGEAdam([param], backend=backend), [0])
    assert (param != 1).all()


def test_an_empty_tensor_does_not_block_the_others(backend):
    params = make_params(0, (3, 0), 5)
    optimizer, oracle = BGEAdam(params, backend=backend), Oracle(params[2])
    for seed in range(2):
        train(optimizer, [seed])
        oracle.step(params[2].grad)
    assert_matches(optimizer, params[2], oracle)


def test_parameters_that_share_memory_are_stepped_in_turn():
    results = []
    for backend in ("native", "torch"):
        shared = make_params(200_000)[0].data
        train(BGEAdam([shared.data, shared.data], lr=0.1, backend=backend), range(3))
        results.append(shared)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("step_type", [torch.float32, torch.float64, torch.int64])
def test_the_step_count_passes_2_to_the_24(backend, step_type):
    params = make_params(4)
    optimizer = BGEAdam(params, backend=backend)
    train(optimizer, [0])
    optimizer.state[params[0]]["step"] = torch.tensor(2**24, dtype=step_type)
    train(optimizer, range(3))
    assert optimizer.state[params[0]]["step"].item() == 2**24 + 3


@pytest.mark.parametrize("flushing", [False, True])
def test_denormal_moments_are_flushed_and_the_mode_is_restored(instruction_set, flushing):
    param = torch.ones(200_000)
    param.grad = torch.zeros_like(param)
    param.grad[0] = 1
    optimizer = BGEAdam([param])
    optimizer.step()
    exp_avg = optimizer.state[param]["exp_avg"].fill_(1.2e-38)
    tiny = torch.full((200_000,), 1e-38)
    torch.set_flush_denormal(flushing)
    try:
        before = (tiny / 4).view(torch.int32)  # Large enough to involve every thread.
        optimizer.step()
        after = (tiny / 4).view(torch.int32)
    finally:
        torch.set_flush_denormal(False)
    assert (exp_avg[1:] == 0).all()
    assert (before[0] == 0) == flushing
    assert_identical(after, before)


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 1.0}, {"entropy_mode": "absolute"}])
def test_results_are_bit_identical_for_any_thread_count(instruction_set, settings):
    results = []
    for threads in (1, 2, 3, 8):
        torch.set_num_threads(threads)
        params = make_params(300_001, 5, *range(17_000, 40_000, 1111))
        params += make_params(20_001, dtype=torch.float64)
        optimizer = BGEAdam(params, **settings)
        train(optimizer, range(3))
        assert optimizer.performance_stats().threads == threads
        results.append((snapshot(optimizer), optimizer.grad_norm))
    for result in results[1:]:
        assert_identical(result, results[0])


def test_a_new_python_thread_follows_set_num_threads():
    torch.set_num_threads(3)
    optimizer, seen = BGEAdam(make_params(4)), []
    thread = threading.Thread(target=lambda: seen.append(optimizer.performance_stats().threads))
    thread.start()
    thread.join()
    assert seen == [3]


def test_the_dense_path_needs_no_temporaries():
    script = """
import resource, torch, gradkeel
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for size in (100_000, 25_000_000):  # The first round loads all code.
    param = torch.ones(size)
    param.grad = torch.ones(size)
    before = peak()
    optimizer = gradkeel.BGEAdam([param], max_grad_norm=1.0)
    optimizer.step()
    optimizer.step()
    gradkeel.tensor_stats([param])
print(peak() - before)
"""
    growth = int(run(sys.executable, "-c", script))
    in_tensors = growth * (1 if sys.platform == "darwin" else 1024) / 100e6
    assert in_tensors < 2.1  # the two moments


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(tmp_path):
    size = 2**31 + 1001

    def on_disk(name):
        return torch.from_file(str(tmp_path / name), shared=True, size=size)

    param, grad = on_disk("param"), on_disk("grad").fill_(0.5)
    grad[-1] = -0.5
    param.grad = grad
    optimizer = BGEAdam([param], lr=0.1, backend="native")
    optimizer.state[param] = {"step": 0, "exp_avg": on_disk("m"), "exp_avg_sq": on_disk("v")}
    optimizer.step()
    stats = tensor_stats([param[:-1]])
    assert [stats.min[0], stats.max[0], param[-1].item()] == pytest.approx([-0.1, -0.1, 0.1])
    assert stats.l1[0] == pytest.approx(0.1 * size)
    assert optimizer.grad_norm == pytest.approx(0.5 * math.sqrt(size))
    assert optimizer.entropy_stats().mean == pytest.approx(math.log(size))
    for file in tmp_path.iterdir():
        file.unlink()
