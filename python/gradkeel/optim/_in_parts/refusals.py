"""Errors for settings and wrappers that cannot work with step_in_backward()."""

import weakref
from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradkeel._backends import is_capturing
from gradkeel._compat.deepspeed import partitioning_of
from gradkeel._compat.optimizers import has_scaled_a_pending_loss
from gradkeel._compat.wrappers import is_flattened_by_fsdp1
from gradkeel._errors import UnusableError
from gradkeel._tracing import census_of, instances_of, wrappers_around
from gradkeel.optim._in_parts.open_step import OpenStep
from gradkeel.optim._parameters import ParameterFault, check_parameter, describe
from gradkeel.optim._settings import Group, Policy, read_policy, read_rule

ONE_PASS_ONLY = (
    "Add up the losses and call backward() once. To accumulate gradients, wrap only the last "
    "micro-batch in step_in_backward()."
)
_OR_ORDINARY = "or call step() without step_in_backward()"


def checked_policy(groups: Sequence[Group]) -> Policy:
    """Return the policy, unless it needs all gradients at once or a setting is bad."""
    policy = read_policy(groups)
    if policy.max_grad_norm is not None:
        _refuse(
            "max_grad_norm needs all gradients before the first update. Pass spike_clip=2.0 "
            f"instead, {_OR_ORDINARY}"
        )
    if policy.skips_whole_step:
        _refuse(
            f"nonfinite={policy.nonfinite!r} needs all gradients before the first update. Pass "
            "nonfinite='skip_tensor' (add max_consecutive_skips=1 to make step() raise on a NaN or "
            f"inf), {_OR_ORDINARY}"
        )
    for index, group in enumerate(groups):
        read_rule(group, index, wait=False)
    return policy


class Surroundings:
    """Checks that the optimizer is not used with a wrapper that step_in_backward() cannot support.

    Neither DDP nor a GradScaler leaves a mark on the parameters. Searching all Python objects for
    them is slow, so the search is repeated only after a new instance or parameter group appears.
    """

    def __init__(self) -> None:
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._census: tuple[int, ...] = ()

    def check(self, optimizer: Optimizer) -> None:
        if is_capturing():
            _refuse("it cannot be captured in a CUDA graph. Capture an ordinary step()")
        if partitioning_of(optimizer):
            _refuse("DeepSpeed steps the optimizer itself. Use the engine's backward() and step()")
        groups = optimizer.param_groups
        census = census_of(DistributedDataParallel), census_of(GradScaler), len(groups)
        if census != self._census:
            _check_parameters(groups)
            self._scalers, self._census = weakref.WeakSet(instances_of(GradScaler)), census
        if any(map(has_scaled_a_pending_loss, self._scalers)):
            refuse_scaler()


def _check_parameters(groups: Sequence[Group]) -> None:
    params = [param for group in groups for param in group["params"] if param.requires_grad]
    if any(map(is_flattened_by_fsdp1, params)) or wrappers_around(params):
        _refuse(
            "DistributedDataParallel (DDP) and FSDP1 would reduce a gradient across ranks only "
            "after its parameter had been updated. Use FSDP2 (torch.distributed.fsdp.fully_shard), "
            f"{_OR_ORDINARY}"
        )
    for param in params:
        try:
            check_parameter(param)
        except ParameterFault as fault:
            raise UnusableError(f"cannot step {describe(groups, param)}: {fault}") from None


def refuse_scaler() -> NoReturn:
    _refuse(
        "an enabled GradScaler must unscale and check all gradients before the first update. "
        f"Train in bfloat16, which needs no GradScaler, {_OR_ORDINARY}"
    )


def refuse_unclosed(step: OpenStep) -> None:
    if step.stepped:
        _refuse(
            "the previous step_in_backward() block was not followed by optimizer.step(). "
            f"{ONE_PASS_ONLY}"
        )


def accumulated_twice(groups: Sequence[Group], param: Tensor) -> str:
    return (
        f"the gradient of {describe(groups, param)} was accumulated twice in one step, and "
        "step_in_backward() has already updated the parameter from the first contribution. "
        f"{ONE_PASS_ONLY} If the parameter is shared with a block under activation checkpointing, "
        "pass use_reentrant=False to checkpoint(). If an exception interrupted the last backward "
        "pass, call optimizer.step() before the next backward pass"
    )


def _refuse(reason: str) -> NoReturn:
    raise UnusableError(f"cannot use step_in_backward(): {reason}")
