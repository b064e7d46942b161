"""Intercepting torch's operators below autograd, in the forward and the backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# These update running statistics without saying so in their schemas.
_UNDECLARED_WRITES = ("running_mean", "running_var")


class Operator:
    """What holds for every call of one operator."""

    def __init__(self, function: Any) -> None:
        self.function = function
        # Higher-order operators, such as torch.cond, have neither a schema nor tags.
        schema = function._schema if isinstance(function, OpOverload) else None
        arguments, tags = (schema.arguments, function.tags) if schema else ([], [])
        self.namespace: str = function.namespace
        self.exact_name: str = schema.name.partition("::")[2] if schema else function.name()
        self.name = self.exact_name.strip("_")
        self.argument_names = [argument.name for argument in arguments]
        self.written = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
        self.is_view = bool(schema) and function.is_view
        self.is_pointwise = torch.Tag.pointwise in tags
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_collective = "c10d" in self.namespace
        self.changes_layout = torch.Tag.inplace_view in tags


_describe = functools.cache(Operator)


class Call:
    """An operator with its arguments, not yet run."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = _describe(function)
        self.args, self.kwargs = args, kwargs
        self.inputs = tensors_in((args, kwargs))

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """By name, without those that were left at their defaults."""
        return dict(zip(self.operator.argument_names, self.args, strict=False)) | self.kwargs

    @functools.cached_property
    def written(self) -> list[Tensor]:
        """The arguments that it changes in place."""
        names = self.operator.written
        if "running_mean" in self.operator.argument_names and self.arguments.get("training", True):
            names = [*names, *(name for name in _UNDECLARED_WRITES if name not in names)]
        return tensors_in([self.arguments.get(name) for name in names]) if names else []

    def run(self) -> Any:
        return self.operator.function(*self.args, **self.kwargs)

    def replacing(self, replace: Callable[[Tensor], Tensor]) -> Call:
        """Return the same call on other tensors."""
        args, kwargs = map_tensors(replace, (self.args, self.kwargs))
        return Call(self.operator.function, args, kwargs)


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


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map_only(Tensor, function, value)


class _Interceptor(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # A wrapper subclass then calls again with what it wraps.
        return self._handle(Call(func, args, kwargs or {}))


@contextlib.contextmanager
def intercepting(handle: Callable[[Call], Any]) -> Iterator[None]:
    """Have ``handle`` run each operator that this thread calls, with compiled code run eagerly."""
    with (
        torch.compiler.set_stance("force_eager"),
        optimized_execution(False),
        # The stack and autograd's numbering of nodes belong to one thread.
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
        _Interceptor(handle),
    ):
        yield
