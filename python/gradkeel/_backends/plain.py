"""BGE-Adam in plain torch operations, for any device and tensor type.

It follows csrc/core/rule.h and element.h, which give the reasons for the limits used here.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradkeel._backends.rule import HISTORY_START, Reading, Rule, State
from gradkeel._backends.tensors import arithmetic_dtype, has_values

_Number = TypeVar("_Number", int, float)


class Magnitudes(NamedTuple):
    """What one read of ``|x|`` gives."""

    peak: float = 0.0
    l1: float = 0.0
    norm: float = 0.0
    entropy: float = 0.0


def to_float(scalar: Tensor) -> float:
    """Return a reduction's value. A distributed tensor may hold only this rank's part of it."""
    return float(scalar.full_tensor() if hasattr(scalar, "full_tensor") else scalar)


def unit_scale(peak: float, dtype: torch.dtype) -> float:
    """Return a power of two that brings values up to ``peak`` near 1, itself safe in ``dtype``."""
    bound = 126 if dtype == torch.float32 else 1022
    return math.ldexp(1.0, _clamp(-math.frexp(peak)[1], -bound, bound))


def measure(tensor: Tensor) -> Magnitudes:
    """Return the tensor's magnitudes, with sums that cannot overflow on the way."""
    if tensor.numel() == 0:
        return Magnitudes()
    magnitude = tensor.to(arithmetic_dtype(tensor.dtype)).abs()
    peak = to_float(magnitude.max())
    if peak == 0:
        return Magnitudes()
    if not math.isfinite(peak):
        return Magnitudes(peak, peak, peak, math.nan)
    scale = unit_scale(peak, magnitude.dtype)
    magnitude.mul_(scale)
    l1 = to_float(magnitude.sum())
    squares = to_float(magnitude.square().sum())
    logs = magnitude.clamp_min(torch.finfo(magnitude.dtype).tiny).log_()
    entropy = math.log(l1) - to_float(logs.mul_(magnitude).sum()) / l1
    entropy = _clamp(entropy, 0.0, math.log(tensor.numel()))
    return Magnitudes(peak, l1 / scale, math.sqrt(squares) / scale, entropy)


@dataclass
class _Slot:
    rule: Rule
    param: Tensor
    grad: Tensor
    state: State
    magnitudes: Magnitudes = Magnitudes()  # noqa: RUF009 (immutable)


class PlainBatch:
    """The parameters that torch operations take in one step."""

    def __init__(self) -> None:
        self._slots: list[_Slot] = []
        self._reading: Reading | None = None

    def add(self, rule: Rule, param: Tensor, grad: Tensor, state: State) -> None:
        if has_values(param):
            self._slots.append(_Slot(rule, param, grad, state))

    @torch.no_grad()
    def measure(self) -> Reading:
        for slot in self._slots:
            slot.magnitudes = measure(slot.grad)
        self._reading = (
            math.hypot(*(slot.magnitudes.norm for slot in self._slots)),
            [slot.param for slot in self._slots if not math.isfinite(slot.magnitudes.l1)],
            "torch" if self._slots else None,
        )
        return self._reading

    @torch.no_grad()
    def update(self, clip: float) -> Reading:
        reading = self._reading or self.measure()
        for slot in self._slots:
            l1 = slot.magnitudes.l1
            if math.isfinite(l1) and not _is_negligible(slot.rule, l1 * clip):
                with torch.inference_mode() if slot.param.is_inference() else nullcontext():
                    _update(slot, clip)
        return reading


def _clamp(value: _Number, low: _Number, high: _Number) -> _Number:
    return min(max(value, low), high)


def _is_negligible(rule: Rule, clipped_l1: float) -> bool:
    uses_entropy = rule.entropy_weighting or rule.adaptive_parameters
    return uses_entropy and (clipped_l1 < rule.eps or clipped_l1 == 0)


def _adapt_beta(rule: Rule, beta: float, change: float, low: float, high: float) -> float:
    if not rule.adaptive_parameters:
        return beta
    if rule.centered:
        low, high = min(low, beta), max(high, beta)
    return _clamp(beta * (1 + change), low, high)


def _advance(slot: _Slot) -> tuple[float, float, float, float]:
    """Advance the tensor's scalars by one step. Return both betas and both bias corrections."""
    rule, scalars = slot.rule, slot.state["entropy_state"]
    mean, product1, product2 = scalars[:HISTORY_START].tolist()
    step = int(slot.state["step"].add_(1))
    entropy = max(slot.magnitudes.entropy, rule.min_entropy)
    normalized = entropy / math.log(max(slot.param.numel(), 2))
    if step == 1 or mean < 0:
        mean, product1, product2 = normalized, rule.beta1 ** (step - 1), rule.beta2 ** (step - 1)
    signal = normalized - mean if rule.centered else entropy
    beta1 = _adapt_beta(rule, rule.beta1, rule.beta1_adaptation * signal, 0.1, 0.99)
    beta2 = _adapt_beta(rule, rule.beta2, -rule.beta2_adaptation * signal, 0.9, 0.9999)

    scalars[0] = mean + (normalized - mean) * max(1 / step, 0.01)
    scalars[1] = product1 = product1 * beta1
    scalars[2] = product2 = product2 * beta2
    if rule.history_size:
        scalars[HISTORY_START + (step - 1) % rule.history_size] = entropy

    if not rule.bias_correction:
        return beta1, beta2, 1.0, 1.0
    if rule.centered and rule.adaptive_parameters:
        return beta1, beta2, 1 - product1, 1 - product2
    return beta1, beta2, 1 - beta1**step, 1 - beta2**step


def _weighted_gradient(slot: _Slot, clip: float, dtype: torch.dtype) -> Tensor:
    rule, magnitudes = slot.rule, slot.magnitudes
    scale = unit_scale(magnitudes.peak, dtype)
    weighted = slot.grad.to(dtype, copy=True).mul_(scale)
    if rule.entropy_weighting:
        weighted.mul_(weighted.abs().mul_(-rule.entropy_scaling / (magnitudes.l1 * scale)).exp_())
    return weighted.mul_((-clip if rule.maximize else clip) / scale)


def _update(slot: _Slot, clip: float) -> None:
    rule, param = slot.rule, slot.param
    exp_avg, exp_avg_sq = slot.state["exp_avg"], slot.state["exp_avg_sq"]
    limit = 2.0**63 if exp_avg.dtype == torch.float32 else 2.0**511
    weighted = _weighted_gradient(slot, clip, torch.promote_types(slot.grad.dtype, exp_avg.dtype))
    if slot.magnitudes.peak * clip > limit:
        weighted.clamp_(-limit, limit)

    beta1, beta2, c1, c2 = _advance(slot)
    exp_avg.mul_(beta1).add_(weighted, alpha=1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(weighted, weighted, value=1 - beta2)
    root_c2 = math.sqrt(c2)
    eps = max(rule.eps * root_c2, 1 / (limit * math.sqrt(1 - beta2)))
    descent = exp_avg / exp_avg_sq.sqrt().add_(eps)
    descent.mul_(rule.lr * root_c2 / c1).add_(param, alpha=rule.lr * rule.weight_decay)
    param.sub_(descent)
