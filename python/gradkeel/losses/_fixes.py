"""What to do about a fault. Names of operations choose the advice, and never the blame."""

from gradkeel.losses._blame import DATA, OTHER_RANK, Origin

_ROOT = "Keep the argument above zero: x.clamp_min(1e-12).sqrt()."
_ARC = "Keep the argument inside (-1, 1): x.clamp(-1 + 1e-6, 1 - 1e-6)."
_DIVISION = "Keep the divisor away from zero: d.clamp_min(1e-12), or F.normalize for a norm."
_SPREAD = "It needs two or more values that differ. Use (x.var(correction=0) + 1e-12).sqrt()."
_SOFTMAX = (
    "A row has no finite score, as when every position is masked. Leave one position of such "
    "rows open, or mask with torch.finfo(dtype).min in place of -inf."
)
_SPECTRUM = (
    "Its derivative divides by the gaps between eigenvalues or singular values. Use eigvalsh or "
    "svdvals if the vectors are not needed, or add a little noise to separate repeated values."
)
_SINGULAR = "The matrix is singular or not positive definite. Add a small multiple of the identity."
_EXP = (
    "It overflows. Stay in logarithms with logsumexp, log_softmax, softplus or logsigmoid, or "
    "clamp the exponent."
)
_LOG = (
    "Its argument has reached zero or below. Compute the logarithm directly (log_softmax, "
    "logsigmoid, log1p, torch.special.log_ndtr, or gradkeel.likelihood_terms for a censored "
    "row), or use x.clamp_min(1e-12).log()."
)

_BY_OPERATION = {
    **dict.fromkeys(("sqrt", "rsqrt"), _ROOT),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _ARC),
    **dict.fromkeys(("div", "reciprocal"), _DIVISION),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), _SPREAD),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _SOFTMAX),
    **dict.fromkeys(("linalg_eigh", "linalg_eig", "linalg_svd"), _SPECTRUM),
    **dict.fromkeys(("linalg_slogdet", "linalg_cholesky_ex", "linalg_inv_ex"), _SINGULAR),
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), _EXP),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "xlogy"), _LOG),
    "pow": "A power below 1 has no slope at zero, and a fractional one no value below it; a large "
    "one may overflow. Clamp the base: x.clamp_min(1e-12) ** p.",
    "acosh": "Keep the argument above 1: x.clamp_min(1 + 1e-6).",
    "atan2": "It has no slope at (0, 0). Replace such points before the call, with torch.where.",
    "logit": "Keep the argument inside (0, 1): torch.logit(p, eps=1e-6).",
    "to_copy": "The values do not fit the narrower type. Use bfloat16 or float32 for this part.",
    "mean": "The mean of no elements is NaN. Return None for a term that has no rows.",
}
_AT_ZERO = _ROOT + " For a distance use torch.linalg.vector_norm or cdist, whose slope at 0 is 0."
_DISCARDED = (
    "Discarding the result afterwards does not help, since 0 x NaN is NaN: mask the argument, "
    "as in f(torch.where(keep, x, 1.0))."
)
_BOUND = (
    "An infinite bound or mask meets a zero, and 0 x inf is NaN. Put a finite stand-in in its "
    "place with torch.where before this line, and the limit after it. gradkeel.likelihood_terms "
    "does so for censoring and truncation. If the infinity is not meant to be there, remove it."
)
_BAD_DATA = (
    "Drop or fill the bad values before anything is computed from them, as in "
    "loss(pred[known], target[known]). A mask on the result comes too late: 0 x NaN is NaN."
)
_BAD_STATE = (
    "An earlier step did the damage, so go back to a checkpoint. LossDebugger.backward stops "
    "before such a step, and BGEAdam skips it."
)
CUT = (
    "Compute the term from tensors that are still in the graph, and detach only what is logged. "
    "Return None for a term that is absent."
)


def fix_for(origin: Origin, is_term_finite: bool) -> str | None:
    if origin.phase == "input":
        return {DATA: _BAD_DATA, OTHER_RANK: None}.get(origin.source or "", _BAD_STATE)
    fix = _BY_OPERATION.get(origin.site.op)
    if origin.cause and fix is not _SOFTMAX:
        return _BOUND
    if origin.phase == "backward":
        return _AT_ZERO if origin.site.op == "sqrt" else fix
    return " ".join(filter(None, (fix, _DISCARDED if is_term_finite else None))) or None
