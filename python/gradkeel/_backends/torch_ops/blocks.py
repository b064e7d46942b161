"""Small tensors of one shape are stacked, so that each operation serves many of them.

Foreach operations would not do: torch batches none whose factor differs between tensors.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from gradkeel._backends.protocol import LocalParam
from gradkeel._backends.rule import Rule
from gradkeel._backends.state import BLOCK_SIZE, ELEMENT_KEYS, SCALE_KEYS, blocks_of
from gradkeel._compat.tensors import has_values, is_plain, without_autocast

# The largest tensor that is worth copying into a stack, and the largest stack, in elements. On a
# CPU a stack should stay in cache. Elsewhere, launches cost more than copies.
_CPU_LIMITS, _DEVICE_LIMITS = (2**14, 2**18), (2**20, 2**24)


def group_into_blocks(
    tensors: Sequence[Tensor], kinds: Sequence[Hashable] | None = None
) -> Iterator[list[int]]:
    """Yield the indices of tensors to stack, or of one that goes alone.

    Only tensors of one kind are stacked, if kinds are given, and none whose kind is None.
    """
    if len(tensors) == 1:
        yield [0]
        return
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.shape, tensor.dtype, tensor.device, kinds[index] if kinds else ()].append(
            index
        )
    for (shape, _, device, kind), indices in alike.items():
        largest, capacity = _CPU_LIMITS if device.type == "cpu" else _DEVICE_LIMITS
        can_stack = len(indices) > 1 and kind is not None and 0 < shape.numel() <= largest
        can_stack = can_stack and all(is_plain(tensors[index]) for index in indices)
        size = capacity // shape.numel() if can_stack else 1
        yield from (indices[start : start + size] for start in range(0, len(indices), size))


def in_slices(tensors: Sequence[Tensor]) -> Iterator[tuple[int, Sequence[Tensor]]]:
    """Yield matching slices of tensors of one shape, each with the index of its first element.

    The slices follow the memory of the first tensor, which is dense, and start where blocks do.
    """
    lead = tensors[0]
    if not (lead.numel() and has_values(lead)):
        return
    capacity = (_CPU_LIMITS if lead.is_cpu else _DEVICE_LIMITS)[1]
    order = sorted(range(lead.ndim), key=lead.stride, reverse=True)
    ordered = [tensor.permute(order).squeeze() for tensor in tensors]
    if all(tensor.is_contiguous() for tensor in ordered):
        ordered = [tensor.view(-1) for tensor in ordered]
    row = lead.numel() // len(ordered[0])
    unit = BLOCK_SIZE // math.gcd(row, BLOCK_SIZE)
    rows = max(capacity // (row * unit), 1) * unit
    for start in range(0, len(ordered[0]), rows):
        yield start * row, [tensor[start : start + rows] for tensor in ordered]


def in_pieces(block: list[LocalParam]) -> list[list[LocalParam]]:
    """Return a large parameter in slices whose temporaries stay small, and on a CPU in cache."""
    rule, param, values, grad, state, offset = block[0]
    is_large = values.numel() > _CPU_LIMITS[1] and values.is_cpu
    # Narrow moments go by the order of memory, so their slices put the dimensions in that order.
    if len(block) > 1 or not (
        "seed" in state or (is_large and is_plain(values) and is_plain(grad))
    ):
        return [block]
    keys, pieces = [key for key in ELEMENT_KEYS if key in state], []
    for first, (*own, own_values, own_grad) in in_slices(
        [*map(state.__getitem__, keys), values, grad]
    ):
        own_state = state | dict(zip(keys, own, strict=True))
        for key in state.keys() & SCALE_KEYS.values():
            own_state[key] = state[key][blocks_of(first, own_values.numel())]
        pieces.append([LocalParam(rule, param, own_values, own_grad, own_state, offset + first)])
    return pieces


def workspace_of_torch_backend(param: Tensor, rule: Rule) -> int:
    """Return about how many bytes of temporaries the update of a parameter takes on a CPU."""
    arrays = {32: 3 if param.itemsize > 2 else 7, 16: 9, 8: 11}[rule.state_bits]
    return arrays * min(param.numel(), _CPU_LIMITS[1]) * max(param.itemsize, 4)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Return a copy with a row for each tensor, or a single tensor as it is."""
    if len(tensors) == 1:
        return tensors[0]
    with without_autocast():  # It refuses to stack the other 16-bit type.
        return torch.stack(list(tensors)).reshape(len(tensors), -1)


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Like ``to``, but a lazily negated float16 view keeps its sign."""
    return tensor if tensor.dtype == dtype else tensor.resolve_neg().to(dtype)
