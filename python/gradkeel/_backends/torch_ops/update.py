"""The update of the elements. This mirrors csrc/core/element.h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradkeel._backends.arrays import Array
from gradkeel._backends.protocol import LocalParam, State
from gradkeel._backends.rule import Plan, Rule, gradient_limit
from gradkeel._backends.state import ELEMENT_KEYS, SCALE_KEYS
from gradkeel._backends.torch_ops.blocks import as_dtype, stack
from gradkeel._backends.torch_ops.codecs import CODECS, random_words, round_moment, round_weights
from gradkeel._backends.torch_ops.residuals import exact_weights, store_weights
from gradkeel._compat.tensors import copy_all
from gradkeel._tensors import arithmetic_dtype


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
    homes = {"values": [local.values for local in block]}
    for key in first.state.keys() & {*ELEMENT_KEYS, *SCALE_KEYS.values()}:
        homes[key] = [local.state[key] for local in block]
    stored = {key: stack(tensors) for key, tensors in homes.items()}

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
    exp_avg = _load_moment(stored, "exp_avg", len(block), dtype).lerp_(weighted, rest1)
    squares = weighted * weighted if weighted is grad else weighted.mul_(weighted)
    exp_avg_sq = _load_moment(stored, "exp_avg_sq", len(block), dtype).lerp_(squares, rest2)

    values, residual = stored["values"], stored.get("residual")
    weights = as_dtype(values, own_dtype) if residual is None else exact_weights(values, residual)
    # An infinite weight must stay as it is, and inf - inf is NaN.
    largest = torch.finfo(own_dtype).max
    descent = weights.clamp(-largest, largest).mul_(plan.decay)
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

    moments = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    if "seed" in first.state:
        _store_rounded(stored, weights, moments, _draw(block, plan))
    else:
        if residual is not None:
            store_weights(weights, values, residual)
        for key, moment in moments.items():
            if moment is not stored[key]:
                stored[key].copy_(moment)
    if len(block) > 1:
        for key, tensors in homes.items():
            copy_all(tensors, stored[key].view(len(block), *tensors[0].shape).unbind())
    return changes


def left_unchanged(weights: Tensor) -> Tensor:
    """Return the CHANGE_COLUMNS of weights that were skipped."""
    norm = torch.linalg.vector_norm(weights, dtype=arithmetic_dtype(weights.dtype))
    return torch.cat([norm.square()[None], norm.new_zeros(2)])


def _changes_of(before: Tensor, after: Tensor, rows: int) -> Tensor:
    """Return the CHANGE_COLUMNS of a stack of weights."""
    columns = after.square(), (after - before).square_(), (after != before).to(after.dtype)
    return torch.stack([column.reshape(rows, -1).sum(dim=1) for column in columns], dim=1)


def _load_moment(stored: State, key: str, rows: int, dtype: torch.dtype) -> Tensor:
    moment = stored[key]
    if not moment.is_floating_point():
        scales = stored[SCALE_KEYS[key]].reshape(rows, -1)
        moment = CODECS[key].decode(moment.reshape(rows, -1), scales).reshape(moment.shape)
    return as_dtype(moment, dtype)


def _draw(block: Sequence[LocalParam], plan: Plan) -> Tensor:
    """Return a row of random words for each parameter."""
    values = block[0].values
    seeds = torch.stack([local.state["seed"] for local in block])[:, None].to(values.device)
    high, low = (
        x.int() if isinstance(x, Tensor) else torch.full_like(seeds, x)
        for x in (plan.moment_phase, plan.weight_phase)
    )
    return random_words(seeds, high << 16 | low, block[0].first_element, values.numel())


def _store_rounded(stored: State, weights: Tensor, moments: State, random: Tensor) -> None:
    def write(key: str, rows: Tensor) -> None:
        stored[key].copy_(rows.reshape(stored[key].shape))

    if (dtype := stored["values"].dtype) != weights.dtype:
        write("values", round_weights(weights.reshape(random.shape), random, dtype))
    for key, moment in moments.items():
        rows = moment.float().reshape(random.shape)
        if stored[key].is_floating_point():
            write(key, round_moment(rows, random))
        else:
            codes, scales = CODECS[key].encode(rows, random)
            write(key, codes)
            write(SCALE_KEYS[key], scales)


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
