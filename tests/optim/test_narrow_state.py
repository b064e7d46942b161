"""state_bits=16 and 8: their size, their accuracy, and the traps of narrow storage."""

import copy
import io
import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradkeel import BGEAdam, FormatError, GradkeelWarning
from tests.helpers import (
    LAYOUTS,
    Wrapper,
    assert_identical,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
)
from tests.oracle import Oracle

DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
MOMENTS = "exp_avg", "exp_avg_sq"
SHAPES = 0, (), (33, 5), 4096, 4096, (130, 77), 40_001
ADAMW = {"entropy_weighting": False, "adaptive_parameters": False, "weight_decay": 0}
# The RMS error of one rounding is about a third of the spacing, which is 2^-8 or about 2^-4.
ERROR = {32: 1e-6, 16: 0.003, 8: 0.03}


@pytest.fixture(params=[16, 8])
def bits(request):
    return request.param


def moments(optimizer, index=0):
    return [optimizer.state_dict()["state"][index][key].double() for key in MOMENTS]


def error(actual, expected):
    expected = torch.as_tensor(expected).double()
    return ((actual.detach().double() - expected).norm() / expected.norm()).item()


def repeat(optimizer, steps):
    for _ in range(steps):
        optimizer.step()


@pytest.mark.parametrize("bad", [4, 0, "8", None, True, 16.5])
def test_another_width_is_refused(bad):
    with pytest.raises(ValueError, match="state_bits must be 32, 16 or 8"):
        BGEAdam(make_params(1), state_bits=bad)


@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_bytes_per_parameter(kind, bits):
    optimizer = BGEAdam(make_params((300, 300), dtype=kind), state_bits=bits, single_pass=True)
    train(optimizer, [0])
    usage = optimizer.memory_usage()
    assert usage.moment_bytes == {16: 360_000, 8: 180_000 + 4 * 1407}[bits]
    assert usage.total_bytes - usage.moment_bytes < 1000


def test_groups_may_differ_and_small_tensors_skip_8_bits():
    params = make_params(4096, 4096, 10, 4096, 4095, dtype=torch.bfloat16)
    groups = [{"params": params[:1]}, {"params": params[1:3], "state_bits": 16}]
    optimizer = BGEAdam([*groups, {"params": params[3:], "state_bits": 8}])
    train(optimizer, range(2))
    assert [optimizer.state[x]["exp_avg"].itemsize for x in params] == [4, 2, 2, 1, 4]
    assert ["residual" in optimizer.state[x] for x in params] == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("options", [{}, {"single_pass": True}, {"max_grad_norm": 1.0}], ids=str)
def test_it_follows_the_oracle(backend, dtype, bits, options):
    param = torch.zeros(10_007, dtype=dtype)
    optimizer = BGEAdam([param], state_bits=bits, backend=backend, **options)
    oracle = Oracle(param, **options)
    for seed in range(10):
        train(optimizer, [3 * seed])
        oracle.step(param.grad, 1 / optimizer.grad_norm if "max_grad_norm" in options else 1)
    for actual, expected in zip(
        (*moments(optimizer), param), (oracle.m, oracle.v, oracle.p), strict=True
    ):
        assert error(actual, expected) < ERROR[bits] * math.sqrt(10)
        # Errors have no direction.
        assert actual.abs().sum() == pytest.approx(abs(expected).sum(), rel=ERROR[bits] / 10)


@pytest.mark.parametrize("wide_gradients", [False, True])
@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_kernels_and_torch_operations_draw_the_same_bits(
    instruction_set, kind, bits, wide_gradients
):
    results = []
    for backend in "native", "torch":
        params = make_params(*SHAPES[2:], dtype=kind)
        optimizer = BGEAdam(params, lr=0.01, state_bits=bits, single_pass=True, backend=backend)
        for seed in range(3):
            set_grads(params, seed)
            for param in params if wide_gradients and kind.itemsize == 2 else ():
                grad, param.grad, param.grad_dtype = param.grad, None, torch.float32
                param.grad = grad.float()
            optimizer.step()
            for param in params:
                param.grad, param.grad_dtype = None, kind
        results.append(snapshot(optimizer)[1:])
    for native, reference in zip(*results, strict=True):
        for key in *MOMENTS, "param":
            # A difference in the last bit of float32 can still tip a rounding over.
            is_same = torch.isclose(native[key].double(), reference[key].double(), 0, 1e-5)
            assert is_same.double().mean() > 0.995


@pytest.mark.parametrize("single_pass", [False, True])
def test_any_thread_count_gives_the_same_bits(instruction_set, bits, single_pass):
    results = []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        params = make_params(*SHAPES, 150_001, dtype=torch.bfloat16)
        optimizer = BGEAdam(params, state_bits=bits, single_pass=single_pass)
        train(optimizer, range(3))
        results.append(snapshot(optimizer))
    assert_identical(results[1:], results[:1] * 2)


def test_tensors_round_apart_and_torchs_generator_is_not_used(backend, bits):
    params = [torch.ones(8192, dtype=torch.bfloat16) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    generator_state = torch.get_rng_state()
    BGEAdam(params, lr=2**-9, state_bits=bits, backend=backend, **ADAMW).step()
    assert_identical(torch.get_rng_state(), generator_state)
    assert (params[0] < 1).double().mean() == pytest.approx(0.5, abs=0.02)
    assert (params[0] != params[1]).double().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "start", "lr"),
    [(torch.bfloat16, -1, -1e-4), (torch.float16, 1, 1e-4), (torch.float16, 3e-6, 2e-8)],
)
def test_updates_below_the_spacing_of_weights_add_up(backend, bits, kind, start, lr):
    param = torch.full((4096,), start, dtype=kind)
    param.grad, start = torch.full_like(param, math.copysign(1, lr)), param[0].item()
    repeat(BGEAdam([param], lr=abs(lr), state_bits=bits, backend=backend, **ADAMW), 300)
    moved = start - param.double()
    assert moved.mean() == pytest.approx(300 * lr, rel=0.01)
    # Independent random bits would leave a deviation of a third in bfloat16.
    assert moved.std() < 0.15 * 300 * abs(lr)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16], ids=str)
def test_weights_without_an_update_keep_their_bits(backend, bits, kind):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(kind)
    # The CPU kernels flush float32 denormals, and so those of bfloat16.
    weights = every_value[~(every_value.float().abs() < 2**-126)]
    param = weights.clone()
    train(BGEAdam([param], lr=0, state_bits=bits, backend=backend), range(3))
    torch.testing.assert_close(param, weights, rtol=0, atol=0, equal_nan=True)


def test_both_moments_decay_at_betas_near_1(backend, bits):
    param = torch.zeros(4096)
    param.grad = torch.rand(4096) + 1
    optimizer = BGEAdam([param], betas=(0.999, 0.999), state_bits=bits, backend=backend, **ADAMW)
    optimizer.step()
    before = moments(optimizer)
    param.grad.zero_()
    repeat(optimizer, 400)
    for now, then in zip(moments(optimizer), before, strict=True):
        assert (now / then).mean() == pytest.approx(0.999**400, rel=0.01)
        assert (now < then).all()


def test_no_second_moment_rounds_to_zero_beside_a_first(backend, bits):
    param = torch.zeros(8192)
    spread = 10 ** (-12 * torch.rand(8192))
    optimizer = BGEAdam([param], eps=1e-30, state_bits=bits, backend=backend, **ADAMW)
    for step in range(30):
        param.grad, before = spread * torch.randn(8192) * (step < 15), param.clone()
        optimizer.step()
        exp_avg, exp_avg_sq = moments(optimizer)
        assert (exp_avg_sq[exp_avg != 0] > 0).all()
        assert (param - before).abs().max() < 2e-3


@pytest.mark.parametrize("scale", [1e-12, 1e-9, 1e15])
def test_scales_neither_vanish_nor_overflow(backend, bits, scale):
    param, eps = torch.zeros(4096), scale / 1000
    optimizer = BGEAdam([param], eps=eps, state_bits=bits, backend=backend)
    oracle = Oracle(param, eps=eps)
    for seed in range(4):
        set_grads([param], 3 * seed, scale)
        optimizer.step()
        oracle.step(param.grad)
    assert error(param, oracle.p) < 2 * ERROR[bits]


@pytest.mark.parametrize("width", [12, 64])
def test_rarely_seen_embedding_rows(backend, bits, width):
    """Row 0 is in every batch, with a large gradient. Row 1 is rare, and the others never come."""
    tables = [torch.zeros(400, width) for _ in range(2)]
    optimizers = [
        BGEAdam([table], state_bits=own, backend=backend, **ADAMW)
        for table, own in zip(tables, (bits, 32), strict=True)
    ]
    for step in range(300):
        grad = torch.zeros(400, width)
        grad[0], grad[1] = 30 * torch.randn(width), (step % 100 == 0) * (1 + torch.rand(width))
        for table, optimizer in zip(tables, optimizers, strict=True):
            table.grad = grad
            optimizer.step()
        if step == 280:
            resting = tables[0][1].clone()
    assert error(tables[0][1], tables[1][1]) < 10 * ERROR[bits]
    assert (tables[0][1] - resting).abs().max() < 1e-5
    assert not tables[0][2:].any()


def test_a_nan_element_keeps_its_weight_and_moments(backend, bits):
    (param,) = make_params(5000, dtype=torch.bfloat16)
    optimizer = BGEAdam([param], lr=0.1, state_bits=bits, single_pass=True, backend=backend)
    param.grad = torch.ones_like(param)
    repeat(optimizer, 8)
    before = [param.detach().clone(), *moments(optimizer)]
    param.grad[70] = math.nan
    with pytest.warns(GradkeelWarning):
        optimizer.step()
    for now, then in zip((param, *moments(optimizer)), before, strict=True):
        assert now[70] == then[70]
        assert (now != then).double().mean() > 0.5


@pytest.mark.parametrize("layout", [*LAYOUTS, "wrapper", "channels_last"])
def test_any_layout(backend, bits, layout):
    others = {
        "wrapper": Wrapper,
        "channels_last": lambda x: x.to(memory_format=torch.channels_last),
    }
    param = (LAYOUTS | others)[layout](torch.zeros(35, 7, 5, 5))
    optimizer = BGEAdam([param], state_bits=bits, backend=backend.replace("native", "auto"))
    oracle = Oracle(torch.zeros(param.shape))
    # Rows differ in size, so that a value under the scale of another block would show.
    sizes = torch.logspace(-3, 3, 35)[:, None, None, None]
    for _ in range(3):
        grad = torch.randn(param.shape) * (
            sizes if layout != "transposed" else sizes.log().abs() + 1
        )
        param.grad = Wrapper(grad) if layout == "wrapper" else grad
        optimizer.step()
        oracle.step(grad)
        optimizer.load_state_dict(optimizer.state_dict())
    assert error(param.inner if layout == "wrapper" else param, oracle.p) < 2 * ERROR[bits]


def test_the_torch_path_slices_large_tensors_where_blocks_start(bits):
    results = []
    for backend in "native", "torch":
        param = torch.zeros(3001, 101)
        optimizer = BGEAdam([param], state_bits=bits, backend=backend)
        for seed in range(2):
            param.grad = torch.randn(101, 3001, generator=torch.Generator().manual_seed(seed)).T
            optimizer.step()
        results.append(optimizer.state[param]["exp_avg_sq"])
    assert (results[0] == results[1]).double().mean() > 0.995


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_resuming_is_bit_identical_in_any_order_of_parameters(backend, bits, kind):
    options = {"state_bits": bits, "single_pass": True, "backend": backend}
    named = [(str(i), param) for i, param in enumerate(make_params(*SHAPES, dtype=kind))]
    first = BGEAdam(named, **options)
    train(first, range(5))
    twins = copy.deepcopy(named)
    second = BGEAdam(twins[::-1], **options)
    second.load_state_dict(saved_and_loaded(first.state_dict()))
    for optimizer, pairs in (first, named), (second, twins):
        for seed in range(5, 8):
            set_grads([param for _, param in pairs], seed)
            optimizer.step()
    assert_identical(snapshot(second)[::-1], snapshot(first))


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product([32, 16, 8, "AdamW"], repeat=2))
)
def test_any_width_loads_into_any_other(source, target, kind):
    def make(bits):
        params = make_params((100, 77), 10, dtype=kind)
        return torch.optim.AdamW(params) if bits == "AdamW" else BGEAdam(params, state_bits=bits)

    first, second = make(source), make(target)
    train(first, [0, 3])
    second.load_state_dict(saved_and_loaded(first.state_dict()))
    for actual, expected in zip(moments(second), moments(first), strict=True):
        assert error(actual, expected) < ERROR[16 if target == "AdamW" else target]
    train(second, [6])
    state = second.state[params_of(second)[0]]
    assert state["step"] == 3
    if target != "AdamW":
        assert state["exp_avg"].itemsize == state["exp_avg_sq"].itemsize == target // 8
        assert second.param_groups[0].get("state_bits", 32) == target


def test_the_width_and_the_layout_may_change_between_steps(backend):
    param = torch.zeros(20, 30, 3, 3)
    optimizer, oracle = BGEAdam([param], backend=backend), Oracle(param)
    for seed, bits in enumerate([8, 16, 8, 8, 32]):
        optimizer.param_groups[0]["state_bits"] = bits
        if seed == 3:
            param.data = param.data.to(memory_format=torch.channels_last)
        train(optimizer, [3 * seed])
        oracle.step(param.grad)
    assert error(param, oracle.p) < 2 * ERROR[8]
    assert optimizer.state[param].keys() == {"step", "entropy_state", *MOMENTS}


def test_zeroed_codes_are_a_fresh_start():
    (param,) = make_params(4096)
    optimizer = BGEAdam([param], state_bits=8)
    train(optimizer, [0])
    before = moments(optimizer)
    for key in MOMENTS:
        optimizer.state[param][key].zero_()
    assert not moments(optimizer)[0].any()
    assert moments(optimizer)[1].max() < 1e-8 * before[1].max()


def test_8_bit_moments_are_pruned_in_the_state_dict():
    (table,) = make_params((200, 50))
    optimizer = BGEAdam([table], state_bits=8)
    train(optimizer, [0])
    saved, state = optimizer.state_dict(), optimizer.state[table]
    table.data, table.grad = table.data[::2].clone(), None
    for key in MOMENTS:
        state[key], saved["state"][0][key] = state[key][::2], saved["state"][0][key][::2]
    for call in lambda: train(optimizer, [1]), optimizer.state_dict:
        with pytest.raises(RuntimeError, match=r"8-bit exp_avg does not match.*state_dict"):
            call()
    optimizer.load_state_dict(saved)
    assert error(moments(optimizer)[0], saved["state"][0]["exp_avg"]) < ERROR[8]


@pytest.mark.parametrize(("key", "value"), [("exp_avg", math.nan), ("exp_avg_sq", -1.0)])
def test_damaged_moments_are_refused_before_rounding_hides_them(bits, key, value):
    first, second = BGEAdam(make_params(5000)), BGEAdam(make_params(5000), state_bits=bits)
    train(first, [0])
    first.state_dict()["state"][0][key][99] = value
    with pytest.raises(FormatError, match="moments are damaged"):
        second.load_state_dict(first.state_dict())
    assert not second.state


def test_an_overflowed_second_moment_loads_and_stays_finite(backend, bits):
    adamw, optimizer = (
        torch.optim.AdamW(make_params(5000)),
        BGEAdam(make_params(5000), state_bits=bits, backend=backend),
    )
    train(adamw, [0])
    adamw.state_dict()["state"][0]["exp_avg_sq"][:100] = math.inf
    optimizer.load_state_dict(adamw.state_dict())
    train(optimizer, range(3))
    assert 1e37 < moments(optimizer)[1][:100].min() <= moments(optimizer)[1].max() < 2e38


class Allocations(TorchDispatchMode):
    """Notes the size of each new storage."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and func._schema.returns[0].alias_info is None:
            self.sizes.append(0 if result.is_meta else result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(("source", "target"), [(32, 32), (32, 16), (32, 8), (8, 8), (8, 32)])
def test_loading_and_stepping_make_no_full_size_temporary(source, target):
    params = make_params((1500, 1000), dtype=torch.bfloat16)
    first, second = (BGEAdam(params, state_bits=x, single_pass=True) for x in (source, target))
    train(first, [0])
    saved = first.state_dict()
    with Allocations() as allocations:
        second.load_state_dict(saved)
        repeat(second, 2)
    size = params[0].numel()
    kept = [x.nbytes for x in second.state[params[0]].values() if x.nbytes >= size]
    assert sorted(x for x in allocations.sizes if x >= size) == sorted(kept)


@pytest.mark.parametrize("target", [32, 8])
def test_codes_from_a_live_state_need_no_full_size_temporary_either(target):
    params = make_params((1500, 1000))
    first, second = BGEAdam(params, state_bits=8), BGEAdam(params, state_bits=target)
    train(first, [0])
    with Allocations() as allocations:
        second.load_state_dict(torch.optim.Optimizer.state_dict(first))
    assert sum(size >= params[0].numel() for size in allocations.sizes) == 2
    assert_identical(moments(second), moments(first))


def test_a_weight_decay_below_float32s_spacing_is_not_lost(backend, bits):
    param = torch.rand(4096) / 1000
    start, param.grad = param.double(), torch.ones(4096)
    without = copy.deepcopy(param)
    for own, decay in (param, 0.01), (without, 0):
        repeat(BGEAdam([own], lr=2e-6, weight_decay=decay, state_bits=bits, backend=backend), 200)
    expected = 200 * 2e-8 * (start + without) / 2
    assert (without - param).sum().item() == pytest.approx(expected.sum().item(), rel=0.1)


def test_the_lowest_float16_does_not_round_to_infinity(backend, bits):
    param = torch.full((4096,), torch.finfo(torch.float16).min, dtype=torch.float16)
    param.grad = torch.ones_like(param)
    repeat(BGEAdam([param], lr=1, state_bits=bits, backend=backend, **ADAMW), 5)
    assert (param == -65504).all()


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_codes_that_torchs_loader_has_cast_are_not_taken_for_moments(kind):
    optimizer, base = BGEAdam(make_params(5000, dtype=kind), state_bits=8), torch.optim.Optimizer
    train(optimizer, [0])
    base.load_state_dict(optimizer, base.state_dict(optimizer))
    with pytest.raises(RuntimeError, match="8-bit exp_avg was cast"):
        optimizer.step()


def test_what_other_tools_put_in_a_checkpoint_loads():
    first, second = (BGEAdam(make_params(99, dtype=torch.bfloat16), state_bits=x) for x in (16, 32))
    train(first, [0])
    saved = first.state_dict()
    saved["state"][0] |= {
        "residual": {},
        "exp_avg": saved["state"][0]["exp_avg"].to(torch.float8_e5m2),
    }
    second.load_state_dict(saved)
    assert_identical(moments(second)[0], saved["state"][0]["exp_avg"].double())
