"""What the analyses need to know of an operation, beyond its type and its costs."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkeel._compat.packed_weights import packed_in
from gradkeel._tensors import same_order
from gradkeel._tracing import Call, Site, is_differentiated

# They return a number, or a tensor whose shape depends on values, so the host must wait.
_HOST_READS = ("local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "unique2")


def traits_of(call: Call, site: Site, results: list[Tensor], kind: str, reads: bool) -> set[str]:
    operator, name = call.operator, call.operator.name
    is_elementwise = operator.is_pointwise or (kind == "activation" and "softmax" not in name)
    has_mask = name == "index" and any(index.dtype == torch.bool for index in call.inputs[1:])
    traits = {
        "view": (operator.is_view and reads) or operator.only_aliases or operator.changes_layout,
        "pointwise": is_elementwise and name != "clone" and bool(results),
        "in_place": bool(call.written),
        "random": call.is_random,
        "host_read": name in _HOST_READS or has_mask,
        # The operator may have side effects.
        "effect": not results or operator.namespace != "aten",
        "differentiated": is_differentiated(call),
        "training": kind == "normalization" and (call.written or call.arguments.get("training")),
        "narrow_operands": kind in ("matmul", "convolution") and _has_narrow_operands(call),
        "recomputed": site.is_recomputed,
        "in_layer": site.in_layer,
    }
    if name in ("clone", "to_copy"):
        source, copy = call.inputs[0], results[0]
        is_dense = source.layout == copy.layout == torch.strided and not source.is_nested
        traits["same_layout"] = is_dense and same_order(source, copy)
        traits["transfer"] = source.device != copy.device
        traits["host_read"] = copy.is_cpu and not source.is_cpu
    return {trait for trait, holds in traits.items() if holds}


def _has_narrow_operands(call: Call) -> bool:
    """Quantized and float8 products may return float32, but do not take it."""
    matrices = (x for x in call.inputs if x.dim() > 1)
    return bool(packed_in(call.args)) or any(x.itemsize < 4 for x in matrices)


class DynamicScalars:
    """Python numbers that may differ at the next call: arguments, and values read from tensors.

    Python's arithmetic cannot be followed, so this errs towards "may differ".
    """

    def __init__(self) -> None:
        self._numbers: set[float] = set()
        self.has_unknown = False  # Whether values were read as a list or an array.
        self._random_state = _host_random_state()

    def add(self, values: Iterable[Any]) -> None:
        self._numbers.update(x for x in values if type(x) in (int, float))

    def may_be_in(self, call: Call) -> bool:
        """Whether one of them may be among a call's arguments."""
        has_any = self.has_unknown or bool(self._numbers)
        if call.operator.name == "lift_fresh":
            return has_any or _host_random_state() != self._random_state
        return has_any and any(
            x in self._numbers or not float(x).is_integer()
            for x in (*call.args, *call.kwargs.values())
            if type(x) in (int, float) and abs(x) != float("inf")
        )


def _host_random_state() -> object:
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
