"""FLOPs of the operators that multiply matrices, at two for each multiply-add.

A fused backward operator counts only the gradients that something needs, as an unfused one would.
Each formula takes the arguments by name and the first result, and returns the FLOPs in products
and the others.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradkeel._compat.packed_weights import PackedWeights
from gradkeel._tracing import stored_count

Arguments = dict[str, Any]
Formula = Callable[[Arguments, Any], tuple[int, int] | None]

# Scaling and softmax, for each score.
_SCORE_FLOPS = 6
# The gates' sums and activations and the new states, for each unit and gate.
_GATE_FLOPS = 4


def _tensors(args: Arguments) -> list[Tensor]:
    return [value for value in args.values() if isinstance(value, Tensor)]


def _multiply(left: Tensor, right: Tensor, result: Tensor) -> int:
    dense = 2 * result.numel() * left.size(-1)
    for operand in (left, right):
        if not operand.is_nested and operand.numel():
            dense = dense * stored_count(operand) // operand.numel()
    return dense


def _product(args: Arguments, result: Tensor) -> tuple[int, int]:
    left, *rest = _tensors(args)
    has_bias = args.get("bias") is not None
    return _multiply(left, rest[0] if rest else left, result), result.numel() if has_bias else 0


def _added_product(args: Arguments, result: Tensor) -> tuple[int, int]:
    _, left, right = _tensors(args)[:3]
    batches = len(left) if left.dim() == 3 and result.dim() == 2 else 1
    return batches * _multiply(left, right, result), result.numel()


def _grouped_product(args: Arguments, result: Tensor) -> tuple[int, int]:
    left, right = _tensors(args)[:2]
    # With two matrices, the groups share out the inner dimension.
    groups = len(result) if left.dim() == right.dim() == 2 else 1
    return 2 * result.numel() * left.size(-1) // max(groups, 1), 0


def _trilinear(args: Arguments, _: Tensor) -> tuple[int, int]:
    """Two products in turn. Each operand lacks the dimensions in its ``expand`` list."""
    rank = args["i1"].dim() + len(args["expand1"])
    sizes: dict[int, int] = {}
    dims = []
    for number in "123":
        own = [dim for dim in range(rank) if dim not in args[f"expand{number}"]]
        sizes |= dict(zip(own, args[f"i{number}"].shape, strict=True))
        dims.append(set(own))
    first, summed = dims[0] | dims[1], set(args["sumdim"])
    second = (first - (summed - dims[2])) | dims[2]
    return sum(2 * math.prod(sizes[dim] for dim in step) for step in (first, second)), 0


def _convolved(args: Arguments, output: Tensor, is_transposed: bool) -> int:
    # A weight's first dimension is the channels of the output, or if transposed of the input.
    side: Tensor = _tensors(args)["grad_output" in args] if is_transposed else output
    return 2 * side.numel() * math.prod(args["weight"].shape[1:])


def _convolution(args: Arguments, result: Tensor, transposed: bool = False) -> tuple[int, int]:
    products = _convolved(args, result, args.get("transposed", transposed))
    return products, result.numel() * (args.get("bias") is not None)


def _convolution_backward(args: Arguments, _: object) -> tuple[int, int]:
    grad, (for_input, for_weight, for_bias) = args["grad_output"], args["output_mask"]
    products = _convolved(args, grad, args.get("transposed", False))
    return products * (for_input + for_weight), grad.numel() * for_bias


def _scores(args: Arguments, seq_dim: int) -> int | None:
    query, key = args["query"], args["key"]
    is_packed = any(args.get(name) is not None for name in ("cum_seq_q", "cu_seqlens_q"))
    if query.is_nested or (is_packed and seq_dim == 1):
        return None  # The sequence lengths are tensor values, which the shapes do not show.
    return int(math.prod(query.shape[:-1]) * key.shape[seq_dim])


def _attention(args: Arguments, _: object, seq_dim: int = -2) -> tuple[int, int] | None:
    if (scores := _scores(args, seq_dim)) is None:
        return None
    return 2 * scores * (args["query"].size(-1) + args["value"].size(-1)), _SCORE_FLOPS * scores


def _attention_grad(args: Arguments, _: object, seq_dim: int = -2) -> tuple[int, int] | None:
    if (scores := _scores(args, seq_dim)) is None:
        return None
    query, key, value = (args[name].requires_grad for name in ("query", "key", "value"))
    # Each gradient that is needed takes one product, and so does that of the scores.
    widths = args["query"].size(-1) * (query + key)
    widths += args["value"].size(-1) * (value + (query or key))
    return 2 * scores * widths, _SCORE_FLOPS * scores


def _lengths(sequences: Tensor) -> list[int]:
    if sequences.is_nested:
        return [len(sequence) for sequence in sequences.unbind()]
    return [sequences.size(-2)] * math.prod(sequences.shape[:-2])


def _multi_head(queries: Tensor, keys: Tensor, width: int, heads: int) -> tuple[int, int]:
    pairs = list(zip(_lengths(queries), _lengths(keys), strict=True))
    projected, scores = 2 * sum(map(sum, pairs)), sum(map(math.prod, pairs))
    products = 2 * projected * width**2 + 4 * scores * width
    return products, projected * width + _SCORE_FLOPS * heads * scores


def _encoder_layer(args: Arguments, _: object) -> tuple[int, int]:
    source, width, hidden = args["src"], args["embed_dim"], len(args["ffn_weight_1"])
    products, others = _multi_head(source, source, width, args["num_heads"])
    tokens = sum(_lengths(source))
    # Per feature: two layer norms of 7 FLOPs, two residuals and a bias. Per hidden unit: a bias and
    # an activation.
    return products + 4 * tokens * width * hidden, others + tokens * (17 * width + 2 * hidden)


def _tokens(sequences: Tensor) -> int:
    return math.prod(sequences.shape[:-1])


def _rnn_layer(args: Arguments, _: object) -> tuple[int, int]:
    inputs, from_input, from_state = _tensors(args)[:3]
    products = 2 * _tokens(inputs) * (from_input.numel() + from_state.numel())
    return products, _GATE_FLOPS * _tokens(inputs) * len(from_input)


def _rnn_layer_backward(args: Arguments, _: object) -> tuple[int, int]:
    (inputs, from_input, from_state), state = _tensors(args)[:3], args["hx_"]
    tokens = _tokens(inputs)
    state_tokens = tokens if state.requires_grad else tokens - _tokens(state)
    products = from_input.numel() * tokens * (inputs.requires_grad + from_input.requires_grad)
    products += from_state.numel() * (state_tokens + tokens * from_state.requires_grad)
    return 2 * products, 2 * _GATE_FLOPS * tokens * len(from_input)


def _whole_rnn(args: Arguments, _: object) -> tuple[int, int]:
    matrices, tokens = [x for x in args["weight"] if x.dim() == 2], _tokens(args["input"])
    gates = sum(len(matrix) for matrix in args["weight"][:: args["weight_stride0"]])
    return 2 * tokens * sum(map(torch.numel, matrices)), _GATE_FLOPS * tokens * gates


def _whole_rnn_backward(args: Arguments, result: object) -> tuple[int, int]:
    (forward, others), stride = _whole_rnn(args, result), args["weight_stride0"]
    for_input, for_state, _, for_weights = args["output_mask"]
    first_layer = args["weight"][: stride * (1 + args["bidirectional"]) : stride]
    unneeded = 0 if for_input else _tokens(args["input"]) * sum(map(torch.numel, first_layer))
    if not for_state:
        unneeded += args["hx"].size(1) * sum(map(torch.numel, args["weight"][1::stride]))
    return forward * (1 + for_weights) - 2 * unneeded, 2 * others


def packed_product(
    op: str, first: Tensor, result: Tensor, packed: list[PackedWeights]
) -> tuple[int, int]:
    """As the other formulas, for a layer whose weights are packed. ``first`` is its input."""
    has_bias = bool(packed[0].biases)
    if "conv" in op:
        side = first if "transpose" in op else result
        return 2 * side.numel() * math.prod(
            packed[0].shapes[0][1:]
        ), result.numel() if has_bias else 0
    products = 2 * _tokens(first) * sum(x.weights for x in packed)
    if "linear" in op:
        return products, result.numel() if has_bias else 0
    # A recurrent layer has two weights, each with a row for every gate and unit.
    gates = sum(shape[0] for x in packed for shape in x.shapes) // 2
    return products, _GATE_FLOPS * _tokens(first) * gates


_NAMED: dict[str, Formula] = {
    "mm bmm mv dot vdot matmul linear mkldnn_linear int_mm scaled_mm scaled_mm_v2 euclidean_dist "
    "weight_int8pack_mm weight_int4pack_mm weight_int4pack_mm_for_cpu "
    "sparse_sparse_matmul": _product,
    "addmm addmv addbmm baddbmm addmm_activation sparse_addmm": _added_product,
    "grouped_mm scaled_grouped_mm scaled_grouped_mm_v2": _grouped_product,
    "addr": lambda _, result: (2 * result.numel(), 0),
    "trilinear": _trilinear,
    "convolution convolution_overrideable mkldnn_convolution cudnn_convolution miopen_convolution "
    "slow_conv2d_forward slow_conv3d_forward cudnn_convolution_relu": _convolution,
    "cudnn_convolution_transpose": partial(_convolution, transposed=True),
    "slow_conv_transpose2d slow_conv_transpose3d": partial(_convolution, transposed=True),
    "convolution_backward convolution_backward_overrideable": _convolution_backward,
    "conv_tbc": lambda args, result: (2 * _tokens(result) * args["weight"].numel(), result.numel()),
    "native_multi_head_attention": lambda args, _: _multi_head(
        args["query"], args["key"], args["embed_dim"], args["num_head"]
    ),
    "transformer_encoder_layer_fwd": _encoder_layer,
    # In these operators, the sequence dimension comes before the heads.
    "flash_attention_forward efficient_attention_forward": partial(_attention, seq_dim=1),
    "flash_attention_backward efficient_attention_backward": partial(_attention_grad, seq_dim=1),
    "mkldnn_rnn_layer": _rnn_layer,
    "mkldnn_rnn_layer_backward": _rnn_layer_backward,
    "cudnn_rnn miopen_rnn": _whole_rnn,
    "cudnn_rnn_backward miopen_rnn_backward": _whole_rnn_backward,
}
_FORMULAS = {name: formula for names, formula in _NAMED.items() for name in names.split()}


def product_formula(op: str) -> Formula | None:
    if op.startswith(("scaled_dot_product", "flex_attention")):
        return _attention_grad if op.endswith("backward") else _attention
    return _FORMULAS.get(op)
