"""The update of the elements. This mirrors csrc/core/element.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkeel._backends.arrays import Array
from gradkeel._backends.protocol import LocalParam
from gradkeel._backends.rule import Plan, gradient_limit
from gradkeel._backends.state import ELEMENT_KEYS
from gradkeel._backends.torch_ops.blocks import as_dtype, stack
from gradkeel._backends.torch_ops.residuals import exact_weights, store_weights
from gradkeel._compat.tensors import copy_all
from gradkeel._tensors import arithmetic_dtype


def update_block(block: Sequence[LocalParam], plans: Array) -> None:
    """Update one parameter, or a stack of small ones. ``plans`` has a row for each."""
    first = block[0]
    own_dtype = arithmetic_dtype(first.values.dtype)
    dtype = torch.promote_types(first.grad.dtype, own_dtype)
    plan = _as_operands(plans, dtype, first.values.device)
    homes = {"values": [local.values for local in block]}
    for key in first.state.keys() & ELEMENT_KEYS:
        homes[key] = [local.state[key] for local in block]
    stored = {key: stack(tensors) for key, tensors in homes.items()}

    grad = as_dtype(stack([local.grad for local in block]), dtype)
    if isinstance(plans, Tensor):
        # A GPU skips a tensor by multiplying its gradient with zero, which NaN would survive.
        grad = grad.nan_to_num(0, 0, 0)
    weighted = _weigh(grad, plan, first.rule.entropy_weighting, gradient_limit(own_dtype))
    exp_avg = as_dtype(stored["exp_avg"], dtype).lerp_(weighted, plan.one_minus_beta1)
    squares = weighted * weighted if weighted is grad else weighted.mul_(weighted)
    exp_avg_sq = as_dtype(stored["exp_avg_sq"], dtype).lerp_(squares, plan.one_minus_beta2)

    values, residual = stored["values"], stored.get("residual")
    weights = values if residual is None else exact_weights(values, residual)
    # An infinite weight must stay as it is, and inf - inf is NaN.
    largest = torch.finfo(own_dtype).max
    descent = weights.clamp(-largest, largest).mul_(plan.decay)
    denominator = exp_avg_sq.sqrt().add_(plan.eps)
    if isinstance(plan.step_size, Tensor) or plan.step_size > largest:
        descent.add_((exp_avg / denominator).mul_(plan.step_size))
    else:
        descent.addcdiv_(exp_avg, denominator, value=plan.step_size)
    weights.sub_(descent)

    if residual is not None:
        store_weights(weights, values, residual)
    for key, moment in ("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq):
        if moment is not stored[key]:
            stored[key].copy_(moment)
    if len(block) > 1:
        for key, tensors in homes.items():
            copy_all(tensors, stored[key].view(len(block), *first.values.shape).unbind())


def _as_operands(plans: Array, dtype: torch.dtype, device: torch.device) -> Plan:
    """Return each field as a column for a stack, and as a scalar for a single tensor."""
    if len(plans) > 1:
        rows = plans if isinstance(plans, Tensor) else torch.from_numpy(plans)
        return Plan._make(rows.to(dtype).to(device).T[..., None])
    return Plan._make(plans[0].to(dtype) if isinstance(plans, Tensor) else plans[0].tolist())


def _weigh(grad: Tensor, plan: Plan, has_weighting: bool, limit: float) -> Tensor:
    """Return ``g * exp(-entropy_scaling * q)``, after clipping. It may be ``grad`` itself."""
    if may_be_huge := _may_differ(plan.prescale, 1):
        grad = grad * plan.prescale
    if has_weighting:
        grad = grad.abs().mul_(plan.falloff).exp2_().mul_(grad)
    if _may_differ(plan.gain, 1):
        grad = grad * plan.gain
    return grad.clamp_(-limit, limit) if may_be_huge else grad


def _may_differ(factor: float | Tensor, value: float) -> bool:
    return isinstance(factor, Tensor) or factor != value
