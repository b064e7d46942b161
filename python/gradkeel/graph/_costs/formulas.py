"""An operation's type, FLOPs and memory traffic, and the formulas that users add."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gradkeel._arguments import check_choice
from gradkeel._compat.packed_weights import PackedWeights
from gradkeel._compat.profiling import registered_flop_formula
from gradkeel._tracing import Call, operator_name, stored_values, tensors_in
from gradkeel.graph._costs.matmul_flops import packed_product, product_formula
from gradkeel.graph._costs.op_types import type_of
from gradkeel.graph._costs.other_flops import other_flops
from gradkeel.graph._nodes import PRODUCT_TYPES, TYPES

_TORCH_NAMESPACES = ("aten", "higher_order", "quantized", "prims")
# These read about as much of their first argument as they return.
_GATHERS = ("embedding", "index", "index_select", "gather", "take")

_registered: dict[str, tuple[Callable[..., Any], str | None]] = {}


class Cost(NamedTuple):
    type: str
    flops: int | None
    matmul_flops: int | None


def register_formula(
    op: Any, formula: Callable[..., int] | None, *, type: str | None = None
) -> None:
    """Register a function that counts an operator's FLOPs in all later captures.

    The formula replaces any built-in formula for the operator.

    Args:
        op: The operator, such as ``torch.ops.aten.linalg_svd``, ``"mylib::conv"``, or a function
            decorated with ``torch.library.custom_op``.
        formula: A function that takes the same arguments as the operator, and returns the number of
            FLOPs. It should use only the shapes of tensors, since fake tensors have no values. Pass
            None to remove a registered formula.
        type: The ``type`` to give the operator's nodes. With ``"matmul"``, ``"convolution"`` or
            ``"attention"``, the FLOPs also count in ``flops.matmul``.
    """
    name = operator_name(op)
    if type is not None:
        check_choice("type", type, TYPES)
    if formula is None:
        _registered.pop(name, None)
    elif callable(formula):
        _registered[name] = formula, type
    else:
        raise TypeError(f"formula must be a function of the operator's arguments; got {formula!r}")


def cost_of(call: Call, result: object, packed: list[PackedWeights]) -> Cost:
    operator = call.operator
    is_own = operator.namespace in _TORCH_NAMESPACES
    kind = type_of(operator.name, operator.is_pointwise) if is_own else "custom"
    name = f"{operator.namespace}::{operator.exact_name}"
    if name in _registered:
        formula, stated = _registered[name]
        return _formula_cost(name, stated or kind, formula(*call.args, **call.kwargs))
    if operator.is_view or operator.changes_layout:
        return Cost("shape", 0, 0)
    if not is_own:
        if counter := registered_flop_formula(operator.function):
            return _formula_cost(name, "matmul", counter(*call.args, **call.kwargs, out_val=result))
        return Cost("custom", 0, 0) if operator.is_collective else Cost("custom", None, None)

    first = next(iter(tensors_in(result) + call.written), None)
    if packed and first is not None:
        return _of_packed(call, kind, first, packed)
    if product := product_formula(operator.name):
        counted = product(call.arguments, first)
        return Cost(kind, sum(counted), counted[0]) if counted else Cost(kind, None, None)
    if kind in PRODUCT_TYPES or operator.is_higher_order:
        return Cost(kind, None, None)
    flops = other_flops(call, kind, first)
    return Cost(kind, flops, None if flops is None else 0)


def traffic_of(call: Call, results: list[Tensor], packed: list[PackedWeights]) -> int:
    """Return the bytes read and written, if each operand is touched once."""
    operator = call.operator
    is_alias = operator.is_view or operator.changes_layout or operator.only_aliases
    if is_alias or "empty" in operator.name:
        return 0
    written, inputs = sum(map(distinct_bytes, results)), call.inputs
    if operator.name in _GATHERS:
        return 2 * written + sum(map(distinct_bytes, inputs[1:]))
    if packed and "embedding" in operator.name:  # Only the rows that are looked up are read.
        written += call.inputs[0].numel() * packed[0].bytes // max(packed[0].shapes[0][0], 1)
    else:
        written += sum(x.bytes for x in packed)
    if operator.uses_shape_only or operator.name in ("copy", "fill", "zero"):
        inputs = inputs[1:]
    return written + sum(map(distinct_bytes, {id(x): x for x in inputs}.values()))


def distinct_bytes(tensor: Tensor) -> int:
    """Return the size of a tensor's elements, without the repeats of an expanded one."""
    values = stored_values(tensor)
    if values is None or values.is_nested:
        return tensor.numel() * tensor.itemsize
    count = values.numel()
    for size, stride in zip(values.shape, values.stride(), strict=True):
        count //= size if size and not stride else 1
    return count * values.itemsize


def _of_packed(call: Call, kind: str, result: Tensor, packed: list[PackedWeights]) -> Cost:
    if not call.inputs or kind not in ("matmul", "convolution", "embedding"):
        return Cost(kind, None, None)
    if kind == "embedding":
        is_bag = "bag" in call.operator.name
        return Cost(kind, call.inputs[0].numel() * result.size(-1) if is_bag else 0, 0)
    products, others = packed_product(call.operator.name, call.inputs[0], result, packed)
    return Cost(kind, products + others, products)


def _formula_cost(name: str, kind: str, flops: object) -> Cost:
    if not (isinstance(flops, numbers.Real) and 0 <= float(flops) < float("inf")):
        raise ValueError(f"the formula for {name} must return a number, 0 or more; got {flops!r}")
    count = flops if isinstance(flops, int) else round(float(flops))
    return Cost(kind, count, count if kind in PRODUCT_TYPES else 0)
