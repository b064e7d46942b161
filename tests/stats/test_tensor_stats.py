import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradkeel import tensor_stats
from gradkeel._backends import cpu
from tests.helpers import LAYOUTS, Wrapper
from tests.oracle import entropy, to_numpy


@pytest.fixture(params=[*cpu.available_instruction_sets(), "torch"])
def stats_of(request):
    """Return one tensor's figures, from each implementation."""

    def compute(tensor):
        if request.param == "torch":
            stats = tensor_stats([Wrapper(tensor.resolve_neg())])
        else:
            with cpu.using_instruction_set(request.param):
                stats = tensor_stats([tensor])
        return {name: values[0] for name, values in stats.to_dict().items()}

    return compute


def assert_right(stats, tensor):
    x = to_numpy(tensor).ravel()
    peak = np.abs(x).max() or 1  # Keeps the oracle's own squares in range.
    unit = x / peak
    tolerance = 1e-12 if tensor.dtype == torch.float64 else 3e-6
    close = {"rel": tolerance, "abs": 0}
    assert stats == {
        "norm": pytest.approx(np.linalg.norm(unit) * peak, **close),
        "l1": pytest.approx(np.abs(x).sum(), **close),
        "mean": pytest.approx(x.mean(), abs=tolerance * np.abs(x).mean()),
        "std": pytest.approx(((x - x[0]) / peak).std() * peak, **close),
        "min": x.min(),
        "max": x.max(),
        "entropy": pytest.approx(entropy(x), abs=5 * tolerance),
        "zeros": (x == 0).sum(),
        "nonfinite": 0,
    }


@given(
    size=st.integers(1, 130) | st.integers(16_370, 70_000),
    exponent=st.integers(-42, 33),
    offset=st.sampled_from([0, 1, -30, 1e4]),
    sparsity=st.sampled_from([0, 0.5, 0.999, 1]),
)
def test_any_size_and_scale(stats_of, dtype, size, exponent, offset, sparsity):
    torch.manual_seed(size)
    values = (torch.randn(size, dtype=torch.float64) + offset) * (torch.rand(size) >= sparsity)
    tensor = (values * 10.0**exponent).to(dtype)
    assert_right(stats_of(tensor), tensor)


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e160, 1e300])
def test_the_ends_of_float64(stats_of, scale):
    tensor = torch.randn(20_000, dtype=torch.float64) * scale
    assert_right(stats_of(tensor), tensor)


@pytest.mark.parametrize("first", [1e4, 0.0])
def test_std_under_a_large_mean(stats_of, first):
    tensor = torch.randn(1_000_003) + 1e4
    tensor[0] = first
    assert_right(stats_of(tensor), tensor)


def test_long_sums_keep_their_digits(stats_of):
    tensor = torch.full((20_000_000,), 0.1)
    tensor[::2] = -0.3
    assert_right(stats_of(tensor), tensor)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "kind", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64]
)
def test_any_layout_and_type(stats_of, layout, kind):
    tensor = LAYOUTS[layout]((torch.randn(37, 5) * 9 + 2).to(kind))
    assert_right(stats_of(tensor), tensor)


def test_expanded_scalar_and_trainable_tensors(stats_of):
    for tensor in torch.randn(9).expand(7, 9), torch.tensor(-2.0), torch.nn.Linear(9, 9).weight:
        assert_right(stats_of(tensor), tensor)


@pytest.mark.parametrize("at", [0, 20_000, -2])
@pytest.mark.parametrize(
    "poison", [(math.nan, 0), (math.inf, 0), (-math.inf, -math.inf), (math.inf, -math.inf)]
)
def test_nonfinite_values_are_counted_and_spread_as_in_torch(stats_of, dtype, poison, at):
    x = torch.randn(40_003, dtype=dtype)
    x[at], x[at + 1] = poison
    x[100] = 0
    expected = {
        "norm": x.norm(),
        "l1": x.abs().sum(),
        "mean": x.mean(),
        "std": x.std(),
        "min": x.min(),
        "max": x.max(),
        "entropy": math.nan,
        "zeros": (x == 0).sum(),
        "nonfinite": (~x.isfinite()).sum(),
    }
    np.testing.assert_equal(stats_of(x), {name: float(v) for name, v in expected.items()})


def test_an_empty_tensor(stats_of):
    np.testing.assert_equal(
        list(stats_of(torch.ones(0, 3)).values()), [0, 0, *[math.nan] * 4, 0, 0, 0]
    )


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_in_place(instruction_set, narrow):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow)
    for size in (1, 64):  # Single values and whole vectors are converted by different code.
        rows = values.split(size)
        assert cpu.measure(rows)[1] == []
        actual, expected = tensor_stats(rows), values.double().view(-1, size)
        np.testing.assert_equal(actual.max, expected.amax(1).numpy())
        np.testing.assert_allclose(actual.l1, expected.abs().sum(1), rtol=1e-6)


def test_a_mixed_list_keeps_its_order():
    tensors = [torch.ones(4), torch.ones(18)[::2], torch.ones(0), torch.ones(16).half()]
    stats = tensor_stats(iter(tensors))
    assert stats.norm.tolist() == [2, 3, 0, 4]
    assert stats.zeros.dtype == stats.nonfinite.dtype == np.int64
    assert tensor_stats([]).norm.shape == (0,)


def test_results_are_bit_identical_for_any_thread_count(instruction_set):
    tensors = [torch.randn(size) for size in (300_001, 5, 70_000)]
    results = set()
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.add(tensor_stats(tensors).to_json())
    assert len(results) == 1


def test_it_prints_and_converts():
    stats = tensor_stats([torch.tensor([3.0, math.inf])] * 25)
    assert json.loads(stats.to_json())["norm"][0] == "inf"
    lines = str(stats).splitlines()
    assert lines[1].split() == ["0", "inf", "inf", "inf", "nan", "3", "inf", "nan", "0", "1"]
    assert lines[-1] == "... and 5 more"


def freed():
    tensor = torch.ones(100)[50:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "no gradient"),
        (lambda: np.ones(3), "not a tensor"),
        (lambda: torch.ones(3).to_sparse(), "to_dense"),
        (lambda: torch.ones(3, dtype=torch.complex64), "view_as_real"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "unbind"),
        (lambda: torch.ones(3, device="meta"), "no values"),
        (freed, "no values"),
    ],
)
def test_bad_entries_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=rf"tensors\[1\].*{message}"):
        tensor_stats([torch.ones(3), make()])


def test_a_lone_tensor_is_not_taken_for_a_list_of_rows():
    with pytest.raises(TypeError, match=r"pass \[tensor\]"):
        tensor_stats(torch.ones(3, 3))
