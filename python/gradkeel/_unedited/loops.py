"""Wrappers that observe the parts of a training loop for which PyTorch has no global hook."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradkeel._compat.modules import without_own_hooks
from gradkeel._compat.patches import SCRIPTING, LoaderIterator, leave_uncompiled


class LoopObserver(Protocol):
    """Receives the events of a training loop. Its methods must not raise."""

    def see_batch(self, iterator: object, batch: Any) -> None:
        """A DataLoader has yielded this batch. The batch is None when the loader is exhausted."""

    def see_scaling(self, scaler: GradScaler) -> None: ...

    def see_backward(self, loss: Any) -> None:
        """A backward pass is about to start from this loss, without ``grad_tensors``."""

    def see_clipping(self, params: list[Tensor], max_norm: float | None) -> None: ...

    def see_scaler_update(self) -> None: ...

    def see_exit(self, code: object) -> None:
        """``sys.exit`` was called. An atexit handler has no other way to learn the code."""


def observe_loops(observer: LoopObserver) -> None:
    """Wrap torch's functions for the rest of the process's life."""

    def fetch(original: Callable[..., Any], iterator: object) -> Any:
        batch = None
        try:
            batch = original(iterator)
        finally:
            observer.see_batch(iterator, batch)
        return batch

    def scale(original: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        observer.see_scaling(scaler)
        return original(scaler, *args, **kwargs)

    def update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        observer.see_scaler_update()
        return original(*args, **kwargs)

    def backward(
        original: Callable[..., Any], tensors: Any, grad_tensors: Any = None, *args: Any, **kw: Any
    ) -> Any:
        if grad_tensors is None:  # The inner pass of a reentrant checkpoint has grad_tensors.
            observer.see_backward(tensors)
        return original(tensors, grad_tensors, *args, **kw)

    def clip(
        original: Callable[..., Any], parameters: Tensor | Iterable[Tensor], *args: Any, **kw: Any
    ) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        is_by_norm = "norm" in original.__name__ and len(args) < 2 and "norm_type" not in kw
        observer.see_clipping(params, kw.get("max_norm", *args[:1]) if is_by_norm else None)
        return original(params, *args, **kw)

    def script(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        with without_own_hooks(model):  # TorchScript would try to compile our hooks too.
            return original(model, *args, **kwargs)

    def exit(original: Callable[..., Any], code: object = None) -> Any:
        observer.see_exit(code)
        return original(code)

    _wrap([sys], "exit", exit)
    _wrap([SCRIPTING[0]], SCRIPTING[1], script)
    _wrap([LoaderIterator], "__next__", fetch)
    _wrap([GradScaler], "scale", scale)
    _wrap([GradScaler], "update", update)
    _wrap([torch.autograd], "backward", backward)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _wrap([torch.nn.utils, sys.modules["torch.nn.utils.clip_grad"]], name, clip)


def _wrap(owners: list[Any], name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Calling the observer would cause a graph break.
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    leave_uncompiled(wrapped)
    leave_uncompiled(wrapper)
    for owner in owners:
        setattr(owner, name, wrapped)
