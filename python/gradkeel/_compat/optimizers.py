"""What surrounds ``step``: hooks, the profiler, the compiler and a GradScaler."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler, OptState
from torch.autograd import Variable, profiler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run_eagerly(function: _Function) -> _Function:
    """As ``torch.compiler.disable``, without its slow import of the compiler."""
    return cast(_Function, _disable_dynamo(function))


def after_backward(function: Callable[[], None]) -> None:
    """From within a backward pass, have a function called when the pass is over."""
    Variable._execution_engine.queue_callback(function)


def wrap_step(func: Callable[..., Any]) -> Callable[..., Any]:
    """Return a step with hooks and a profiler label, as ``Optimizer.profile_hook_step`` does.

    Torch opens the label even with no profiler on, which takes longer than a small model's update.
    """
    observed = Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def wrapper(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
            or _profiler_enabled()
        )
        return (observed if is_observed else func)(optimizer, *args, **kwargs)

    return wrapper


def copy_without_state(optimizer: Optimizer, twin_of: Callable[[Tensor], Tensor]) -> Optimizer:
    """Return a new optimizer with the same settings and no hooks, for other parameters."""
    made = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        # A scheduler puts a wrapper of the original's step() on the instance.
        if name != "step":
            own = copy.copy(value) if isinstance(value, list | dict | set) else value
            vars(made)[name] = type(value)() if name.endswith("_hooks") else own
    made.state = defaultdict(dict)
    made.param_groups = [
        group | {"params": list(map(twin_of, group["params"]))} for group in optimizer.param_groups
    ]
    for group, own in zip(made.param_groups, optimizer.param_groups, strict=True):
        # On a GPU, torch defaults to foreach, which needs more memory. The replacement parameters
        # may be on the CPU, so set it explicitly.
        is_default = own.get("foreach", False) is None and not own.get("fused")
        if is_default and all(param.is_cuda for param in own["params"]):
            group["foreach"] = True
    return made


def scale_in_gradients(scaler: GradScaler, optimizer: Optimizer | None) -> Tensor | None:
    """Return the factor that gradients still carry, or None if they are unscaled."""
    if not scaler.is_enabled():
        return None
    states = scaler._per_optimizer_states
    # The scaler may know the optimizer only by a wrapper. Then any optimizer's unscale_ counts.
    relevant = [states[id(optimizer)]] if id(optimizer) in states else states.values()
    is_unscaled = any(state["stage"] is not OptState.READY for state in relevant)
    return None if is_unscaled else scaler._scale


def loss_scale_of(scaler: GradScaler | None) -> Tensor | float:
    """Like ``get_scale()``, but without synchronizing with the GPU."""
    scale = scaler._scale if scaler is not None and scaler.is_enabled() else None
    return 1.0 if scale is None else scale


def has_scaled_a_pending_loss(scaler: GradScaler) -> bool:
    """Whether a graph that has not been backpropagated yet holds on to the scale."""
    scale = getattr(scaler, "_scale", None)
    return scale is not None and scale._use_count() > 1


def scaling_left_to(optimizer: Optimizer | None) -> tuple[bool, Tensor | None]:
    """In a step, return whether a scaler has left skipping to a fused optimizer, and the scale."""
    may_skip = getattr(optimizer, "found_inf", None) is not None
    return may_skip, getattr(optimizer, "grad_scale", None)
