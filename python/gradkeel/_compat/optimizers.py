"""The wrappers around ``step``: hooks, the profiler, and the compiler."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._C._autograd import _profiler_enabled
from torch._compile import _disable_dynamo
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
