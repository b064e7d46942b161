"""What cannot be right together with a step in the backward pass, and the remedies."""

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
    "Add up the losses for one backward pass, and to accumulate gradients, wrap only the last "
    "micro-batch in step_in_backward()."
)
_OR_ORDINARY = "or call step() without step_in_backward()"


def checked_policy(groups: Sequence[Group]) -> Policy:
    """Return the policy, unless it needs all gradients at once or a setting is bad."""
    policy = read_policy(groups)
    if policy.max_grad_norm is not None:
        _refuse(
            "max_grad_norm needs all gradients before the first update. Pass spike_clip=2.0 in "
            f"its place, {_OR_ORDINARY}"
        )
    if policy.skips_whole_step:
        _refuse(
            f"nonfinite={policy.nonfinite!r} needs all gradients before the first update. Pass "
            f"nonfinite='skip_tensor', with max_consecutive_skips=1 to raise, {_OR_ORDINARY}"
        )
    for index, group in enumerate(groups):
        read_rule(group, index, wait=False)
    return policy


class Surroundings:
    """Checks what an optimizer is used with.

    Neither DDP nor a GradScaler leaves a mark on the parameters. Searching all objects for them is
    slow, so that is repeated only if one has been made or a group has been added.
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
            "DistributedDataParallel (DDP) and FSDP1 reduce a gradient only after its parameter "
            f"would be stepped. Use FSDP2 (torch.distributed.fsdp.fully_shard), {_OR_ORDINARY}"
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
        _refuse(f"the last such block was not followed by optimizer.step(). {ONE_PASS_ONLY}")


def accumulated_twice(groups: Sequence[Group], param: Tensor) -> str:
    return (
        f"the gradient of {describe(groups, param)} was accumulated twice in one step, and "
        f"step_in_backward() has already stepped it on the first part. {ONE_PASS_ONLY} If the "
        "parameter is shared with a checkpointed block, pass use_reentrant=False. If an "
        "exception cut the last backward pass short, call optimizer.step() before the next"
    )


def _refuse(reason: str) -> NoReturn:
    raise UnusableError(f"cannot use step_in_backward(): {reason}")
