"""BGE-Adam in plain torch operations, for any device and tensor type. It waits at every tensor.

It follows csrc/core/rule.h and element.h, which give the reasons for the limits used here.
"""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from gradkeel._backends.residuals import exact_weights, store_weights
from gradkeel._backends.rule import HISTORY_START, Magnitudes, Part, Reading, Rule
from gradkeel._backends.summary import measure, summarize_plain, unit_scale
from gradkeel._tensors import gradient_limit


class PlainBatch:
    """The parameters that torch operations take in one step. Its methods are NativeBatch's."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._magnitudes: list[Magnitudes] = []
        self._betas: dict[int, tuple[float, float]] = {}

    def __len__(self) -> int:
        return len(self._parts)

    def add(self, part: Part) -> None:
        self._parts.append(part)

    def params(self) -> list[Tensor]:
        return [part.param for part in self._parts]

    def observe(self) -> None:
        """Nothing to do: torch operations read a gradient once for each figure anyway."""

    def observations(self) -> Tensor:
        rows = [
            [*summarize_plain(part.grad), *self._betas.get(index, (math.nan, math.nan))]
            for index, part in enumerate(self._parts)
        ]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    def magnitudes(self) -> list[Magnitudes]:
        return self._magnitudes

    def set_magnitudes(self, magnitudes: list[Magnitudes]) -> Reading:
        self._magnitudes = magnitudes
        return self.measure()

    @torch.no_grad()
    def measure(self) -> Reading:
        self._magnitudes = self._magnitudes or [measure(part.grad) for part in self._parts]
        measured = zip(self._parts, self._magnitudes, strict=True)
        return (
            math.hypot(*(grad.norm for grad in self._magnitudes)),
            [part.param for part, grad in measured if not math.isfinite(grad.l1)],
            "torch" if self._parts else None,
        )

    @torch.no_grad()
    def update(self, clip: float) -> Reading:
        reading = self.measure()
        for index, (part, grad) in enumerate(zip(self._parts, self._magnitudes, strict=True)):
            if math.isfinite(grad.l1) and not _is_negligible(part.rule, grad.l1 * clip):
                with torch.inference_mode() if part.values.is_inference() else nullcontext():
                    self._betas[index] = _update(part, grad, clip)
                torch.autograd.graph.increment_version(part.param)
        return reading


def _is_negligible(rule: Rule, clipped_l1: float) -> bool:
    uses_entropy = rule.entropy_weighting or rule.adaptive_parameters
    return uses_entropy and (clipped_l1 < rule.eps or clipped_l1 == 0)


def _adapt_beta(rule: Rule, beta: float, change: float, low: float, high: float) -> float:
    if not rule.adaptive_parameters:
        return beta
    if rule.centered:
        low, high = min(low, beta), max(high, beta)
    return min(max(beta * (1 + change), low), high)


def _advance(part: Part, grad: Magnitudes) -> tuple[float, float, float, float]:
    """Advance the tensor's scalars by one step. Return both betas and both bias corrections."""
    rule, scalars = part.rule, part.state["entropy_state"]
    mean, product1, product2 = scalars[:HISTORY_START].tolist()
    step = int(part.state["step"].add_(1))
    entropy = max(grad.entropy(part.param.numel()), rule.min_entropy)
    normalized = entropy / math.log(max(part.param.numel(), 2))
    missed_steps = all(
        product > 1e-30 and math.log(product) > (step - 1) * (beta - 1) + 1e-9
        for product, beta in (
            (product1, max(rule.beta1, 0.99)),
            (product2, max(rule.beta2, 0.9999)),
        )
    )
    if step == 1 or mean < 0 or missed_steps:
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


def _weighted_gradient(part: Part, grad: Magnitudes, clip: float, dtype: torch.dtype) -> Tensor:
    rule, scale = part.rule, unit_scale(grad.norm, dtype)
    weighted = part.grad.to(dtype, copy=True).mul_(scale)
    if rule.entropy_weighting:
        weighted.mul_(weighted.abs().mul_(-rule.entropy_scaling / (grad.l1 * scale)).exp_())
    return weighted.mul_((-clip if rule.maximize else clip) / scale)


def _update(part: Part, grad: Magnitudes, clip: float) -> tuple[float, float]:
    """Step a part, and return the betas that it used."""
    rule, values, state = part.rule, part.values, part.state
    exp_avg, exp_avg_sq = state["exp_avg"], state["exp_avg_sq"]
    limit = gradient_limit(exp_avg.dtype)
    dtype = torch.promote_types(part.grad.dtype, exp_avg.dtype)
    weighted = _weighted_gradient(part, grad, clip, dtype)
    if grad.norm * clip > limit:
        weighted.clamp_(-limit, limit)

    beta1, beta2, c1, c2 = _advance(part, grad)
    exp_avg.mul_(beta1).add_(weighted, alpha=1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(weighted, weighted, value=1 - beta2)
    root_c2 = math.sqrt(c2)
    eps = max(rule.eps * root_c2, 1 / (limit * math.sqrt(1 - beta2)))
    descent = exp_avg / exp_avg_sq.sqrt().add_(eps)

    residual = state.get("residual")
    weights = values if residual is None else exact_weights(values, residual)
    descent.mul_(rule.lr * root_c2 / c1)
    weights.sub_(descent.add_(weights.nan_to_num(), alpha=rule.lr * rule.weight_decay))
    if residual is not None:
        store_weights(weights, values, residual)
    return beta1, beta2
