"""Checking one parameter's state, and fitting it to the description in _backends/state.py."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradkeel._arguments import to_float
from gradkeel._backends import (
    ELEMENT_KEYS,
    HISTORY_START,
    LARGEST_NARROW_MOMENT,
    MOMENTS,
    SCALE_KEYS,
    STATE,
    Rule,
    State,
    blocks_of,
    device_of_scalars,
    encode_moment,
    in_slices,
    keys_of,
    moment_values,
    new_entry,
    seed_for,
)
from gradkeel._compat.tensors import has_values, is_plain
from gradkeel._distributed import is_placed_like, local, shard_like
from gradkeel._tensors import copy_values, dense_layout, is_freed, same_order
from gradkeel.optim._parameters import ParameterFault

_REQUIRED = tuple(key for key, entry in STATE.items() if not entry.is_extra)


def check_state(param: Tensor, state: Mapping[str, Any], *, wait: bool = True) -> None:
    """Raise ParameterFault unless ``fit_state`` can make this state the parameter's.

    Without ``wait``, the values of scalars that are in place on a GPU are left for it to check.
    """
    if fault := _find_fault(param, state, wait):
        raise ParameterFault(
            f"{fault}. Use state that BGEAdam or AdamW saved for the same parameters in the same "
            "order, or start afresh with reset_state()"
        )


def check_moment_values(state: State) -> None:
    """Raise ParameterFault if checked moments would turn the weights to NaN. Reads them whole."""
    for key in filter(state.__contains__, MOMENTS):
        moment = local(state[key])
        if moment.is_floating_point() and moment.numel() and has_values(moment):
            # Torch cannot reduce float8. The minimum is NaN if any element is, and needs no copy.
            lowest = float((moment.float() if moment.itemsize == 1 else moment).detach().amin())
            if math.isnan(lowest) or (key == "exp_avg_sq" and lowest < 0):
                raise ParameterFault(
                    "its moments are damaged (NaN or negative): use an earlier checkpoint"
                )


def _find_fault(param: Tensor, state: Mapping[str, Any], wait: bool) -> str | None:
    if not isinstance(state, Mapping):
        return f"its state is a {type(state).__name__}, not a dict"
    is_new = state.keys().isdisjoint(_REQUIRED)  # A subclass may keep other keys here.
    for key in _REQUIRED:
        if key not in state and not is_new:
            return f"its state has no {key!r}"
    param_has_values = has_values(local(param))
    for key in filter(state.__contains__, ELEMENT_KEYS):
        if not _is_dense(tensor := state[key]):
            return f"its {key} is not a dense tensor with storage"
        has_scales = key in MOMENTS and _is_dense(state.get(SCALE_KEYS[key]))
        can_be_moment = tensor.is_floating_point() or (has_scales and tensor.dtype == torch.uint8)
        if tensor.is_complex() or (key in MOMENTS and not can_be_moment):
            return f"its {key} cannot be {tensor.dtype}"
        if key in MOMENTS and tensor.shape != param.shape:
            return f"it has shape {tuple(param.shape)}, but its {key} has {tuple(tensor.shape)}"
        if has_scales and (fault := find_fault_in_codes(state, key)):
            return fault
        if param_has_values and not has_values(local(tensor)):
            return f"its {key} is a meta or fake tensor"
    if is_new or not param_has_values or (not wait and _has_scalars_on_gpu(param, state)):
        return None
    if not 0 <= to_float(state["step"]) < 2**53:
        return f"its step is {state['step']!r}, not a count"
    if "entropy_state" in state and not _is_entropy_state(state["entropy_state"]):
        return "its entropy_state is damaged"
    return None


def find_fault_in_codes(state: Mapping[str, Any], key: str) -> str | None:
    """Return why a moment that has scales cannot be decoded."""
    # The user may have put real values in place of the codes, but would not have cast the seed too.
    if _is_dense(seed := state.get("seed")) and seed.is_floating_point():
        return (
            f"its 8-bit {key} was cast to {state[key].dtype} with the rest of optimizer.state. "
            "Save and load the state with BGEAdam's own state_dict() and load_state_dict()"
        )
    if state[key].is_floating_point() or _are_scales_of(state[SCALE_KEYS[key]], local(state[key])):
        return None
    return (
        f"its 8-bit {key} does not fit its {SCALE_KEYS[key]}, as happens if the codes are cut or "
        "padded. Cut or pad the moments of an earlier state_dict() instead, and load the result"
    )


def _are_scales_of(scales: Any, codes: Tensor) -> bool:
    shape = (blocks_of(0, codes.numel()).stop,)
    return _is_dense(scales) and scales.dtype == torch.bfloat16 and scales.shape == shape


def _has_scalars_on_gpu(param: Tensor, state: Mapping[str, Any]) -> bool:
    scalars = state.get("entropy_state")
    size = max(scalars.numel(), HISTORY_START) if isinstance(scalars, Tensor) else 0
    rule = Rule(max_entropy_history=size - HISTORY_START)
    fits = (_fits(key, state.get(key), param, rule) for key in ("step", "entropy_state"))
    return device_of_scalars(param).type == "cuda" and all(fits)


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor) and value.layout == torch.strided and not is_freed(local(value))
    )


def _is_entropy_state(value: Any) -> bool:
    if not (_is_dense(value) and value.ndim == 1 and len(value) >= HISTORY_START):
        return False
    mean, *products = value[:HISTORY_START].tolist()
    return math.isfinite(mean) and all(0 <= product <= 1 for product in products)


def misfits(param: Tensor, state: Mapping[str, Any], rule: Rule) -> list[str]:
    """Return the keys for which ``fit_state`` would make a tensor."""
    own_keys = keys_of(param, rule)
    unfit = {key for key in own_keys if not _fits(key, state.get(key), param, rule)}
    for codes_and_scales in SCALE_KEYS.items():
        if not unfit.isdisjoint(codes_and_scales):  # The two are made together.
            unfit.update(codes_and_scales)
    return [key for key in own_keys if key in unfit]


def fit_state(
    param: Tensor,
    state: dict[str, Any],
    rule: Rule,
    position: Callable[[], int],
    *,
    copy: bool = False,
) -> None:
    """Bring checked state, which may be empty, into the form that the back ends take.

    Args:
        param: The state's parameter.
        state: It is changed in place.
        rule: The parameter's settings.
        position: Gives the parameter's place in the optimizer, if it needs a seed.
        copy: Whether to replace the tensors that already have that form, too.
    """
    for key in _stale_keys(param, state, rule):
        del state[key]
    own_keys = keys_of(param, rule)
    fitted = {key: deepcopy(state[key]) for key in state.keys() - STATE.keys()} if copy else {}
    if keys := own_keys if copy else misfits(param, state, rule):
        # State made under inference mode could not be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            fitted |= {key: new_entry(key, param, rule) for key in keys}
            for key in keys:
                if _is_readable(state.get(key)):
                    _carry_over(key, param, state, fitted)
                elif key == "seed":
                    fitted[key].fill_(seed_for(position()))
    state.update(fitted)
    for key in (state.keys() & STATE.keys()).difference(own_keys):
        del state[key]


def _stale_keys(param: Tensor, state: Mapping[str, Any], rule: Rule) -> set[str]:
    """Return the extra keys whose values no longer describe the parameter."""
    # A parameter that was pruned or grown with its moments starts again from its rounded values.
    stale = {key for key in ELEMENT_KEYS if key in state and state[key].shape != param.shape}
    # Scalars of another type were put here by the user, or AdamW has been counting the steps.
    for key in "step", "entropy_state":
        own_dtypes = STATE[key].dtype(param, rule), STATE[key].saved_dtype
        if not (isinstance(state.get(key), Tensor) and state[key].dtype in own_dtypes):
            stale |= state.keys() & {"entropy_state", "previous_sums"}
    for key, shape in ("previous_sums", (3,)), ("seed", ()):
        if key in state and not (_is_dense(state[key]) and state[key].shape == shape):
            stale.add(key)
    if "seed" in state.keys() - stale and state["seed"].is_floating_point():
        stale.add("seed")  # A cast has lost its bits.
    return stale


def _fits(key: str, value: Any, param: Tensor, rule: Rule) -> bool:
    entry = STATE[key]
    if not isinstance(value, Tensor) or value.dtype != entry.dtype(param, rule):
        return False
    if entry.scales:
        is_in_place = value.device == local(param).device and value.is_contiguous()
        return is_in_place and _are_scales_of(value, local(param))
    if entry.initial:
        shape = (len(initial),) if isinstance(initial := entry.initial(rule), list) else ()
        is_in_place = value.device == device_of_scalars(param) and value.is_contiguous()
        return type(value) is Tensor and value.shape == shape and is_in_place
    if not is_placed_like(value, param):
        return False
    tensor, param = local(value), local(param)
    if tensor.device != param.device or tensor.shape != param.shape:
        return False
    if not is_plain(param):
        return True
    return is_plain(tensor) and not tensor.is_neg() and same_order(tensor, dense_layout(param))


def _carry_over(key: str, param: Tensor, state: State, fitted: State) -> None:
    """Give a new entry the values of the present one."""
    old, new = state[key], fitted[key]
    if key == "step":
        new.fill_(float(old))
    elif key == "entropy_state":
        values = _with_new_history(old.tolist(), new.tolist(), int(state["step"]))
        new.copy_(torch.tensor(values, dtype=new.dtype, device="cpu"))
    elif key in MOMENTS:
        shard, source = local(new), shard_like(param, moment_values(state, key))
        if new.is_floating_point():
            # AdamW lets its second moment overflow, and so may a narrower type. Ours is finite.
            is_narrow = new.dtype == torch.bfloat16
            largest = LARGEST_NARROW_MOMENT if is_narrow else torch.finfo(new.dtype).max
            copy_values(shard, source).clamp_(-largest, largest)
        else:
            encode_moment(key, source, shard, fitted[SCALE_KEYS[key]])
    elif key == "residual":
        limits = torch.iinfo(new.dtype)
        for _, (piece, source) in in_slices([local(new), shard_like(param, old)]):
            copy_values(piece, source.int().clamp(limits.min, limits.max))
    elif not STATE[key].scales:
        copy_values(new, old)


def _is_readable(value: Any) -> TypeGuard[Any]:
    return value is not None and (not isinstance(value, Tensor) or has_values(local(value)))


def _with_new_history(old: list[float], new: list[float], step: int) -> list[float]:
    """Return ``old`` with the length of ``new``, keeping the entropies of the latest steps."""
    old_ring, ring = old[HISTORY_START:], new[HISTORY_START:]
    for earlier in range(max(step - min(len(ring), len(old_ring)), 0), step):
        ring[earlier % len(ring)] = old_ring[earlier % len(old_ring)]
    return [*old[:HISTORY_START], *ring]
