"""Deciding whether the native kernels support a tensor, and warning when a GPU cannot use them."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradkeel._backends import cuda, self_check
from gradkeel._compat.tensors import is_plain
from gradkeel._distributed import local
from gradkeel._errors import warn
from gradkeel._tensors import is_on_gpu

_announced: set[str] = set()


def why_no_kernel(tensor: Tensor) -> str | None:
    """Return what keeps the tensor from the native kernels in any layout, or None."""
    if not is_plain(tensor):
        return f"it is a {type(tensor).__name__}, a tensor subclass with no storage of its own"
    if tensor.is_cuda:
        return why_no_kernels_on(tensor.device)
    return None if tensor.is_cpu else f"it is on {tensor.device}"


@functools.cache
def why_no_kernels_on(gpu: torch.device) -> str | None:
    """Return why this GPU cannot use the kernels, or None. The first call tests them there."""
    if torch.version.hip:
        return "gradkeel has no kernels for ROCm"
    if cuda.WHY_ABSENT:
        return cuda.WHY_ABSENT
    try:
        with _waiting_allowed():
            fault = self_check.find_fault(gpu)
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernels.
    except RuntimeError as error:
        fault = str(error)
    return fault and f"the CUDA kernels failed their self-check on {gpu} ({fault})"


def check_gpus_of(params: Iterable[Tensor]) -> None:
    """Run the self-checks now. They synchronize, so they should not be left to the first step."""
    for gpu in {part.device for part in map(local, params) if is_on_gpu(part)}:
        why_no_kernels_on(gpu)


def announce_fallback(gpu: torch.device) -> None:
    """Warn, once for each reason, if this GPU cannot use the kernels."""
    reason = why_no_kernels_on(gpu)
    if reason and reason not in _announced:
        _announced.add(reason)
        remedy = (
            "Pass backend='torch' to use them without this warning"
            if torch.version.hip
            else "To get the CUDA kernels, reinstall gradkeel with GRADKEEL_CUDA=ON and an nvcc "
            "that matches torch's CUDA version, then check the result with `gradkeel doctor`"
        )
        warn(
            "gradkeel is falling back to slower torch operations for CUDA tensors, because "
            f"{reason}. {remedy}"
        )


@contextlib.contextmanager
def _waiting_allowed() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
