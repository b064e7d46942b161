"""One parameter's state: making it, checking it, and fitting it to its parameter."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from gradkeel._backends.rule import HISTORY_START, UNMEASURED, Rule, State
from gradkeel._backends.tensors import (
    arithmetic_dtype,
    copy_values,
    dense_layout,
    has_values,
    is_freed,
    is_plain,
    same_order,
)
from gradkeel.optim._parameters import ParameterFault

MOMENTS = ("exp_avg", "exp_avg_sq")
_REQUIRED = ("step", *MOMENTS)
_OWN_KEYS = frozenset((*_REQUIRED, "entropy_state"))


def check_state(param: Tensor, state: Mapping[str, Any]) -> None:
    """Raise ParameterFault unless ``fit_state`` can make this state the parameter's."""
    if fault := _find_fault(param, state):
        raise ParameterFault(
            f"{fault}. Use state that BGEAdam or AdamW saved for the same parameters in the same "
            "order, or start afresh with reset_state()"
        )


def check_moment_values(state: State) -> None:
    """Raise ParameterFault if fitted moments would turn the weights to NaN. Reads them whole."""
    exp_avg, exp_avg_sq = (state[key] for key in MOMENTS)
    if has_values(exp_avg) and (exp_avg.isnan().any() or not (exp_avg_sq >= 0).all()):
        raise ParameterFault("its moments are damaged (NaN or negative): use an earlier checkpoint")


def _find_fault(param: Tensor, state: Mapping[str, Any]) -> str | None:
    if not isinstance(state, Mapping):
        return f"its state is a {type(state).__name__}, not a dict"
    if state.keys().isdisjoint(_REQUIRED):  # New, apart from what a subclass may keep here.
        return None
    for key in _REQUIRED:
        if key not in state:
            return f"its state has no {key!r}"
    for key in MOMENTS:
        moment = state[key]
        if not _is_real_tensor(moment):
            return f"its {key} is not a dense floating-point tensor with storage"
        if moment.shape != param.shape:
            return f"it has shape {tuple(param.shape)}, but its {key} has {tuple(moment.shape)}"
        if has_values(param) and not has_values(moment):
            return f"its {key} is a meta or fake tensor"
    if not has_values(param):
        return None
    if not _is_step_count(state["step"]):
        return f"its step is {state['step']!r}, not a count"
    if "entropy_state" in state and not _is_entropy_state(state["entropy_state"]):
        return "its entropy_state is damaged"
    return None


def _is_real_tensor(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.is_floating_point()
        and not is_freed(value)
    )


def _is_step_count(step: Any) -> bool:
    try:
        return 0 <= float(step) < 2**53
    except (TypeError, ValueError, RuntimeError):
        return False


def _is_entropy_state(value: Any) -> bool:
    if not (_is_real_tensor(value) and value.ndim == 1 and len(value) >= HISTORY_START):
        return False
    mean, *products = value[:HISTORY_START].tolist()
    return math.isfinite(mean) and all(0 <= product <= 1 for product in products)


@torch.inference_mode(False)  # State made under inference mode could not be updated outside it.
@torch.no_grad()
def fit_state(param: Tensor, state: Mapping[str, Any], rule: Rule, *, copy: bool = False) -> State:
    """Return checked state in the form that the back ends take; new state if it is empty.

    Tensors that already have that form are reused, unless ``copy`` is set.
    """
    fitted = dict(state)
    if copy:
        fitted |= {key: deepcopy(state[key]) for key in state.keys() - _OWN_KEYS}
    step = state.get("step", 0)
    if copy or not _is_scalars(step, ()):
        fitted["step"] = _scalars(float(step) if _is_readable(step) else 0.0)
    for key in MOMENTS:
        moment = state.get(key)
        if moment is None or copy or not _fits(moment, param):
            fitted[key] = _moment_for(param, moment)

    scalars = state.get("entropy_state")
    if copy or not _is_scalars(scalars, (HISTORY_START + rule.history_size,)):
        count = int(step) if _is_readable(step) else 0
        fitted["entropy_state"] = _entropy_state(scalars, count, rule)
    return fitted


def _is_readable(value: Any) -> bool:
    return value is not None and (not isinstance(value, Tensor) or has_values(value))


def _scalars(values: float | list[float]) -> Tensor:
    # In float64: a float32 step count stops at 2^24.
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _is_scalars(value: Any, shape: tuple[int, ...]) -> bool:
    return (
        type(value) is Tensor
        and value.shape == shape
        and value.dtype == torch.float64
        and value.is_cpu
        and value.is_contiguous()
    )


def _fits(moment: Tensor, param: Tensor) -> bool:
    if moment.dtype != arithmetic_dtype(param.dtype) or moment.device != param.device:
        return False
    if not is_plain(param):
        return True
    return is_plain(moment) and not moment.is_neg() and same_order(moment, dense_layout(param))


def _moment_for(param: Tensor, values: Tensor | None) -> Tensor:
    dtype = arithmetic_dtype(param.dtype)
    moment = torch.zeros_like(param.detach(), dtype=dtype)
    if values is None:
        return moment
    # AdamW lets its second moment overflow, and so may a narrower type. The kernels need it finite.
    largest = torch.finfo(dtype).max
    return copy_values(moment, values).clamp_(-largest, largest)


def _entropy_state(old: Any, step: int, rule: Rule) -> Tensor:
    ring = [UNMEASURED] * rule.history_size
    if not _is_readable(old):
        return _scalars([UNMEASURED, 1.0, 1.0, *ring])
    values = old.tolist()
    old_ring = values[HISTORY_START:]
    for earlier in range(max(step - min(len(ring), len(old_ring)), 0), step):
        ring[earlier % len(ring)] = old_ring[earlier % len(old_ring)]
    return _scalars(values[:HISTORY_START] + ring)
