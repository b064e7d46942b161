"""The tensors inside lists, dicts and other objects."""

from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples, dicts and model outputs."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) in (tuple, list, dict):  # The usual cases, many times faster than a pytree.
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    if value is None or isinstance(value, int | float):
        return []
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def reachable_tensors(value: Any) -> list[Tensor]:
    """Return, in order, the tensors in any containers and objects, but not those in modules."""
    found, pending, seen = [], [value], {}
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, Mapping):
            pending += list(item.values())[::-1]
        elif isinstance(item, list | tuple):
            pending += item[::-1]
        elif not isinstance(item, nn.Module | type | ModuleType | FunctionType):
            slots = [
                getattr(item, name, None) for name in getattr(item, "__dataclass_fields__", ())
            ]
            pending += [*slots, *getattr(item, "__dict__", {}).values()][::-1]
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map_only(Tensor, function, value)
