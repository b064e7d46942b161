"""Intercepting torch's operators below autograd, in the forward and the backward pass."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gradkeel._compat.patches import plain_control_flow
from gradkeel._compat.tensors import is_distributed_type

# These update running statistics without saying so in their schemas.
_UNDECLARED_WRITES = ("running_mean", "running_var")
_SHAPE_USERS = re.compile(r"(empty|zeros|ones|full|rand.*)_like|new_(empty.*|zeros|ones|full)")


class Operator:
    """The properties of an operator that are the same for every call."""

    def __init__(self, function: Any) -> None:
        self.function = function
        # Higher-order operators, such as flex_attention, have neither a schema nor tags.
        schema = function._schema if isinstance(function, OpOverload) else None
        arguments, tags = (schema.arguments, function.tags) if schema else ([], [])
        self.namespace: str = function.namespace
        self.exact_name: str = schema.name.partition("::")[2] if schema else function.name()
        self.name = self.exact_name.strip("_")
        self.argument_names = [argument.name for argument in arguments]
        if self.name.startswith("flex_attention"):
            self.argument_names = ["query", "key", "value"]
        self.defaults = {x.name: x.default_value for x in arguments if x.has_default_value()}
        self.written = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
        self.is_view = bool(schema) and function.is_view
        self.is_pointwise = torch.Tag.pointwise in tags
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_collective = "c10d" in self.namespace or self.name == "shard_dim_alltoall"
        self.uses_shape_only = bool(_SHAPE_USERS.fullmatch(self.name))
        # Views that their schemas do not declare.
        self.only_aliases = self.name == "unsafe_view" or self.name.startswith("unsafe_split")
        self.is_higher_order = schema is None
        self.is_composite = bool(schema) and _is_composite(function)
        self.changes_layout = torch.Tag.inplace_view in tags


def _is_composite(function: OpOverload) -> bool:
    """Whether it has no kernel of its own, and only calls other operators."""
    keys = ("CompositeImplicitAutograd", "CPU", "CUDA", "CompositeExplicitAutograd")
    name = function.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    composite, *own = (torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)
    return composite and not any(own)


_describe = functools.cache(Operator)


class Call:
    """An operator with its arguments, not yet run.

    Attributes:
        is_distributed: Whether it is on DTensors. Running it leads to calls on this rank's shards.
        is_part: Whether it is one of those calls on shards.
    """

    is_distributed = is_part = False

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = _describe(function)
        self.args, self.kwargs = args, kwargs
        self.inputs = tensors_in((args, kwargs))

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name, without those that were left at their defaults."""
        return dict(zip(self.operator.argument_names, self.args, strict=False)) | self.kwargs

    @functools.cached_property
    def written(self) -> list[Tensor]:
        """The arguments that it changes in place."""
        names = self.operator.written
        if "running_mean" in self.operator.argument_names and self.arguments.get("training", True):
            names = [*names, *(name for name in _UNDECLARED_WRITES if name not in names)]
        return tensors_in([self.arguments.get(name) for name in names]) if names else []

    @property
    def is_random(self) -> bool:
        """Fused attention is tagged as random even without dropout."""
        is_attention = "dropout_p" in self.operator.argument_names
        return self.operator.is_random and (
            not is_attention or bool(self.arguments.get("dropout_p"))
        )

    def results(self, returned: object) -> list[Tensor]:
        """Return the tensors that it gave or wrote, each once."""
        return list({id(x): x for x in tensors_in(returned) + self.written}.values())

    def run(self) -> Any:
        return self.operator.function(*self.args, **self.kwargs)

    def replacing(self, replace: Callable[[Tensor], Tensor]) -> Call:
        """Return the same call on other tensors."""
        args, kwargs = map_tensors(replace, (self.args, self.kwargs))
        call = Call(self.operator.function, args, kwargs)
        call.is_part = self.is_part
        return call


def operator_name(op: Any) -> str:
    """Return "namespace::name" for an operator in any of the forms that torch has for one."""
    op = getattr(op, "_opoverload", op)
    name = op._schema.name if isinstance(op, OpOverload) else getattr(op, "_qualified_op_name", op)
    if isinstance(op, HigherOrderOperator):
        return f"{op.namespace}::{op.name()}"
    if isinstance(name, str):
        namespace, _, own = name.replace("::", ".").rpartition(".")
        if own and hasattr(getattr(torch.ops, namespace or "aten"), own):
            return f"{namespace or 'aten'}::{own}"
    raise ValueError(
        f"PyTorch has no operator {op!r}. Pass one such as 'aten::mm' or torch.ops.aten.mm"
    )


def _is_wrapper(kind: type[Tensor]) -> bool:
    """Whether a tensor subclass has its own ``__torch_dispatch__``, FakeTensor aside.

    A subclass without one, such as Parameter, can also appear in ``types``, as it does for
    ``.data``.
    """
    return kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


class _Interceptor(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(_is_wrapper, types)):
            return NotImplemented  # A wrapper subclass then calls again with what it wraps.
        call = Call(func, args, kwargs or {})
        # Autograd normally decomposes composite operators, but it does not run in inference_mode.
        if call.operator.is_composite and not any(tensor.is_nested for tensor in call.inputs):
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **call.kwargs)
        return self._handle(call)


class _DistributedCall(Call):
    is_distributed = True

    def __init__(self, mode: _TwoLevelInterceptor, *call: Any) -> None:
        super().__init__(*call)
        self._mode = mode

    def run(self) -> Any:
        self._mode.is_inside = True
        try:
            with self._mode:
                return super().run()
        finally:
            self._mode.is_inside = False


class _TwoLevelInterceptor(_Interceptor):
    """Intercepts each call on DTensors, and also the calls on local shards that it leads to.

    Autograd records only the DTensor calls, and only the calls on shards have values.
    """

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__(self._handle_local)
        self._handle_either, self.is_inside = handle, False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not self.is_inside and any(map(is_distributed_type, types)):
            return self._handle_either(_DistributedCall(self, func, args, kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _handle_local(self, call: Call) -> Any:
        # DTensor finds the shape of a result by running the operator on fake tensors.
        if self.is_inside and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return call.run()
        call.is_part = self.is_inside
        return self._handle_either(call)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), optimized_execution(False):
        yield


@contextlib.contextmanager
def intercepting(handle: Callable[[Call], Any], *, distributed: bool = False) -> Iterator[None]:
    """Have ``handle`` run each operator that this thread calls, with compiled code run eagerly.

    With ``distributed``, it gets each call on DTensors too, and the calls on shards inside that.
    """
    with (
        eagerly(),
        plain_control_flow(),
        # The stack and autograd's numbering of nodes belong to one thread.
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
        _TwoLevelInterceptor(handle) if distributed else _Interceptor(handle),
    ):
        yield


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


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep the block's operators out of any trace, and real under a fake mode."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
