"""Context managers that temporarily patch the parts of torch that have no hook."""

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter
# Where ``torch.jit.script`` compiles a module.
SCRIPTING = torch.jit._recursive, "create_script_module"


@contextlib.contextmanager
def noticing_host_reads(notice: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Tell ``notice`` of the reads of a tensor's values that call no operator.

    A TorchFunctionMode would see them too, but it switches off the layers' fast paths.
    """

    def read_on_host(name: str, method: Callable[..., Any], tensor: Tensor, **kwargs: Any) -> Any:
        values = method(tensor, **kwargs)
        notice(name, tensor)
        return values

    with contextlib.ExitStack() as patches:
        for name in ("tolist", "numpy"):
            replacement = partial(read_on_host, name, getattr(Tensor, name))
            patches.enter_context(_replacing(Tensor, name, replacement))
        yield


@contextlib.contextmanager
def noticing_functions(notice: Callable[[Any, tuple[Any, ...], Any], None]) -> Iterator[None]:
    """Tell ``notice`` of each of torch's functions that is called, its arguments and its result.

    Creating a parameter is reported as a call of ``nn.Parameter``.
    """

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            result = func(*args, **kwargs or {})
            notice(func, (*args, *(kwargs or {}).values()), result)
            return result

    def make_subclass(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        result = make(*args, **kwargs)
        # DTensor makes fake tensors to infer shapes, and one is unusable until it is initialized.
        if not isinstance(result, FakeTensor):
            notice(nn.Parameter, args[1:], result)
        return result

    replacement = partial(make_subclass, Tensor._make_subclass)
    with _replacing(Tensor, "_make_subclass", replacement), Watcher():
        yield


@contextlib.contextmanager
def noticing_inner_backwards(notice: Callable[[Node | None, Any], None]) -> Iterator[None]:
    """Tell ``notice`` of the node that starts a backward pass of its own, and of its roots."""

    def backward(run: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        notice(torch._C._current_autograd_node(), tensors)
        run(tensors, *args, **kwargs)

    with _replacing(torch.autograd, "backward", partial(backward, torch.autograd.backward)):
        yield


def before_loss_scaling(notice: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call ``notice`` whenever an enabled GradScaler is about to scale a loss."""

    def scale(method: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            notice()
        return method(scaler, *args, **kwargs)

    return _replacing(GradScaler, "scale", partial(scale, GradScaler.scale))


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    """Run ``torch.cond`` and ``while_loop`` as Python, so that their bodies are traced."""
    cond, loop = (
        importlib.import_module(f"torch._higher_order_ops.{name}")
        for name in ("cond", "while_loop")
    )
    with _replacing(cond, "cond_op", _branch), _replacing(loop, "while_loop_op", _loop):
        yield


def _branch(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


def _loop(condition: Any, body: Any, carried: Any, fixed: Any) -> Any:
    while condition(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried


@contextlib.contextmanager
def _replacing(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace an attribute for this thread only, inside the block.

    Other threads get the original, and so does code that keeps a reference after the block.
    """
    original, is_own = getattr(owner, name), name in vars(owner)
    threads = {threading.get_ident()}

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() in threads else original)(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(choose) if is_static else choose)
    try:
        yield
    finally:
        threads.clear()
        if is_own:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)


def leave_uncompiled(function: Callable[..., Any]) -> None:
    """Have the compiler pass over a function's own frame, and still compile what that calls."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
