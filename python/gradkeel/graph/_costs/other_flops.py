"""FLOPs of everything but matrix products. docs/graph.md lists the formulas."""

import math
import re

from torch import Tensor

from gradkeel._tracing import Call, stored_count
from gradkeel.graph._costs.op_types import family_of

# For each element of the first argument. The backward operator takes twice as many.
FOR_EACH_INPUT = {
    **dict.fromkeys(("softmax", "safe_softmax", "masked_softmax", "log_softmax"), 5),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean", "logsumexp", "logcumsumexp"), 4),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"), 3),
    **dict.fromkeys(("multi_margin_loss", "weight_norm_interface", "renorm", "dist"), 3),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), 7),
    **dict.fromkeys(("linalg_vector_norm", "norm", "native_dropout", "aminmax"), 2),
    **dict.fromkeys(("glu", "col2im"), 1),
    "fused_rms_norm": 4,
}
# Multiples of n^3, for each square matrix.
_CUBIC = {
    **dict.fromkeys(("linalg_cholesky_ex", "cholesky"), 1 / 3),
    **dict.fromkeys(("linalg_lu_factor_ex", "linalg_det", "linalg_slogdet"), 2 / 3),
    "linalg_inv_ex": 2,
}
_ELEMENTWISE = re.compile(
    r"floor_divide|masked_fill|polar|arange|(lin|log)space|bernoulli|rand.*|normal|uniform"
    r"|exponential|.*quantize.*"
)
_INTERPOLATION = re.compile(r"upsample_(linear1d|bilinear2d|trilinear3d|bicubic2d)")
_NEIGHBOURS = {"linear1d": 2, "bilinear2d": 4, "trilinear3d": 8, "bicubic2d": 16}


def other_flops(call: Call, kind: str, result: Tensor | None) -> int | None:
    """Return the FLOPs of one of torch's operators, or None if there is no formula for it."""
    op, args = call.operator.name, call.arguments
    family, is_backward = family_of(op), "_backward" in op
    first = stored_count(call.inputs[0]) if call.inputs else 0
    size = 0 if result is None else stored_count(result)

    if family in FOR_EACH_INPUT:
        whole = args["self"].numel() if "self" in args else first
        return FOR_EACH_INPUT[family] * whole * (1 + is_backward)
    if kind == "shape":
        return args["values"].numel() if args.get("accumulate") else 0
    if kind == "control_flow":
        return first if op in ("equal", "allclose") else 0
    if kind == "normalization" and "input" in args:
        has_statistics = "running_mean" not in args or args.get("training", args.get("train"))
        affine = sum(args.get(name) is not None for name in ("weight", "bias"))
        each = (5 if has_statistics else 2) + affine
        return int(each * args["input"].numel() * (1 + is_backward))
    if kind == "pooling":
        return _pooling(call, size, is_backward)
    if kind == "embedding":
        if "bag" in op and not is_backward:
            return int(args["indices"].numel() * args["weight"].size(-1))
        return first if is_backward else 0
    if kind == "reduction":
        return _reduction(call, family, size, is_backward)
    if family in ("nll_loss", "nll_loss2d"):
        return int(args["target"].numel())
    if family in ("index_add", "index_reduce", "scatter_add", "scatter_reduce"):
        return int(args["source" if "source" in args else "index"].numel())
    if call.operator.is_pointwise or kind == "activation" or _ELEMENTWISE.fullmatch(family):
        return size
    if match := _INTERPOLATION.fullmatch(family):
        return 2 * _NEIGHBOURS[match[1]] * (first if is_backward else size)
    if family in ("grid_sampler_2d", "grid_sampler_3d"):
        return (8 if family.endswith("2d") else 16) * (2 * first if is_backward else size)
    if op in ("fft_c2c", "fft_r2c", "fft_c2r") and result is not None:
        whole = result if op == "fft_c2r" else call.inputs[0]
        length = max(math.prod(whole.size(dim) for dim in args["dim"]), 1)
        return round((5 if op == "fft_c2c" else 2.5) * whole.numel() * math.log2(length))
    if op in _CUBIC and call.inputs[0].size(-1) == call.inputs[0].size(-2):
        return round(_CUBIC[op] * first * call.inputs[0].size(-1))
    return None


def _pooling(call: Call, size: int, is_backward: bool) -> int:
    first, op = call.inputs[0].numel(), call.operator.name
    if "unpool" in op or (is_backward and "max" in op):
        return first
    if not (kernel := call.arguments.get("kernel_size")):  # Adaptive windows tile the input.
        return max(first, size)
    dims = 3 if "3d" in op else 1 if "1d" in op else 2
    window: int = math.prod(kernel) if len(kernel) > 1 else kernel[0] ** dims
    return window * (first if is_backward else size)


def _reduction(call: Call, family: str, size: int, is_backward: bool) -> int:
    first = call.inputs[0]
    if family in ("cdist", "pdist"):
        pairs = first.numel() if is_backward else size
        return 3 * pairs * call.inputs[is_backward].size(-1) * (1 + is_backward)
    if family == "sort" or family.startswith("unique"):
        is_along_dim = family == "sort" and first.dim()
        length = first.size(call.arguments.get("dim", -1)) if is_along_dim else first.numel()
        return first.numel() * math.ceil(math.log2(max(length, 1)))
    return stored_count(first)
