"""Converting whole moments to and from 8 bits, a slice at a time so that no temporary is large."""

import torch
from torch import Tensor

from gradkeel._backends.protocol import State
from gradkeel._backends.state import SCALE_KEYS, blocks_of
from gradkeel._backends.torch_ops.blocks import in_slices
from gradkeel._backends.torch_ops.codecs import CODECS, HALFWAY
from gradkeel._compat.tensors import distributed_like
from gradkeel._distributed import is_distributed, local

# The square of the largest gradient. A narrow moment needs room above it to round up.
LARGEST_NARROW_MOMENT = 2.0**126


def moment_values(state: State, key: str) -> Tensor:
    """Return a moment as floating-point values: itself, or a bfloat16 copy of 8-bit codes."""
    stored = state[key]
    if stored.is_floating_point():
        return stored
    values = torch.empty_like(local(stored), dtype=torch.bfloat16)
    decode_moment(key, local(stored), state[SCALE_KEYS[key]], values)
    return distributed_like(stored, values) if is_distributed(stored) else values


def decode_moment(key: str, codes: Tensor, scales: Tensor, values: Tensor) -> None:
    """Write the values of this rank's codes, in any type and layout."""
    for first, (source, destination) in in_slices([codes, values]):
        own_scales = scales[blocks_of(first, source.numel())].to(source.device)
        decoded = CODECS[key].decode(source.reshape(-1), own_scales)
        destination.copy_(decoded.reshape(source.shape))


def encode_moment(key: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Round this rank's values of a moment to the nearest codes."""
    for first, (destination, source) in in_slices([codes, values.detach()]):
        wide = source.resolve_neg().to(codes.device, torch.float32).reshape(-1)
        wide = wide.clamp(-LARGEST_NARROW_MOMENT, LARGEST_NARROW_MOMENT)
        own_codes, own_scales = CODECS[key].encode(wide, HALFWAY)
        destination.copy_(own_codes.reshape(source.shape))
        scales[blocks_of(first, source.numel())].copy_(own_scales)
