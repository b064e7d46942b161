"""The type of an operator, from its name."""

import functools
import re

# The first to match the whole name wins. A backward operator has its forward one's type.
_PATTERNS = {
    "attention": r".*attention.*|transformer_encoder_layer_fwd|transform_bias_rescale_qkv",
    "convolution": r"(.*_)?conv(olution|\dd|_.*).*",
    "matmul": r"(.*_)?(mm|bmm|matmul|linear|mv|dot)(_v2|_for_cpu|_dynamic.*|_.*relu.*|_tanh)?"
    r"|vdot|add(mm|bmm|mv|r)|addmm_activation|baddbmm|(bi|tri)linear|einsum|euclidean_dist"
    r"|.*(rnn|lstm|gru).*",
    "embedding": r"embedding.*",
    "loss": r".*_loss.*|.*cross_entropy.*|kl_div",
    "pooling": r".*pool.*",
    "normalization": r".*(batch|layer|group|instance|rms|weight)_?norm.*|renorm",
    "activation": r"(leaky_|r|add_)?relu6?(_with_noise)?|[cgs]?elu|silu|mish|glu|prelu.*|threshold"
    r"|(log_|hard)?sigmoid|(hard)?tanh|hardswish|softplus|(hard|soft)shrink|(.*_)?softmax",
    "control_flow": r"local_scalar_dense|item|tolist|numpy|equal|allclose|is_.*|.*assert.*|cond"
    r"|while_loop|scan|map_impl|linalg_check_errors|nested_tensor_from_mask_left_aligned",
    "reduction": r"(nan)?(sum|mean|median)|prod|a?(min|max)|aminmax|arg(min|max)|all|any|mode"
    r"|(std|var)(_mean)?|(linalg_vector_|native_)?norm|(log)?cum.*|logsumexp|count_nonzero|trace"
    r"|sort|topk|kthvalue|unique.*|hist(c|ogram.*)|bincount|[cp]?dist|segment_reduce|multinomial",
    "shape": r"(unsafe_)?(view|split.*|index|index_put.*)|view_as.*|reshape.*|t|transpose|permute"
    r"|(un)?flatten|(un)?squeeze|expand|alias|as_strided.*|(slice|select|diagonal)(_scatter)?"
    r"|narrow|unbind|unfold|chunk(_cat)?|cat|concat|stack|clone|contiguous|(.*_)?copy|to(_.*)?"
    r"|index_(select|fill)|gather|scatter|take|put|masked_(select|scatter)|nonzero.*|flip|roll|rot90"
    r"|repeat.*|.*pad(\dd|_nd|ded.*)?|tri[lu](_indices)?|diag_embed|block_diag|im2col|complex|set"
    r"|(pixel_(un)?|channel_)shuffle|upsample_nearest.*|(new_)?(empty|zeros|ones|full).*|fill|zero"
    r"|eye|scalar_tensor|lift_fresh|resize.*|nested_.*|efficientzerotensor|pin_memory|sparse_coo.*"
    r"|coalesce|input|output|parameter|constant",
    "arithmetic": r"add|sub|mul|div|pow|exp|log|sqrt|neg|abs|floor_divide|masked_fill|where|polar"
    r"|(index|scatter)_(add|reduce)|col2im|arange|(lin|log)space|(native_|fused_)?dropout|bernoulli"
    r"|rand.*|normal|uniform|exponential|upsample.*|grid_sampler.*|affine_grid.*|fft_.*|linalg_.*"
    r"|cholesky.*|triangular_solve|bucketize|searchsorted|isin|.*quantize.*|foreach_.*",
}
_PASS = re.compile(r"_(dense_)?(forward|backward)(_data|_impl)?$")


def family_of(op: str) -> str:
    """Return the name that an operator shares with its backward one."""
    return _PASS.sub("", op)


@functools.lru_cache(maxsize=4096)
def type_of(op: str, is_pointwise: bool = False) -> str:
    matches = (kind for kind, pattern in _PATTERNS.items() if re.fullmatch(pattern, family_of(op)))
    return next(matches, "arithmetic" if is_pointwise else "custom")
