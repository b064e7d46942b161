"""The scratch memory that a kernel allocates, and frees before it returns.

The dispatcher does not see this memory, and fake tensors run no kernel, so formulas estimate it.
The formulas for fused kernels follow what torch's CPU kernels and oneDNN ask the allocator for.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradkeel._compat.profiling import LstmBuffers, uses_onednn_convolution
from gradkeel._tensors import overlaps_itself
from gradkeel._tracing import Call


def workspace_of(call: Call, results: list[Tensor]) -> list[int]:
    """Return the sizes of the buffers that are alive, beside the results, at the kernel's peak."""
    formula = _FORMULAS.get(call.operator.name)
    if not formula or any(x.layout != torch.strided or x.is_nested for x in call.inputs):
        return []
    is_known = formula is _product or all(tensor.is_cpu for tensor in call.inputs)
    return [size for size in formula(call, results) if size > 0] if is_known else []


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _product(call: Call, _: list[Tensor]) -> list[int]:
    """BLAS cannot read an expanded matrix, such as the gradient of a sum."""
    return [_bytes(matrix) for matrix in call.inputs[-2:] if overlaps_itself(matrix)]


def _convolution(call: Call, results: list[Tensor]) -> list[int]:
    image, weight = call.arguments["input"], call.arguments["weight"]
    is_backward = "grad_output" in call.arguments
    output = call.arguments["grad_output"] if is_backward else results[0]
    is_channels_last = any(
        x.ndim == 4 and not x.is_contiguous() and x.stride(1) == 1 for x in (image, weight)
    )
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    operands = (image, weight, output) if is_backward else (image, weight)
    copies = [_bytes(x) for x in operands if not x.is_contiguous(memory_format=layout)]
    if not uses_onednn_convolution(call.arguments):
        # The native kernel lays out each window as a column, unless it is a single pixel.
        is_plain = math.prod(weight.shape[2:]) == 1 and image.shape[2:] == output.shape[2:]
        pixels = image if call.arguments["transposed"] else output
        columns = _bytes(pixels) // max(pixels.size(1), 1) * math.prod(weight.shape[1:])
        return copies if is_plain else [*copies, columns]
    if is_channels_last:
        return [*copies, _bytes(weight)]
    # oneDNN copies other operands into a layout of its own, and then the result out of that.
    if is_backward:
        is_strided = max(call.arguments["stride"]) > 1 and call.arguments["output_mask"][0]
        # With a stride, the input's gradient is copied twice, before the weight's is there.
        second = (_bytes(image) - _bytes(weight)) // max(len(image), 1) * len(image) * is_strided
        return [*copies, max(_bytes(output), second), _bytes(image)]
    return copies + max([_bytes(image), _bytes(weight)], [_bytes(output)], key=sum)


def _lstm(call: Call, results: list[Tensor]) -> list[int]:
    buffers = LstmBuffers.of(*call.inputs[:3])
    weights = sum(map(_bytes, call.inputs[1:3]))
    if call.operator.name.endswith("backward"):
        return [2 * weights, buffers.gates, _bytes(call.arguments["output"])]
    if len(results) > 3 and results[3].numel():  # It keeps a workspace, so this is training.
        return [weights, buffers.gates]
    hidden = call.inputs[2].size(1)
    return [weights // hidden * 32 * math.ceil(hidden / 32), buffers.states]


def _attention(call: Call, results: list[Tensor]) -> list[int]:
    """The fast paths of MultiheadAttention and TransformerEncoderLayer."""
    tokens, arguments = call.inputs[0], call.arguments
    size, heads = _bytes(tokens), arguments.get("num_head") or arguments["num_heads"]
    per_feature = size // tokens.size(-1)
    scores = per_feature * tokens.size(1) * heads
    stages = [[6 * size], [3 * size, scores]]
    if arguments.get("need_weights", "num_head" in arguments):
        stages.append([5 * size, scores])
    if "ffn_weight_1" in arguments:
        stages.append([2 * size, per_feature * len(arguments["ffn_weight_1"])])
    return [sum(max(stages, key=sum)) - _bytes(results[0])]


_FORMULAS: dict[str, Callable[[Call, list[Tensor]], list[int]]] = {
    "mm": _product,
    "addmm": _product,
    "convolution": _convolution,
    "convolution_backward": _convolution,
    "mkldnn_rnn_layer": _lstm,
    "mkldnn_rnn_layer_backward": _lstm,
    "native_multi_head_attention": _attention,
    "transformer_encoder_layer_fwd": _attention,
}
