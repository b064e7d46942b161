"""The update of the elements. This mirrors csrc/core/element.h and csrc/core/muon.h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradkeel._backends.arrays import Array
from gradkeel._backends.protocol import LocalParam
from gradkeel._backends.rule import Plan, Rule, gradient_limit
from gradkeel._backends.torch_ops.blocks import as_dtype, stack
from gradkeel._backends.torch_ops.storage import Storage
from gradkeel._tensors import arithmetic_dtype

_NEGLIGIBLE = 2.0**-60


def moment_arithmetic(local: LocalParam) -> torch.dtype:
    """Return the type whose range the moments have."""
    return torch.float64 if local.state["exp_avg"].dtype == torch.float64 else torch.float32


def update_block(
    block: Sequence[LocalParam], plans: Array, is_single_pass: bool, with_stats: bool
) -> Tensor | None:
    """Update one parameter, or a stack of small ones.

    Args:
        block: The parameters.
        plans: A row for each.
        is_single_pass: Whether earlier sums may have steered, so the gradients can be anything.
        with_stats: Whether to return the CHANGE_COLUMNS of each.
    """
    first = block[0]
    own_dtype = arithmetic_dtype(first.values.dtype)
    dtype = torch.promote_types(first.grad.dtype, own_dtype)
    plan = _as_operands(plans, dtype, first.values.device)
    storage = Storage(block, plan)

    grad = as_dtype(stack([local.grad for local in block]), dtype)
    rest1, rest2 = plan.one_minus_beta1, plan.one_minus_beta2
    if is_single_pass:
        is_finite = grad.isfinite().to(dtype)
        rest1, rest2 = is_finite * rest1, is_finite * rest2
    if is_single_pass or isinstance(plans, Tensor):
        # Elements and, on a GPU, tensors are skipped by a factor of zero, which NaN would survive.
        grad = grad.nan_to_num(0, 0, 0)
    weighted = _weigh(
        grad, plan, first.rule, gradient_limit(moment_arithmetic(first)), is_single_pass
    )
    exp_avg = storage.load_moment("exp_avg", dtype).lerp_(weighted, rest1)
    squares = weighted * weighted if weighted is grad else weighted.mul_(weighted)
    exp_avg_sq = storage.load_moment("exp_avg_sq", dtype).lerp_(squares, rest2)

    weights = storage.load_weights()
    descent, largest = _decay_of(weights, plan), torch.finfo(own_dtype).max
    denominator = exp_avg_sq.sqrt().add_(plan.eps)
    if isinstance(plan.step_size, Tensor):
        descent.addcdiv_(exp_avg * plan.step_size, denominator)
    elif plan.step_size > largest:
        descent.add_((exp_avg / denominator).mul_(plan.step_size))
    else:
        descent.addcdiv_(exp_avg, denominator, value=plan.step_size)
    before = weights.clone() if with_stats else None
    weights.sub_(descent.mul_(is_finite) if is_single_pass else descent)
    changes = None if before is None else _changes_of(before, weights, len(block))

    storage.store_weights(weights)
    storage.store_moment("exp_avg", exp_avg)
    storage.store_moment("exp_avg_sq", exp_avg_sq)
    storage.unstack()
    return changes


def accumulate_momentum(local: LocalParam, plans: Array) -> None:
    """Muon's first stage. The direction stands in for the values."""
    dtype = arithmetic_dtype(local.values.dtype)
    plan = _as_operands(plans, dtype, local.values.device)
    storage, grad = Storage([local], plan), as_dtype(local.grad, dtype)
    if isinstance(plans, Tensor):
        grad = grad.nan_to_num(0, 0, 0)
    limit = gradient_limit(moment_arithmetic(local)) ** 2
    clipped = _weigh(grad, plan, local.rule, limit, is_single_pass=False)
    exp_avg = storage.load_moment("exp_avg", dtype).lerp_(clipped, plan.one_minus_beta1)
    direction = exp_avg.lerp(clipped, plan.one_minus_beta1)
    if dtype == torch.float32:
        direction = functional.hardshrink(direction, _NEGLIGIBLE)
    local.values.copy_(direction)
    storage.store_moment("exp_avg", exp_avg)


def descend(local: LocalParam, plans: Array, with_stats: bool) -> Tensor | None:
    """Muon's second stage. The direction stands in for the gradient."""
    dtype = arithmetic_dtype(local.values.dtype)
    plan = _as_operands(plans, dtype, local.values.device)
    storage = Storage([local], plan)
    weights = storage.load_weights()
    before = weights.clone() if with_stats else None
    weights.sub_(_decay_of(weights, plan).add_(as_dtype(local.grad, dtype) * plan.step_size))
    storage.store_weights(weights)
    return None if before is None else _changes_of(before, weights, 1)


def _decay_of(weights: Tensor, plan: Plan) -> Tensor:
    # An infinite weight must stay as it is, and inf - inf is NaN.
    largest = torch.finfo(weights.dtype).max
    return weights.clamp(-largest, largest).mul_(plan.decay)


def left_unchanged(weights: Tensor) -> Tensor:
    """Return the CHANGE_COLUMNS of weights that were skipped."""
    norm = torch.linalg.vector_norm(weights, dtype=arithmetic_dtype(weights.dtype))
    return torch.cat([norm.square()[None], norm.new_zeros(2)])


def _changes_of(before: Tensor, after: Tensor, rows: int) -> Tensor:
    """Return the CHANGE_COLUMNS of a stack of weights."""
    columns = after.square(), (after - before).square_(), (after != before).to(after.dtype)
    return torch.stack([column.reshape(rows, -1).sum(dim=1) for column in columns], dim=1)


def _as_operands(plans: Array, dtype: torch.dtype, device: torch.device) -> Plan:
    """Return each field as a column for a stack, and as a scalar for a single tensor."""
    if len(plans) > 1:
        rows = plans if isinstance(plans, Tensor) else torch.from_numpy(plans)
        return Plan._make(rows.to(dtype).to(device).T[..., None])
    return Plan._make(plans[0].to(dtype) if isinstance(plans, Tensor) else plans[0].tolist())


def _weigh(grad: Tensor, plan: Plan, rule: Rule, limit: float, is_single_pass: bool) -> Tensor:
    """Return ``g * exp(-entropy_scaling * q)``, after clipping. It may be ``grad`` itself."""
    if may_be_huge := is_single_pass or _may_differ(plan.prescale, 1):
        grad = grad * plan.prescale
    if rule.entropy_weighting:
        exponent = grad.abs().mul_(plan.falloff)
        if is_single_pass:
            exponent.clamp_min_(-rule.entropy_scaling / math.log(2))
        grad = exponent.exp2_().mul_(grad)
    if _may_differ(plan.gain, 1):
        grad = grad * plan.gain
    return grad.clamp_(-limit, limit) if may_be_huge else grad


def _may_differ(factor: float | Tensor, value: float) -> bool:
    return isinstance(factor, Tensor) or factor != value
