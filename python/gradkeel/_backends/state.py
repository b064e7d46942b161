"""The description of a parameter's state: its keys, and their types and shapes."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradkeel._backends.protocol import SUM_COLUMNS, State
from gradkeel._backends.rule import UNMEASURED, Rule
from gradkeel._compat.tensors import distributed_like
from gradkeel._distributed import is_distributed, local
from gradkeel._tensors import has_float64, is_on_gpu

_CPU = torch.device("cpu")
# As in csrc/core/codecs.h and csrc/core/rule.h.
BLOCK_SIZE, _MIN_8_BIT_ELEMENTS = 64, 4096

_DtypeOf = Callable[[Tensor, Rule], torch.dtype | None]


class StateEntry(NamedTuple):
    """One key of the state.

    Attributes:
        dtype: The storage type for a parameter under a rule, or None if it has no such entry.
        initial: Returns the initial value of an entry that holds a few scalars. Without it, the
            entry starts as zeros on the parameter's device.
        saved_dtype: The dtype in a checkpoint, if it may differ from the storage dtype.
        is_extra: Whether AdamW lacks this key, so that it is created if missing.
        scales: If this entry holds a scale for each block of an 8-bit moment, that moment's key. An
            entry with neither ``initial`` nor ``scales`` has the parameter's shape, layout and
            placement.
    """

    dtype: _DtypeOf
    initial: Callable[[Rule], float | list[float]] | None = None
    saved_dtype: torch.dtype | None = None
    is_extra: bool = False
    scales: str | None = None


def _bits(param: Tensor, rule: Rule) -> int:
    is_too_small = rule.state_bits == 8 and param.numel() < _MIN_8_BIT_ELEMENTS
    return 32 if is_too_small else rule.state_bits


def _moment_dtype(param: Tensor, rule: Rule) -> torch.dtype:
    full = torch.float64 if param.dtype == torch.float64 else torch.float32
    return {32: full, 16: torch.bfloat16, 8: torch.uint8}[_bits(param, rule)]


def _scale_dtype(param: Tensor, rule: Rule) -> torch.dtype | None:
    return torch.bfloat16 if _bits(param, rule) == 8 else None


def _unless_muon(dtype: _DtypeOf) -> _DtypeOf:
    return lambda param, rule: None if rule.is_muon else dtype(param, rule)


def _residual_dtype(param: Tensor, rule: Rule) -> torch.dtype | None:
    return torch.int16 if param.dtype.itemsize == 2 and _bits(param, rule) == 32 else None


def _scalar_dtype(param: Tensor, _: Rule) -> torch.dtype:
    # Lightning moves all state but `step` to the parameter's device, which may not have float64.
    return torch.float64 if has_float64(param.device) else torch.float32


STATE = {
    # A float32 count would stop at 2^24.
    "step": StateEntry(lambda *_: torch.float64, initial=lambda _: 0.0),
    "exp_avg": StateEntry(_moment_dtype),
    "exp_avg_sq": StateEntry(_unless_muon(_moment_dtype)),
    # Neither gloo nor NCCL can gather int16.
    "residual": StateEntry(_residual_dtype, saved_dtype=torch.int32, is_extra=True),
    "entropy_state": StateEntry(
        _scalar_dtype,
        initial=lambda rule: [UNMEASURED, 1.0, 1.0] + [UNMEASURED] * rule.max_entropy_history,
        saved_dtype=torch.float64,
        is_extra=True,
    ),
    "exp_avg_scales": StateEntry(_scale_dtype, is_extra=True, scales="exp_avg"),
    "exp_avg_sq_scales": StateEntry(_unless_muon(_scale_dtype), is_extra=True, scales="exp_avg_sq"),
    # It is kept, so that a parameter's random bits survive a change in the order of parameters.
    "seed": StateEntry(
        lambda param, rule: None if _bits(param, rule) == 32 else torch.int32,
        initial=lambda _: 0,
        is_extra=True,
    ),
    "previous_sums": StateEntry(
        lambda param, rule: _scalar_dtype(param, rule) if rule.single_pass else None,
        initial=lambda _: [0.0] * len(SUM_COLUMNS),
        saved_dtype=torch.float64,
        is_extra=True,
    ),
    "spike_state": StateEntry(
        lambda param, rule: _scalar_dtype(param, rule) if rule.spike_clip else None,
        initial=lambda _: [0.0] * 4,
        saved_dtype=torch.float64,
        is_extra=True,
    ),
}
SCALE_KEYS = {entry.scales: key for key, entry in STATE.items() if entry.scales}
ELEMENT_KEYS = tuple(key for key, entry in STATE.items() if not (entry.initial or entry.scales))
EXTRA_KEYS = tuple(key for key, entry in STATE.items() if entry.is_extra)
MOMENTS = tuple(key for key in ELEMENT_KEYS if key not in EXTRA_KEYS)


def blocks_of(first_element: int, size: int) -> slice:
    """Return the places of these elements' scales. The first element must start a block."""
    return slice(first_element // BLOCK_SIZE, -((first_element + size) // -BLOCK_SIZE))


def seed_for(position: int) -> int:
    """Return the seed of the optimizer's ``position``-th parameter."""
    return zlib.crc32(position.to_bytes(8, "little")) >> 1


def device_of_scalars(param: Tensor) -> torch.device:
    """Return where the state's scalars live: on the parameter's GPU, or else on the CPU."""
    values = local(param)
    return values.device if is_on_gpu(values) else _CPU


def new_entry(key: str, param: Tensor, rule: Rule) -> Tensor:
    entry, shard = STATE[key], local(param).detach()
    dtype = entry.dtype(param, rule)
    if entry.scales:
        return torch.zeros(blocks_of(0, shard.numel()).stop, dtype=dtype, device=shard.device)
    if entry.initial is None:
        zeros = torch.zeros_like(shard, dtype=dtype)
        return distributed_like(param, zeros) if is_distributed(param) else zeros
    values = torch.tensor(entry.initial(rule), dtype=dtype, device=_CPU)
    return values.to(device_of_scalars(param), non_blocking=True)


def keys_of(param: Tensor, rule: Rule) -> list[str]:
    return [key for key, entry in STATE.items() if entry.dtype(param, rule)]


def new_state(param: Tensor, rule: Rule) -> State:
    return {key: new_entry(key, param, rule) for key in keys_of(param, rule)}
