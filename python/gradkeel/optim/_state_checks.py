"""Finding what is wrong with one parameter's state, before anything is written."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkeel._arguments import to_float
from gradkeel._backends import (
    ELEMENT_KEYS,
    HISTORY_START,
    MOMENTS,
    SCALE_KEYS,
    STATE,
    Rule,
    State,
    device_of_scalars,
)
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import local
from gradkeel.optim._parameters import ParameterFault
from gradkeel.optim._state import are_scales_of, fits, is_dense

_REQUIRED = tuple(key for key, entry in STATE.items() if not entry.is_extra)


def check_state(param: Tensor, state: Mapping[str, Any], rule: Rule, *, wait: bool = True) -> None:
    """Raise ParameterFault unless ``fit_state`` can convert this state for the parameter.

    With ``wait=False``, scalars that are on a GPU are not read, to avoid synchronizing. The GPU
    checks their values during the step.
    """
    if fault := _find_fault(param, state, rule, wait):
        raise ParameterFault(
            f"{fault}. Load a state dict that BGEAdam or AdamW saved for the same parameters in "
            "the same order, or discard the optimizer state with reset_state()"
        )


def check_moment_values(state: State) -> None:
    """Raise ParameterFault if the moments would make the weights NaN. It reads every element."""
    for key in filter(state.__contains__, MOMENTS):
        moment = local(state[key])
        if moment.is_floating_point() and moment.numel() and has_values(moment):
            # Torch cannot reduce float8. The minimum is NaN if any element is, and needs no copy.
            lowest = float((moment.float() if moment.itemsize == 1 else moment).detach().amin())
            if math.isnan(lowest) or (key == "exp_avg_sq" and lowest < 0):
                raise ParameterFault(
                    f"its moments are damaged ({key} has "
                    f"{'NaN' if math.isnan(lowest) else 'negative'} values): load an earlier "
                    "checkpoint"
                )


def _find_fault(param: Tensor, state: Mapping[str, Any], rule: Rule, wait: bool) -> str | None:
    if not isinstance(state, Mapping):
        return f"its optimizer state is a {type(state).__name__}, not a dict"
    is_new = state.keys().isdisjoint(_REQUIRED)  # A subclass may keep other keys here.
    for key in _REQUIRED:
        if key not in state and not is_new and STATE[key].dtype(param, rule):
            cause = " (Muon does not keep one)" if key == "exp_avg_sq" else ""
            return f"its optimizer state has no {key!r}{cause}"
    param_has_values = has_values(local(param))
    for key in filter(state.__contains__, ELEMENT_KEYS):
        if not is_dense(tensor := state[key]):
            return f"its {key} is not a dense tensor with storage"
        has_scales = key in MOMENTS and is_dense(state.get(SCALE_KEYS[key]))
        can_be_moment = tensor.is_floating_point() or (has_scales and tensor.dtype == torch.uint8)
        if tensor.is_complex() or (key in MOMENTS and not can_be_moment):
            return f"its {key} has the unsupported dtype {tensor.dtype}"
        if key in MOMENTS and tensor.shape != param.shape:
            return f"it has shape {tuple(param.shape)}, but its {key} has {tuple(tensor.shape)}"
        if has_scales and (fault := find_fault_in_codes(state, key)):
            return fault
        if param_has_values and not has_values(local(tensor)):
            return f"its {key} is a meta or fake tensor"
    if is_new or not param_has_values or (not wait and _has_scalars_on_gpu(param, state)):
        return None
    if not 0 <= to_float(state["step"]) < 2**53:
        return f"its step is {state['step']!r}, which is not a valid step count"
    if "entropy_state" in state and not _is_entropy_state(state["entropy_state"]):
        return "its entropy_state is damaged"
    return None


def find_fault_in_codes(state: Mapping[str, Any], key: str) -> str | None:
    """Return why a moment that has scales cannot be decoded."""
    # Floating-point moments alone may be the user's own values. A floating-point seed shows that
    # the whole state was cast.
    if is_dense(seed := state.get("seed")) and seed.is_floating_point():
        return (
            f"its 8-bit {key} was cast to {state[key].dtype} with the rest of optimizer.state. "
            "Save and load the state with BGEAdam's own state_dict() and load_state_dict()"
        )
    if state[key].is_floating_point() or are_scales_of(state[SCALE_KEYS[key]], local(state[key])):
        return None
    return (
        f"its 8-bit {key} does not match its {SCALE_KEYS[key]}, which happens when 8-bit moments "
        "are sliced or padded in optimizer.state. Slice or pad the moments in an earlier "
        "state_dict() instead, and load the result"
    )


def _has_scalars_on_gpu(param: Tensor, state: Mapping[str, Any]) -> bool:
    scalars = state.get("entropy_state")
    size = max(scalars.numel(), HISTORY_START) if isinstance(scalars, Tensor) else 0
    rule = Rule(max_entropy_history=size - HISTORY_START)
    are_fit = (fits(key, state.get(key), param, rule) for key in ("step", "entropy_state"))
    return device_of_scalars(param).type == "cuda" and all(are_fit)


def _is_entropy_state(value: Any) -> bool:
    if not (is_dense(value) and value.ndim == 1 and len(value) >= HISTORY_START):
        return False
    mean, *products = value[:HISTORY_START].tolist()
    return math.isfinite(mean) and all(0 <= product <= 1 for product in products)
