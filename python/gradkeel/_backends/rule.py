"""A group's settings, and the per-tensor part of BGE-Adam for many tensors at once.

This mirrors csrc/core/rule.h, which gives the reasons for the limits used here.
"""

import math
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradkeel._arguments import check_choice, check_count, check_flag, check_nonnegative, to_float
from gradkeel._backends.arrays import Array, columns_of, namespace_of
from gradkeel._backends.spikes import clip_spikes

# state["entropy_state"] holds the mean normalized entropy, the running products of both betas,
# and then a ring of recent entropies.
HISTORY_START = 3
# In place of an entropy that has not been measured. Real ones are never negative.
UNMEASURED = -1.0
_BETA1_RANGE, _BETA2_RANGE = (0.1, 0.99), (0.9, 0.9999)
# How far the random bits turn in a step: see Dither in csrc/core/codecs.h.
_MOMENT_TURN, _WEIGHT_TURN = 0.41421356237309503, 0.6180339887498949

_Number = Annotated[float, check_nonnegative]
_Flag = Annotated[bool, check_flag]
UPDATES = ("adam", "muon")


def _check_state_bits(name: str, value: object) -> int:
    if to_float(value) not in (32, 16, 8):
        raise ValueError(f"{name} must be 32, 16 or 8; got {value!r}")
    return int(to_float(value))


def _check_spike_clip(name: str, value: object) -> float | None:
    # At 1 or below, the mean of the clipped norms could only fall.
    if value is not None and not to_float(value) > 1:
        raise ValueError(
            f"{name} is a multiple of each parameter's usual gradient norm. It must be above 1, "
            f"such as 2.0, or None for no clipping; got {value!r}"
        )
    return None if value is None else to_float(value)


def _checked_for_muon(_: str, value: object) -> object:
    """Leave the check to ``Rule.for_muon``. Other groups may have such a key for their own ends."""
    return value


class Rule(NamedTuple):
    """One parameter group's checked settings. The kernels read them by name.

    An annotated field is a key of the group, with its check and its default. ``lr`` and the betas
    may be tensors on a GPU, which the host has not read: then ``has_tensors`` is set.
    """

    lr: float | Tensor = 1e-3
    beta1: float | Tensor = 0.9
    beta2: float | Tensor = 0.999
    has_tensors: bool = False
    eps: _Number = 1e-8
    weight_decay: _Number = 0.01
    entropy_mode: Annotated[str, partial(check_choice, choices=("centered", "absolute"))] = (
        "centered"
    )
    entropy_scaling: _Number = 0.1
    beta1_adaptation: _Number = 0.05
    beta2_adaptation: _Number = 0.05
    min_entropy: _Number = 1e-6
    bias_correction: _Flag = True
    entropy_weighting: _Flag = True
    adaptive_parameters: _Flag = True
    maximize: _Flag = False
    max_entropy_history: Annotated[int, partial(check_count, low=0, high=1_000_000)] = 100
    single_pass: _Flag = False
    state_bits: Annotated[int, _check_state_bits] = 32
    spike_clip: Annotated[float | None, _check_spike_clip] = None
    update: Annotated[str, partial(check_choice, choices=UPDATES)] = "adam"
    momentum: Annotated[float, _checked_for_muon] = 0.95
    stacked: Annotated[bool | None, _checked_for_muon] = None

    @property
    def is_muon(self) -> bool:
        return self.update == "muon"

    @property
    def centered(self) -> bool:
        return self.entropy_mode == "centered"

    def for_muon(self) -> "Rule":
        """Return the rule that plans a Muon step, with ``momentum`` as a fixed first beta."""
        if not 0 <= (momentum := to_float(self.momentum)) < 1:
            raise ValueError(f"momentum must be at least 0 and below 1; got {self.momentum!r}")
        return self._replace(
            beta1=momentum,
            momentum=momentum,
            stacked=None if self.stacked is None else check_flag("stacked", self.stacked),
            bias_correction=False,
            entropy_weighting=False,
            adaptive_parameters=False,
            single_pass=False,
        )

    def on(self, gpu: torch.device) -> "Rule":
        """Return the rule with its tensors on this GPU."""
        if not self.has_tensors:
            return self
        return Rule._make(x.to(gpu) if isinstance(x, Tensor) else x for x in self)


class Plan(NamedTuple):
    """The coefficients of an update, as in csrc/core/element.h. A skip's plan changes nothing."""

    is_stepped: Array
    prescale: Array
    gain: Array
    falloff: Array
    one_minus_beta1: Array
    one_minus_beta2: Array
    step_size: Array
    eps: Array
    decay: Array
    moment_phase: Array
    weight_phase: Array


def gradient_limit(dtype: torch.dtype) -> float:
    """Return the size at which gradients saturate, for arithmetic in this type."""
    return 2.0**63 if dtype == torch.float32 else 2.0**511


def entropy_of(l1: Array, mean_log: Array, log_numel: Array) -> Array:
    xp = namespace_of(l1)
    return xp.where(l1 == 0, 0, xp.minimum(xp.maximum(xp.log(l1) - mean_log, 0), log_numel))


def is_in_range(rule: Rule, step: Tensor, scalars: Tensor) -> Array:
    """Return for each tensor whether the settings and the state that a GPU holds are valid."""
    lr, beta1, beta2 = _scheduled(rule, step)
    products = scalars[:, 1:HISTORY_START]
    return (
        ((lr >= 0) & lr.isfinite() & (beta1 >= 0) & (beta1 < 1) & (beta2 >= 0) & (beta2 < 1))
        & ((step >= 0) & (step < 2**53) & scalars[:, 0].isfinite())
        & ((products >= 0) & (products <= 1)).all(dim=1)
    )


def exchange_sums(rule: Rule, previous: Array, table: Array, factors: Array) -> Array:
    """Store this step's sums in ``previous``, and return the sums that a single pass uses."""
    xp, sums = namespace_of(table), table[:, :3]
    steering = xp.where(_can_steer(rule, previous), previous, sums)
    kept = xp.where(_can_steer(rule, sums), sums, 0)
    previous[:] = xp.where(xp.isfinite(factors)[:, None], kept, previous)
    return steering


def _can_steer(rule: Rule, sums: Array) -> Array:
    xp, l1 = namespace_of(sums), sums[:, :1]
    lowest = rule.eps if rule.entropy_weighting or rule.adaptive_parameters else 0
    return (l1 > 0) & (l1 >= lowest) & xp.isfinite(l1) & xp.isfinite(sums[:, 2:])


def advance(
    rule: Rule,
    steps: Array,
    scalars: Array,
    table: Array,
    sizes: Array,
    factors: Array,
    dtype: torch.dtype,
    spike_states: Array = None,
) -> Plan:
    """Advance the scalars in the state of each tensor in place, and plan its update.

    Every argument but the rule and the moments' arithmetic type has a row for each tensor.
    """
    step, numel, factor = map(columns_of, (steps, sizes, factors))
    l1, norm, mean_log = columns_of(table[:, :3])
    mean, product1, product2 = columns_of(scalars[:, :HISTORY_START])
    xp = namespace_of(step)
    scaled_l1 = l1 * factor
    is_stepped = xp.isfinite(scaled_l1)
    if rule.entropy_weighting or rule.adaptive_parameters:
        is_stepped &= scaled_l1 >= rule.eps if rule.eps else scaled_l1 > 0
    if rule.spike_clip:
        factor = factor * clip_spikes(rule.spike_clip, spike_states, norm * factor, is_stepped)

    log_numel = xp.log(xp.maximum(numel, 1))
    entropy = xp.maximum(entropy_of(l1, mean_log, log_numel), rule.min_entropy)
    normalized = entropy / xp.maximum(log_numel, math.log(2))
    lr, beta1, beta2 = _scheduled(rule, step)
    missed_steps = _is_too_large(product1, step, beta1, _BETA1_RANGE)
    if xp.may_hold(missed_steps):
        missed_steps &= _is_too_large(product2, step, beta2, _BETA2_RANGE)
    if xp.may_hold(is_first := (step == 0) | (mean < 0) | missed_steps):
        mean = xp.where(is_first, normalized, mean)
        product1 = xp.where(is_first, beta1**step, product1)
        product2 = xp.where(is_first, beta2**step, product2)

    count, surprise = step + 1, normalized - mean
    if rule.adaptive_parameters:
        signal = surprise if rule.centered else entropy
        beta1 = _adapt_beta(rule, beta1, rule.beta1_adaptation * signal, _BETA1_RANGE)
        beta2 = _adapt_beta(rule, beta2, -rule.beta2_adaptation * signal, _BETA2_RANGE)
    product1, product2 = product1 * beta1, product2 * beta2
    mean = mean + surprise * xp.maximum(1 / count, 0.01)
    _record(rule, steps, scalars, is_stepped, xp.table([mean, product1, product2, entropy]))

    if not rule.bias_correction:
        product1 = product2 = xp.full_like(step, 0)
    elif not (rule.centered and rule.adaptive_parameters):
        product1, product2 = beta1**count, beta2**count
    root_c2, limit = xp.sqrt(1 - product2), gradient_limit(dtype)
    prescale = xp.where(norm >= limit, 1 / limit, xp.full_like(norm, 1))
    # In units of log 2, because torch's exp2 is faster than its exp.
    scaling = rule.entropy_scaling / math.log(2)
    falloff = -xp.minimum(scaling / xp.maximum(l1 * prescale, 5e-324), torch.finfo(dtype).max)
    if rule.is_muon:
        beta2 = xp.full_like(step, math.nan)
    plan = Plan(
        is_stepped=xp.full_like(step, 1),
        prescale=prescale,
        gain=(-factor if rule.maximize else factor) / prescale,
        falloff=falloff,
        one_minus_beta1=1 - beta1,
        one_minus_beta2=(rest := 1 - beta2),
        step_size=lr * root_c2 / (1 - product1),
        eps=xp.maximum(rule.eps * root_c2, 1 / (limit * xp.sqrt(rest))),
        decay=lr * rule.weight_decay,
        moment_phase=_phase(count, _MOMENT_TURN),
        weight_phase=_phase(count, _WEIGHT_TURN),
    )
    if xp.may_hold(~is_stepped):
        return Plan._make(xp.where(is_stepped, *pair) for pair in zip(plan, _SKIP, strict=True))
    return plan


_SKIP = Plan(
    0,
    prescale=1,
    gain=0,
    falloff=0,
    one_minus_beta1=0,
    one_minus_beta2=0,
    step_size=0,
    eps=1,
    decay=0,
    moment_phase=0,
    weight_phase=0,
)


def _phase(step: Array, turn: float) -> Array:
    """Return the fractional part of ``step * turn`` as a whole number of 16 bits."""
    return step * turn % 1 * 2**16 // 1


def _scheduled(rule: Rule, like: Array) -> list[Array]:
    """Return ``lr`` and both betas, with a value for each tensor."""
    return [
        x.double().reshape(1).expand_as(like)
        if isinstance(x, Tensor)
        else namespace_of(like).full_like(like, x)
        for x in (rule.lr, rule.beta1, rule.beta2)
    ]


def _is_too_large(product: Array, step: Array, beta: Array, bounds: tuple[float, float]) -> Array:
    """Whether the product is too large for ``step``, so another optimizer must have stepped."""
    xp = namespace_of(step)
    return product > xp.exp(
        xp.maximum(step * (xp.maximum(beta, bounds[1]) - 1) + 1e-9, math.log(1e-30))
    )


def _adapt_beta(rule: Rule, beta: Array, change: Array, bounds: tuple[float, float]) -> Array:
    xp, (low, high) = namespace_of(beta), bounds
    if rule.centered:
        low, high = xp.minimum(beta, low), xp.maximum(beta, high)
    return xp.minimum(xp.maximum(beta * (1 + change), low), high)


def _record(rule: Rule, steps: Array, scalars: Array, is_stepped: Array, new: Array) -> None:
    """Write the state of the tensors that are stepped. ``new`` has its header, then the entropy."""
    size = rule.max_entropy_history
    if isinstance(scalars, Tensor):
        updated = scalars.clone()
        updated[:, :HISTORY_START] = new[:, :HISTORY_START]
        if size:
            places = HISTORY_START + torch.where(is_stepped, steps % size, 0).long()
            updated.scatter_(1, places[:, None], new[:, HISTORY_START:])
        torch.where(is_stepped[:, None], updated, scalars, out=scalars)
    else:
        for row in np.flatnonzero(is_stepped).tolist():
            scalars[row, :HISTORY_START] = new[row, :HISTORY_START]
            if size:
                scalars[row, HISTORY_START + int(steps[row]) % size] = new[row, HISTORY_START]
    steps += is_stepped
