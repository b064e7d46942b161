"""Inputs so small that an eps in the forward pass dominates the result."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gradkeel.audit._function.case_results import CaseResult
from gradkeel.audit._function.cases import Case
from gradkeel.audit._function.interception import clamps_out_of_sight
from gradkeel.audit._function.passes import Pass, as_vector, l2_norm, vector_of
from gradkeel.audit._function.trials.trial import Trials

# These reach an eps of 1e-12 that is added to a square.
_FACTORS = (1e-3, 1e-7)
# These reach one that is added to a norm. In float32, the cube of a smaller value would underflow.
_LEAST, _LEAST_IN_FLOAT64 = 1e-11, 1e-15
# How far above and below a failing factor the forward pass is looked at.
_REACH = 1e3
_ADVICE = (
    "The gradient is right for the example, but wrong for very small values. The backward pass "
    "probably leaves out an eps or a clamp that the forward pass has, or uses a different one: "
    "use the same in both passes"
)
_GUARDED = (
    "For very small values, the gradient differs from finite differences. This is not counted as "
    "a failure, because the backward pass seems to guard a division with an eps that the forward "
    "pass does not need."
)
_PASSED_THROUGH = (
    "For very small values, the gradient differs from finite differences. This is not counted as "
    "a failure, because no_grad hides a clamp from autograd, which is probably deliberate."
)


def try_small_values(trials: Trials) -> list[CaseResult]:
    results = []
    for group, factors in _groups(trials).items():
        for factor in factors:
            result = trials.judge(_scaled(trials, group, factor))
            if not result.defects:
                results.append(result)
            elif intent := _intent(trials, group, result.case):
                results.append(CaseResult(result.case, note=intent))
                break
            else:
                return [*results, result]
    return results


def _groups(trials: Trials) -> dict[tuple[int, ...], tuple[float, ...]]:
    """Return the groups of inputs to scale down together, each with its factors.

    An input and its residual must shrink together, or their sum is not small. Several groups are
    needed: shrinking a weight too makes the output vanish, but leaving a bias as it is keeps a
    following normalization from seeing small values.
    """
    tensors, wanted = trials.example.tensors, trials.example.wanted
    alike = tuple(index for index in wanted if tensors[index].shape == tensors[wanted[0]].shape)
    rest = tuple(index for index in wanted if index not in alike)
    every = *_FACTORS, _LEAST_IN_FLOAT64 if trials.precision == torch.float64 else _LEAST
    # A divisor that is far smaller still than the other inputs makes steps too fine to measure.
    groups: dict[tuple[int, ...], tuple[float, ...]] = {alike: every, wanted: every}
    for group in filter(None, (rest, alike[:1], alike[1:])):
        groups.setdefault(group, _FACTORS)
    return groups


def _intent(trials: Trials, group: tuple[int, ...], case: Case) -> str | None:
    """Say why the gradient is meant to differ from the slope here, if it is."""
    is_custom = trials.reference.has_custom_backward
    run = partial(Pass, trials.sample, case, trials.config.seed)
    if clamps_out_of_sight(run, has_custom_backward=is_custom):
        return _PASSED_THROUGH
    return _GUARDED if _is_guarded(trials, group, case.factor) else None


def _scaled(trials: Trials, group: tuple[int, ...], factor: float) -> Case:
    example = trials.example
    case = example.with_tensors({index: example.tensors[index] * factor for index in group})
    names = ", ".join(trials.sample.names[index] for index in group[:3])
    subject = "values" if group == example.wanted else names + ", ..." * (len(group) > 3)
    remark = f"{subject} multiplied by {factor:g}"
    return replace(case, factor=factor, remark=remark, advice=_ADVICE)


def _is_guarded(trials: Trials, group: tuple[int, ...], factor: float) -> bool:
    """Whether only the backward pass has an eps, which holds the gradient back on purpose.

    An eps in the forward pass changes the power of the input that the slope grows with.
    """
    try:
        _, above, power_above = _sizes(trials, group, factor * _REACH)
        claimed, below, power_below = _sizes(trials, group, factor / _REACH)
    except Exception:
        return False
    has_no_eps = above > 0 and abs(power_above - power_below) < 0.4
    # A root, a logarithm or a normalization has no finite slope at zero, and so needs a guard.
    is_singular = power_below < 0.75
    return has_no_eps and (is_singular or claimed < below / 2)


def _sizes(trials: Trials, group: tuple[int, ...], factor: float) -> tuple[float, float, float]:
    """Return the slope's size by autograd and by differences, and the power that it grows with."""
    run = Pass(trials.sample, _scaled(trials, group, factor), trials.config.seed)
    grads, tensors = run.gradients(run.incoming_copies()), run.case.tensors
    terms = (vector_of(grads[x], tensors[x]) * as_vector([tensors[x]]) for x in group)
    moved = run.case.jittered(0).tensors
    step = l2_norm(as_vector([moved[x] - tensors[x] for x in group]))
    step /= l2_norm(as_vector([tensors[x] for x in group]))

    def measured(scale: float) -> float:
        up, down = (run.values_with({x: scale * own[x] for x in group}) for own in (moved, tensors))
        return math.nan if up is None or down is None else l2_norm(np.nan_to_num(up - down)) / step

    size = measured(1)
    return l2_norm(np.concatenate(list(terms))), size, math.log2(measured(2) / size)
