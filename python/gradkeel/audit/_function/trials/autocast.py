"""A forward pass under autocast, with the backward pass outside of it, as in a training loop."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from gradkeel._text import dtype_name
from gradkeel.audit._function.case_results import CaseResult
from gradkeel.audit._function.checks import Checker
from gradkeel.audit._function.trials.trial import Trials

_ADVICE = (
    "The gradient is right in float32, but not when the forward pass runs under autocast. "
    "Decorate forward with torch.amp.custom_fwd and backward with torch.amp.custom_bwd, so that "
    "both compute in the same dtypes. If the function never runs under autocast, pass "
    'config={"skip": ["autocast"]}'
)


def try_autocast(trials: Trials, in_each_dtype: Sequence[CaseResult]) -> list[CaseResult]:
    """Try autocast to each 16-bit dtype, except one that already fails without autocast."""
    by_dtype = {result.case.dtype: result for result in in_each_dtype}
    single = by_dtype.get(torch.float32)
    if not (single and single.has_backward) or single.defects:
        return []
    check, results = Checker(trials.sample, trials.sample.names, trials.config).check, []
    reference = next(result for result in in_each_dtype if result.has_backward)
    for dtype in (torch.bfloat16, torch.float16):
        if dtype in by_dtype and not by_dtype[dtype].defects:
            remark = f"autocast to {dtype_name(dtype)}"
            case = replace(single.case, autocast=dtype, remark=remark, advice=_ADVICE)
            result = check(case, reference)
            results += [] if result.doubt else [result]
    return results
