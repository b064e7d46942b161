"""Arguments that are not tensor inputs, but that some cases vary too.

These are indices in a list, a tuple or an array, and Python floats. Each is held as a tensor.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16)
_CONVERTERS: dict[type, tuple[Callable[[Tensor], Any], str]] = {
    list: (Tensor.tolist, "{}.tolist()"),
    tuple: (lambda x: tuple(x.tolist()), "tuple({}.tolist())"),
    np.ndarray: (Tensor.numpy, "{}.numpy()"),
    float: (Tensor.item, "{}.item()"),
    Tensor: (lambda x: x, "{}"),
}


def may_be_indices(tensor: Tensor) -> bool:
    return tensor.dtype in _INDEX_DTYPES and tensor.layout == torch.strided and tensor.numel() > 1


def map_constants(replace: Callable[[Any, Tensor], Any], value: Any, *, is_bound: bool) -> Any:
    """Replace each constant in an argument, given the constant and a tensor with its values.

    Index tensors count only if the argument ``is_bound`` to the function, as by ``partial``.
    """
    if (tensor := _as_tensor(value, is_bound)) is not None:
        return replace(value, tensor)
    if type(value) in (list, tuple):
        return type(value)(map_constants(replace, x, is_bound=is_bound) for x in value)
    if type(value) is dict:
        return {key: map_constants(replace, x, is_bound=is_bound) for key, x in value.items()}
    return value


def constants_in(value: Any, is_bound: bool) -> list[Tensor]:
    found: list[Tensor] = []
    map_constants(lambda _, tensor: found.append(tensor), value, is_bound=is_bound)
    return found


def converted_like(constant: Any, tensor: Tensor | str) -> Any:
    """Return a tensor's values in the constant's type. For a tensor's code, return code."""
    convert, code = _CONVERTERS[type(constant)]
    return type(tensor)(code.format(tensor)) if isinstance(tensor, str) else convert(tensor)


def _as_tensor(value: Any, is_bound: bool) -> Tensor | None:
    kind = type(value)
    if kind is float:
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if kind is Tensor:
        return value if is_bound and may_be_indices(value) else None
    is_array = kind is np.ndarray and value.dtype.kind == "i"
    if not (is_array or (kind in (list, tuple) and _holds_integers(value))):
        return None
    try:
        tensor = torch.from_numpy(np.array(value))
    except (ValueError, TypeError):  # Its rows differ in length, or a number is too large.
        return None
    return tensor if may_be_indices(tensor) else None


def _holds_integers(items: Any) -> bool:
    return all(type(x) is int or (type(x) is list and _holds_integers(x)) for x in items)
