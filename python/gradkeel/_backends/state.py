"""The description of a parameter's state: its keys, and their types and shapes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradkeel._backends.protocol import State
from gradkeel._backends.rule import UNMEASURED, Rule
from gradkeel._compat.tensors import distributed_like
from gradkeel._distributed import is_distributed, local
from gradkeel._tensors import has_float64, is_on_gpu

_CPU = torch.device("cpu")


class StateEntry(NamedTuple):
    """One key of the state.

    Attributes:
        dtype: The storage type for a parameter, or None if it has no such entry.
        initial: The first value of an entry that has no value for each element. Without one, the
            entry starts as zeros with the parameter's shape, layout and placement.
        saved_dtype: The type in a checkpoint, if it may differ from the storage type.
        is_extra: Whether AdamW lacks it, so that it can be made afresh.
    """

    dtype: Callable[[Tensor], torch.dtype | None]
    initial: Callable[[Rule], float | list[float]] | None = None
    saved_dtype: torch.dtype | None = None
    is_extra: bool = False


def _moment_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


STATE = {
    # A float32 count would stop at 2^24.
    "step": StateEntry(lambda _: torch.float64, initial=lambda _: 0.0),
    "exp_avg": StateEntry(_moment_dtype),
    "exp_avg_sq": StateEntry(_moment_dtype),
    # Neither gloo nor NCCL can gather int16.
    "residual": StateEntry(
        lambda param: torch.int16 if param.dtype.itemsize == 2 else None,
        saved_dtype=torch.int32,
        is_extra=True,
    ),
    # Lightning moves all state but `step` to the parameter's device, which may not have float64.
    "entropy_state": StateEntry(
        lambda param: torch.float64 if has_float64(param.device) else torch.float32,
        initial=lambda rule: [UNMEASURED, 1.0, 1.0] + [UNMEASURED] * rule.max_entropy_history,
        saved_dtype=torch.float64,
        is_extra=True,
    ),
}
ELEMENT_KEYS = tuple(key for key, entry in STATE.items() if not entry.initial)
EXTRA_KEYS = tuple(key for key, entry in STATE.items() if entry.is_extra)
MOMENTS = tuple(key for key in ELEMENT_KEYS if key not in EXTRA_KEYS)


def device_of_scalars(param: Tensor) -> torch.device:
    """Return the parameter's GPU, which works on them without the host, or else the CPU."""
    values = local(param)
    return values.device if is_on_gpu(values) else _CPU


def new_entry(key: str, param: Tensor, rule: Rule) -> Tensor:
    entry = STATE[key]
    if entry.initial is None:
        zeros = torch.zeros_like(local(param).detach(), dtype=entry.dtype(param))
        return distributed_like(param, zeros) if is_distributed(param) else zeros
    values = torch.tensor(entry.initial(rule), dtype=entry.dtype(param), device=_CPU)
    return values.to(device_of_scalars(param), non_blocking=True)


def new_state(param: Tensor, rule: Rule) -> State:
    return {key: new_entry(key, param, rule) for key, entry in STATE.items() if entry.dtype(param)}
