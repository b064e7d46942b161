"""Small tensors of one shape are stacked, so that each operation serves many of them.

Foreach operations would not do: torch batches none whose factor differs between tensors.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from gradkeel._backends.protocol import LocalParam
from gradkeel._backends.state import ELEMENT_KEYS
from gradkeel._compat.tensors import is_plain, without_autocast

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


def in_pieces(block: list[LocalParam]) -> list[list[LocalParam]]:
    """Return a large parameter on the CPU in slices whose temporaries stay in cache."""
    rule, param, values, grad, state = block[0]
    capacity = _CPU_LIMITS[1]
    if values.numel() <= capacity or not (values.is_cpu and is_plain(values) and is_plain(grad)):
        return [block]
    rows, keys = max(len(values) * capacity // values.numel(), 1), state.keys() & ELEMENT_KEYS
    slices = zip(
        *(x.split(rows) for x in (values, grad, *map(state.__getitem__, keys))), strict=True
    )
    return [
        [LocalParam(rule, param, own_values, own_grad, dict(zip(keys, own_state, strict=True)))]
        for own_values, own_grad, *own_state in slices
    ]


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Return a copy with a row for each tensor, or a single tensor as it is."""
    if len(tensors) == 1:
        return tensors[0]
    with without_autocast():  # It refuses to stack the other 16-bit type.
        return torch.stack(list(tensors)).reshape(len(tensors), -1)


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As ``to``, which from float16 loses the sign of a lazily negated view."""
    return tensor if tensor.dtype == dtype else tensor.resolve_neg().to(dtype)
