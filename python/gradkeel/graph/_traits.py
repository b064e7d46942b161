"""What the analyses need to know of an operation, beyond its type and its costs."""

import torch
from torch import Tensor

from gradkeel._backends.tensors import same_order
from gradkeel._tracing.calls import Call
from gradkeel._tracing.sites import Site, is_differentiated

# They return a number, or a tensor whose shape depends on values, so the host must wait.
_HOST_READS = ("local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "unique2")


def traits_of(call: Call, site: Site, results: list[Tensor], kind: str, reads: bool) -> set[str]:
    operator, name = call.operator, call.operator.name
    is_elementwise = operator.is_pointwise or (kind == "activation" and "softmax" not in name)
    traits = {
        "view": (operator.is_view and reads) or operator.only_aliases or operator.changes_layout,
        "pointwise": is_elementwise and name != "clone" and bool(results),
        "in_place": bool(call.written),
        "random": call.is_random,
        "host_read": name in _HOST_READS,
        # What it does may not all be in its results.
        "effect": not results or operator.namespace != "aten",
        "differentiated": is_differentiated(call),
        "training": kind == "normalization"
        and bool(call.written or call.arguments.get("training")),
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
