"""One optimizer step: sort the parameters among the back ends, check them all, then write."""

import math
from collections.abc import MutableMapping, Sequence

from torch import Tensor

from gradkeel._backends.native import NativeBatch
from gradkeel._backends.plain import PlainBatch
from gradkeel._backends.rule import Reading, Rule, State
from gradkeel.optim._parameters import ParameterFault, check_steppable, describe, takes_kernel
from gradkeel.optim._settings import Group, Policy, read_rule_of
from gradkeel.optim._state import check_state, fit_state

# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_CLIP_EPS = 1e-6


class _MixedBatch:
    """Both back ends, as one."""

    def __init__(self, native: NativeBatch, plain: PlainBatch) -> None:
        self._native, self._plain = native, plain

    def measure(self) -> Reading:
        return self._merge(self._native.measure(), self._plain.measure())

    def update(self, clip: float) -> Reading:
        return self._merge(self._native.update(clip), self._plain.update(clip))

    @staticmethod
    def _merge(first: Reading, second: Reading) -> Reading:
        name = "mixed" if first[2] and second[2] else first[2] or second[2]
        return math.hypot(first[0], second[0]), first[1] + second[1], name


def run_step(
    groups: Sequence[Group], state: MutableMapping[Tensor, State], policy: Policy
) -> Reading:
    """Step every parameter that has a gradient, as far as the policy allows."""
    native = NativeBatch()
    unprepared = []
    for index, group in enumerate(groups):
        rule, params = read_rule_of(index, group), group["params"]
        if policy.backend != "torch":
            # After the first step, the kernels usually take everything here.
            params = native.add_group(rule, params, state)
        if params:
            unprepared.append((rule, params))
    batch = _prepare(unprepared, native, groups, state, policy) if unprepared else native

    if not policy.skips_whole_step:
        return batch.update(1.0)
    norm, culprits, _ = reading = batch.measure()
    if not culprits:
        max_norm = policy.max_grad_norm or math.inf
        batch.update(min(1.0, max_norm / (norm + _CLIP_EPS)))
    return reading


def _prepare(
    unprepared: list[tuple[Rule, list[Tensor]]],
    native: NativeBatch,
    groups: Sequence[Group],
    state: MutableMapping[Tensor, State],
    policy: Policy,
) -> _MixedBatch:
    plain = PlainBatch()
    checked = []
    for rule, params in unprepared:
        for param in params:
            if (grad := param.grad) is None:
                continue
            try:
                check_steppable(param, grad)
                check_state(param, state.get(param, {}))
                batch = native if takes_kernel(param, grad, policy.backend) else plain
            except ParameterFault as fault:
                raise RuntimeError(f"cannot step {describe(groups, param)}: {fault}") from None
            checked.append((batch, rule, param, grad))

    for batch, rule, param, grad in checked:
        param_state = state.setdefault(param, {})
        param_state.update(fit_state(param, param_state, rule))
        batch.add(rule, param, grad, param_state)
    return _MixedBatch(native, plain)
