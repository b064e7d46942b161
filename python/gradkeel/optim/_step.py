"""One optimizer step: sort the parameters among the back ends, check them all, then write."""

import math
from collections.abc import MutableMapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradkeel._backends.native import NativeBatch
from gradkeel._backends.plain import PlainBatch
from gradkeel._backends.rule import State
from gradkeel.optim._parameters import ParameterFault, check_steppable, describe, takes_kernel
from gradkeel.optim._settings import Group, Policy, read_rules
from gradkeel.optim._state import check_state, fit_state

# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_CLIP_EPS = 1e-6


class StepOutcome(NamedTuple):
    grad_norm: float
    nonfinite: list[Tensor]
    backends: list[str]


def run_step(
    groups: Sequence[Group], state: MutableMapping[Tensor, State], policy: Policy
) -> StepOutcome:
    """Step every parameter that has a gradient, as far as the policy allows."""
    batches = _gather(groups, state, policy.backend)
    if not policy.skips_whole_step:
        for batch in batches:
            batch.update(1.0)
        return _outcome(batches)

    for batch in batches:
        batch.measure()
    outcome = _outcome(batches)
    if not outcome.nonfinite:
        max_norm = math.inf if policy.max_grad_norm is None else policy.max_grad_norm
        clip = min(1.0, max_norm / (outcome.grad_norm + _CLIP_EPS))
        for batch in batches:
            batch.update(clip)
    return outcome


def _gather(
    groups: Sequence[Group], state: MutableMapping[Tensor, State], backend: str
) -> list[NativeBatch | PlainBatch]:
    native, plain = NativeBatch(), PlainBatch()
    checked = []
    for group, rule in zip(groups, read_rules(groups), strict=True):
        params = list(group["params"])
        # After the first step, the kernels usually take everything here.
        for param in params if backend == "torch" else native.add_group(rule, params, state):
            if (grad := param.grad) is None:
                continue
            try:
                check_steppable(param, grad)
                check_state(param, state.get(param, {}))
                batch = native if takes_kernel(param, grad, backend) else plain
            except ParameterFault as fault:
                raise RuntimeError(f"cannot step {describe(groups, param)}: {fault}") from None
            checked.append((batch, rule, param, grad))

    for batch, rule, param, grad in checked:
        param_state = state.setdefault(param, {})
        param_state.update(fit_state(param, param_state, rule))
        batch.add(rule, param, grad, param_state)
    return [batch for batch in (native, plain) if batch]


def _outcome(batches: list[NativeBatch | PlainBatch]) -> StepOutcome:
    return StepOutcome(
        math.hypot(*[batch.norm() for batch in batches]),
        [param for batch in batches for param in batch.nonfinite()],
        [batch.name for batch in batches],
    )
