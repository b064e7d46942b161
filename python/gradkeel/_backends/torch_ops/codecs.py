"""Stochastic rounding and 8-bit moments in torch operations.

This gives the bits of csrc/core/codecs.h, which explains them. Random words are int32, whose
arithmetic wraps around as the kernels' does.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradkeel._backends.state import BLOCK_SIZE, blocks_of

# The word that rounds a moment to the nearest value.
HALFWAY = -(2**31)
NAN_BITS = 0x7FC00000

_BLOCK_STRIDE, _MIX, _ELEMENT_STRIDE = 0x9E3779B1, 0x21F0AAAD, 0xC13F91E1
_COARSEST = 1 << 21
_LARGEST_SCALE = (254 << 23) - _COARSEST


def random_words(seed: Tensor, phase: Tensor, first_element: int, size: int) -> Tensor:
    """Return ``size`` words for each row of ``seed`` and ``phase``."""
    options: dict[str, Any] = {"dtype": torch.int32, "device": seed.device}
    blocks = torch.arange(blocks_of(0, size).stop, **options)
    hashes = (seed + _as_int32(first_element // BLOCK_SIZE) + blocks).mul_(_as_int32(_BLOCK_STRIDE))
    hashes = (hashes ^ _top_bits(hashes, 16)).mul_(_MIX)
    words = (hashes ^ _top_bits(hashes, 16)).add_(phase)
    turns = torch.arange(BLOCK_SIZE, **options).mul_(_as_int32(_ELEMENT_STRIDE))
    return (words[..., None] + turns).flatten(-2)[..., :size]


def round_moment(values: Tensor, random: Tensor) -> Tensor:
    """Return float32 values in bfloat16."""
    return _high_halves(values.view(torch.int32) + _top_bits(random, 16))


def round_weights(exact: Tensor, random: Tensor, dtype: torch.dtype) -> Tensor:
    """Return float32 weights in a 16-bit type."""
    if dtype == torch.bfloat16:
        # A GPU's NaN would carry into the sign.
        return _high_halves(exact.view(torch.int32).clamp_max(NAN_BITS) + (random & 0xFFFF))
    limits = torch.finfo(dtype)
    lift = (exact.abs() < limits.tiny).float().mul_(limits.tiny).copysign_(exact)
    bits = ((exact + lift).view(torch.int32) + (random >> 3 & 0x1FFF)) & -0x2000
    rounded = bits.view(torch.float32).sub_(lift).clamp_(limits.min, limits.max)
    return torch.where(exact.isfinite(), rounded, exact).half()


class BlockCodec(NamedTuple):
    """One moment's 8-bit codes. Blocks run along the last dimension."""

    is_signed: bool
    shift: int
    highest: int
    offset: int

    @property
    def farthest(self) -> int:
        """The bits of the distance that code 0 stands for."""
        exponent = 126 + self.offset.bit_length()
        return (exponent << 23) + (self.highest << self.shift)

    def encode(self, values: Tensor, random: Tensor | int) -> tuple[Tensor, Tensor]:
        """Return the codes and the scales of float32 values."""
        size, bits = values.size(-1), values.view(torch.int32)
        magnitudes = _in_blocks(bits & 0x7FFFFFFF)
        peaks = magnitudes.amax(-1).clamp_max_(_LARGEST_SCALE)
        scales = _high_halves((peaks + (_COARSEST - 1)) & -_COARSEST)
        distances = (self._origins(scales) - magnitudes).flatten(-2)[..., :size].float()
        codes = (_top_bits(random, self.shift) + self.farthest) - distances.view(torch.int32)
        codes = (codes >> self.shift).clamp_min_(0)
        return (codes | (bits >> 24 & 0x80) if self.is_signed else codes).byte(), scales

    def decode(self, stored: Tensor, scales: Tensor) -> Tensor:
        """Return float32 values, which bfloat16 can hold exactly."""
        size, whole = stored.size(-1), stored.int()
        codes = whole & self.highest
        distances = (self.farthest - (codes << self.shift)).view(torch.float32).int()
        bits = (self._origins(scales) - _in_blocks(distances)).flatten(-2)[..., :size]
        if self.is_signed:
            bits = (bits | (whole >> 7) * HALFWAY).mul_(codes != 0)
        return bits.view(torch.float32)

    def _origins(self, scales: Tensor) -> Tensor:
        bits = scales.view(torch.int16).int() << 16
        return (bits.clamp_(15 * self.offset - _COARSEST, _LARGEST_SCALE) + self.offset)[..., None]


CODECS = {
    "exp_avg": BlockCodec(is_signed=True, shift=18, highest=127, offset=1 << 23),
    "exp_avg_sq": BlockCodec(is_signed=False, shift=17, highest=255, offset=1 << 24),
}


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _top_bits(words: Tensor | int, count: int) -> Tensor | int:
    return words >> (32 - count) & (1 << count) - 1


def _high_halves(bits: Tensor) -> Tensor:
    return (bits >> 16).short().view(torch.bfloat16)


def _in_blocks(values: Tensor) -> Tensor:
    if missing := -values.size(-1) % BLOCK_SIZE:
        values = functional.pad(values, (0, missing))
    return values.reshape(*values.shape[:-1], values.size(-1) // BLOCK_SIZE, BLOCK_SIZE)
