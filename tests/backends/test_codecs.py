"""The 8-bit codes against the manual's table. Pickles hold them, so they must never change."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradkeel._backends.torch_ops.codecs import CODECS, HALFWAY, random_words
from tests.helpers import assert_identical

HALVINGS = {"exp_avg": (1, 2, 4, 8), "exp_avg_sq": (2, 4, 8, 16)}
each_moment = pytest.mark.parametrize("key", CODECS)


def values_below_one(key):
    """Return the values from 1 downwards, with 32, 16, 8 and then 4 for each halving."""
    values, top = [], 1.0
    for halvings, count in zip(HALVINGS[key], (32, 16, 8, 4), strict=True):
        for _ in range(halvings):
            values += [top * (1 - index / count / 2) for index in range(count)]
            top /= 2
    return torch.tensor(values)


@each_moment
def test_the_values_are_those_of_the_manual(key):
    expected = values_below_one(key).flip(0)
    codes = torch.arange(len(expected), dtype=torch.uint8)
    scales = torch.ones(len(codes) // 64, dtype=torch.bfloat16)
    if key == "exp_avg":
        expected[0] = 0
        assert_identical(CODECS[key].decode(codes + 128, scales), -expected)
    assert_identical(CODECS[key].decode(codes, scales), expected)


@each_moment
@given(
    seed=st.integers(0, 99),
    size=st.integers(1, 200),
    top=st.integers(-140, 125),
    spread=st.integers(0, 40),
)
def test_decoded_values_survive_bfloat16_and_another_rounding(key, seed, size, top, spread):
    generator, codec = torch.Generator().manual_seed(seed), CODECS[key]
    values = (top - spread * torch.rand(size, generator=generator).double()).exp2().float()
    if key == "exp_avg":
        values[::2] *= -1
    words = torch.randint(-(2**31), 2**31, (2, size), dtype=torch.int32, generator=generator)
    decoded = codec.decode(*codec.encode(values, words[0]))
    assert_identical(decoded.bfloat16().float(), decoded)
    for random in words[1], HALFWAY:
        assert_identical(codec.decode(*codec.encode(decoded, random)), decoded)


@each_moment
def test_rounding_is_right_on_average(key):
    values = (-14 * torch.rand(64)).exp2().repeat(20_000)
    zero = torch.zeros(1, dtype=torch.int32)
    rounded = CODECS[key].decode(
        *CODECS[key].encode(values, random_words(zero, zero, 0, len(values)))
    )
    torch.testing.assert_close(rounded.view(-1, 64).mean(0), values[:64], rtol=0.003, atol=0)
