"""csrc/core/rule.h for many tensors that share a rule, in torch operations on their device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkeel._backends.rule import HISTORY_START, LIVE_SETTINGS, Part, Rule
from gradkeel._tensors import gradient_limit


class Plans(NamedTuple):
    """Plan of csrc/core/element.h, with a value for each tensor."""

    is_stepped: Tensor  # If not, the rest leaves the moments as they are.
    prescale: Tensor
    gain: Tensor
    falloff: Tensor
    beta1: Tensor
    beta2: Tensor
    step_size: Tensor
    eps: Tensor
    decay: Tensor


def is_in_range(parts: Sequence[Part]) -> Tensor:
    """Return for each part whether the settings and scalars that the device holds are sound."""
    step, scalars = _stacked_state(parts)
    lr, beta1, beta2 = _live_settings(parts[0].rule, step)
    products = scalars[:, 1:HISTORY_START]
    return (
        ((lr >= 0) & lr.isfinite() & (beta1 >= 0) & (beta1 < 1) & (beta2 >= 0) & (beta2 < 1))
        & ((step >= 0) & (step < 2**53) & scalars[:, 0].isfinite())
        & ((products >= 0) & (products <= 1)).all(dim=1)
    )


def advance(parts: Sequence[Part], magnitudes: Tensor, clip: Tensor) -> Plans:
    """Advance the scalars of the parts that are to be stepped, and plan every part's update."""
    rule = parts[0].rule
    l1, norm, mean_log = magnitudes.unbind(1)
    is_stepped = l1.isfinite() & ~clip.isnan() & is_in_range(parts)
    if rule.entropy_weighting or rule.adaptive_parameters:
        is_stepped &= (l1 * clip >= rule.eps) & (l1 * clip > 0)

    log_numel = _constants([math.log(max(part.param.numel(), 1)) for part in parts], l1)
    entropy = torch.where(l1 == 0, 0, (l1.log() - mean_log).clamp_min(0).minimum(log_numel))
    entropy = entropy.clamp_min(rule.min_entropy)
    normalized = entropy / log_numel.clamp_min(math.log(2))
    lr, beta1, beta2 = _live_settings(rule, l1)
    beta1, beta2, c1, c2 = _record(parts, is_stepped, entropy, normalized, beta1, beta2)

    dtypes = [part.state["exp_avg"].dtype for part in parts]
    limit = _constants([gradient_limit(dtype) for dtype in dtypes], l1)
    prescale = torch.where(norm >= limit, 1 / limit, 1)
    largest = _constants([torch.finfo(dtype).max for dtype in dtypes], l1)
    falloff = -(rule.entropy_scaling / (l1 * prescale)).nan_to_num(0).minimum(largest)
    return Plans(
        is_stepped=is_stepped,
        prescale=prescale,
        gain=torch.where(is_stepped, (-clip if rule.maximize else clip) / prescale, 0),
        falloff=falloff,
        beta1=torch.where(is_stepped, beta1, 1),
        beta2=torch.where(is_stepped, beta2, 1),
        step_size=lr * c2.sqrt() / c1,
        eps=(rule.eps * c2.sqrt()).maximum(1 / (limit * (1 - beta2).sqrt())),
        decay=(lr * rule.weight_decay).expand_as(l1),
    )


def _record(
    parts: Sequence[Part],
    is_stepped: Tensor,
    entropy: Tensor,
    normalized: Tensor,
    beta1: Tensor,
    beta2: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write the scalars of the next step. Return both betas and both bias corrections."""
    rule = parts[0].rule
    step, old = _stacked_state(parts)
    highest = torch.stack([beta1.clamp_min(0.99), beta2.clamp_min(0.9999)])
    bounds = (step[:, None] * (highest - 1) + 1e-9).exp().clamp_min(1e-30)
    missed_steps = (old[:, 1:HISTORY_START] > bounds).all(dim=1)
    is_first = (step == 0) | (old[:, 0] < 0) | missed_steps
    mean = torch.where(is_first, normalized, old[:, 0])
    product1 = torch.where(is_first, beta1**step, old[:, 1])
    product2 = torch.where(is_first, beta2**step, old[:, 2])
    signal = normalized - mean if rule.centered else entropy
    beta1 = _adapt_beta(rule, beta1, rule.beta1_adaptation * signal, 0.1, 0.99)
    beta2 = _adapt_beta(rule, beta2, -rule.beta2_adaptation * signal, 0.9, 0.9999)
    product1, product2 = product1 * beta1, product2 * beta2
    mean = mean + (normalized - mean) * (1 / (step + 1)).clamp_min(0.01)

    history = old[:, HISTORY_START:]
    if rule.history_size:
        place = torch.where(is_stepped, step % rule.history_size, 0).long()
        history = history.scatter(1, place[:, None], entropy[:, None])
    new = torch.cat([torch.stack([mean, product1, product2], dim=1), history], dim=1)
    kept = torch.where(is_stepped[:, None], new, old)
    torch._foreach_copy_([part.state["entropy_state"] for part in parts], kept.unbind())
    torch._foreach_add_([part.state["step"] for part in parts], is_stepped.double().unbind())

    if not rule.bias_correction:
        return beta1, beta2, torch.ones_like(step), torch.ones_like(step)
    if rule.centered and rule.adaptive_parameters:
        return beta1, beta2, 1 - product1, 1 - product2
    return beta1, beta2, 1 - beta1 ** (step + 1), 1 - beta2 ** (step + 1)


def _adapt_beta(rule: Rule, beta: Tensor, change: Tensor, low: float, high: float) -> Tensor:
    if not rule.adaptive_parameters:
        return beta
    if rule.centered:
        return (beta * (1 + change)).clamp(beta.clamp_max(low), beta.clamp_min(high))
    return (beta * (1 + change)).clamp(low, high)


def _stacked_state(parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
    return (
        torch.stack([part.state["step"] for part in parts]),
        torch.stack([part.state["entropy_state"] for part in parts]),
    )


def _live_settings(rule: Rule, like: Tensor) -> list[Tensor]:
    live = rule.live or {}
    return [
        live[name].double().reshape(()) if name in live else like.new_full((), getattr(rule, name))
        for name in LIVE_SETTINGS
    ]


def _constants(values: list[float], like: Tensor) -> Tensor:
    """As ``torch.tensor``, but by launch arguments: no wait, and a CUDA graph keeps them."""
    vector = like.new_zeros(len(values))
    torch._foreach_add_(vector.unbind(), values)
    return vector
