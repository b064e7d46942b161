"""Advice for each fault. The operation's name selects the advice, but never affects the blame."""

import torch

from gradkeel.losses._debugger.blame import DATA, OTHER_RANK, Blame, Origin

_ROOT = "Keep the argument above zero: x.clamp_min(1e-12).sqrt()."
_ARC = "Keep the argument inside (-1, 1): x.clamp(-1 + 1e-6, 1 - 1e-6)."
_DIVISION = (
    "Keep the divisor away from zero: d.clamp_min(1e-12), count.clamp_min(1) for the number of "
    "selected elements, or F.normalize for a norm."
)
_SPREAD = (
    "std and var need at least two values, and std has no finite derivative if all values are "
    "equal. Use (x.var(correction=0) + 1e-12).sqrt()."
)
_SOFTMAX = (
    "A row has no finite score, as when every position is masked. Leave one position of such rows "
    "unmasked, or mask with torch.finfo(dtype).min in place of -inf."
)
_SPECTRUM = (
    "The derivative divides by the gaps between eigenvalues or singular values. Use eigvalsh or "
    "svdvals if the vectors are not needed, or add a little noise to separate repeated values."
)
_SINGULAR = "The matrix is singular or not positive definite. Add a small multiple of the identity."
_EXP = (
    "The exponential overflows. Stay in log space with logsumexp, log_softmax, softplus or "
    "logsigmoid, or clamp the exponent."
)
_LOG = (
    "The argument is zero or negative. If it comes from the batch, check the data. Otherwise "
    "compute the logarithm directly (log_softmax, logsigmoid, log1p, torch.special.log_ndtr, or "
    "gradkeel.likelihood_terms for a censored row), or use x.clamp_min(1e-12).log()."
)
_LOG1P = (
    "The argument is -1 or less. If it comes from the batch, check the data, for example for a "
    "marker of missing values such as -999. Otherwise use x.clamp_min(-1 + 1e-6).log1p()."
)
_IGNORED_LABELS = (
    "If every label is ignore_index or has a class weight of zero, the mean is 0 / 0. Return None "
    "for such a batch, or use reduction='sum' and divide by "
    "(labels != ignore_index).sum().clamp_min(1). Check that truncation leaves some labels."
)
_CTC = (
    "A target cannot be aligned with its input, which needs one frame for each label and one "
    "more for each repeated label. Check input_lengths and target_lengths after downsampling, "
    "and drop such samples or pass zero_infinity=True."
)
_OVERFLOW = (
    "The result is too large for its dtype. Normalize the inputs, or lower the learning rate if "
    "the weights have grown."
)
_PRODUCT = "The product overflows. Add logarithms in place of multiplying."
_NORMALIZATION = (
    "The variance is zero or overflows. Use an eps above zero, and scale very large inputs down."
)
_GAMMA = (
    "The function has poles at 0, -1, -2 and so on. Keep the argument positive: F.softplus(x) + "
    "1e-6."
)
_AT_ORIGIN = (
    "The function has no derivative at (0, 0). Replace such points with torch.where before the "
    "call."
)
_NORM = (
    "A norm overflows if its elements are very large, and a p-norm with p < 1 has no finite "
    "derivative at zero. Scale the input down, or use p >= 1."
)

_ARITHMETIC = "add", "sub", "rsub", "mul", "sum", "mean", "cumsum", "addcmul", "mse_loss"
_LAYERS = "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution"
_SOLVERS = "slogdet", "det", "cholesky_ex", "inv_ex", "solve_ex", "solve_triangular", "qr", "pinv"
_BY_OPERATION = {
    **dict.fromkeys(("sqrt", "rsqrt"), _ROOT),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _ARC),
    **dict.fromkeys(("div", "reciprocal", "addcdiv", "fmod", "remainder"), _DIVISION),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), _SPREAD),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "logcumsumexp", "logaddexp"), _SOFTMAX),
    **dict.fromkeys(("linalg_eigh", "linalg_eig", "linalg_svd"), _SPECTRUM),
    **dict.fromkeys((*(f"linalg_{name}" for name in _SOLVERS), "cholesky_solve"), _SINGULAR),
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh", "linalg_matrix_exp"), _EXP),
    **dict.fromkeys(("log", "log2", "log10", "xlogy"), _LOG),
    **dict.fromkeys(("log1p", "special_xlog1py"), _LOG1P),
    **dict.fromkeys(("nll_loss", "nll_loss2d"), _IGNORED_LABELS),
    **dict.fromkeys(("ctc_loss", "cudnn_ctc_loss"), _CTC),
    **dict.fromkeys((*_ARITHMETIC, *_LAYERS), _OVERFLOW),
    **dict.fromkeys(("prod", "cumprod"), _PRODUCT),
    **dict.fromkeys(
        (f"native_{name}_norm" for name in ("layer", "batch", "group")), _NORMALIZATION
    ),
    **dict.fromkeys(("lgamma", "digamma", "polygamma"), _GAMMA),
    **dict.fromkeys(("atan2", "hypot"), _AT_ORIGIN),
    **dict.fromkeys(("linalg_vector_norm", "cdist", "pdist"), _NORM),
    "weight_norm_interface": "A row of the weight is all zeros. Initialize it with other values.",
    "pow": "x ** p has no finite derivative at x = 0 if p < 1, is NaN for x < 0 if p is not an "
    "integer, and may overflow if p is large. Clamp the base: x.clamp_min(1e-12) ** p.",
    "acosh": "Keep the argument above 1: x.clamp_min(1 + 1e-6).",
    "logit": "Keep the argument inside (0, 1): torch.logit(p, eps=1e-6).",
    "special_ndtri": "Keep the argument inside (0, 1): p.clamp(1e-6, 1 - 1e-6).",
    "to_copy": "The values do not fit the target dtype. Use bfloat16 or float32 for this part.",
    "empty": "torch.empty leaves its memory uninitialized. Fill all of it, or use torch.zeros.",
}
_ANY_VALUE = (
    "The operation has no finite result for some of its inputs. Clamp them to the range in which "
    "it is defined, or replace them with torch.where before the call."
)
_ANY_SLOPE = (
    "The derivative is not finite for some of the inputs. Move them away from such points with "
    "clamp or torch.where before the call. In a backward() of your own, guard each division."
)
_EMPTY = (
    "The operation was given an empty tensor, and the mean of no elements is NaN. Return None for "
    "a term that has no rows, or use x.sum() / max(x.numel(), 1)."
)
_FLOAT16 = (
    "This ran in float16, which overflows above 65504 and rounds values below 3e-8 to zero. Use "
    "bfloat16, or run this part in float32: call .float() on its inputs inside "
    "torch.autocast(device_type, enabled=False)."
)
_AT_ZERO = (
    f"{_ROOT} For a distance, use torch.linalg.vector_norm or cdist, whose gradient at 0 is 0."
)
_DISCARDED = (
    "Masking the result afterwards does not help, because the backward pass computes 0 * NaN, "
    "which is NaN. Mask the argument instead, as in f(torch.where(keep, x, 1.0))."
)
_BOUND = (
    "An infinite bound or mask is multiplied by zero, and 0 * inf is NaN. Before this line, "
    "replace the infinity with a finite value, using torch.where. After it, use torch.where again "
    "to put in the result that the infinity should give. gradkeel.likelihood_terms does this for "
    "censoring and truncation. If the infinity is not meant to be there, remove it."
)
_MASK = (
    "If this infinity is a mask, leave the masked positions out of the loss: no label may point "
    "to a masked position, and label smoothing includes every position, masked or not. If it is "
    "not a mask, remove it or use a finite value."
)
_WRITTEN_NAN = "This line writes the NaN itself. Use a finite value, or None for an absent term."
_BAD_DATA = (
    "Drop or fill the bad values before anything is computed from them, as in "
    "loss(pred[known], target[known]). Masking the result is too late: 0 * NaN is NaN."
)
_BAD_STATE = (
    "An earlier step corrupted this tensor, so resume from a checkpoint. To prevent that, use "
    "LossDebugger.backward, which stops before such a step, or BGEAdam, which skips it."
)
_FROM_OTHER_RANK = (
    "Run LossDebugger on every rank, and fix the fault on the rank that sent the values."
)
CUT = (
    "Compute the term from tensors that are still in the graph, and detach only what is logged. "
    "Return None for a term that is absent."
)
UNTRACED = (
    "Run LossDebugger.check on this batch with an uncompiled model, and have terms() "
    "return the same tensors on every call. Call zero_grad() before each step."
)
SUM_OVERFLOWS = "Scale the terms down, or keep the parameters in float32 or bfloat16."


def fix_for(blame: Blame, is_term_finite: bool) -> str:
    """Return the advice for a fault. An operation without advice of its own gets general advice."""
    origin = blame.origin
    if blame.is_intended:
        return f"{_BAD_DATA} {_MASK}" if origin.source == DATA else _MASK
    if origin.phase == "input":
        return {DATA: _BAD_DATA, OTHER_RANK: _FROM_OTHER_RANK}.get(origin.source or "", _BAD_STATE)
    fix = _fix_for_operation(origin)
    if origin.cause:
        return fix if fix is _SOFTMAX else _BOUND
    sentences = [fix]
    if origin.dtype == torch.float16 and not origin.has_empty_input:
        sentences.insert(0 if fix is _OVERFLOW else 1, _FLOAT16)
    if origin.phase == "forward" and is_term_finite:
        sentences.append(_DISCARDED)
    return " ".join(sentences)


def _fix_for_operation(origin: Origin) -> str:
    operation = origin.site.op.removesuffix("_forward")
    if origin.phase == "backward":
        return _AT_ZERO if operation == "sqrt" else _BY_OPERATION.get(operation, _ANY_SLOPE)
    if origin.has_empty_input:
        return _EMPTY
    if origin.has_literal and origin.value == "NaN":
        return _WRITTEN_NAN
    return _BY_OPERATION.get(operation, _ANY_VALUE)
