"""Fitting one parameter's checked state to the description in _backends/state.py."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeGuard

import torch
from torch import Tensor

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
    decode_moment,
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

# Under DeepSpeed, a flat partition's state has a list here, with a state for each parameter.
PIECES_KEY = "parameter_states"


def misfits(param: Tensor, state: Mapping[str, Any], rule: Rule) -> list[str]:
    """Return the keys for which ``fit_state`` would make a tensor."""
    own_keys = keys_of(param, rule)
    unfit = {key for key in own_keys if not fits(key, state.get(key), param, rule)}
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
        param: The parameter that the state belongs to.
        state: The state, which is changed in place.
        rule: The parameter's settings.
        position: Returns the parameter's index in the optimizer. It is called only to make a seed.
        copy: Whether to also copy the tensors that already have the right form.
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
            stale |= state.keys() & {"entropy_state", "previous_sums", "spike_state"}
    for key, shape in ("previous_sums", (3,)), ("spike_state", (4,)), ("seed", ()):
        if key in state and not (is_dense(state[key]) and state[key].shape == shape):
            stale.add(key)
    if "seed" in state.keys() - stale and state["seed"].is_floating_point():
        stale.add("seed")  # A cast has lost its bits.
    return stale


def fits(key: str, value: Any, param: Tensor, rule: Rule) -> bool:
    entry = STATE[key]
    if not isinstance(value, Tensor) or value.dtype != entry.dtype(param, rule):
        return False
    if entry.scales:
        is_in_place = value.device == local(param).device and value.is_contiguous()
        return is_in_place and are_scales_of(value, local(param))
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


def are_scales_of(scales: Any, codes: Tensor) -> bool:
    shape = (blocks_of(0, codes.numel()).stop,)
    return is_dense(scales) and scales.dtype == torch.bfloat16 and scales.shape == shape


def is_dense(value: Any) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor) and value.layout == torch.strided and not is_freed(local(value))
    )


def _carry_over(key: str, param: Tensor, state: State, fitted: State) -> None:
    """Copy the values of ``state[key]`` into ``fitted[key]``, converting them as needed."""
    old, new = state[key], fitted[key]
    if key == "step":
        new.fill_(float(old))
    elif key == "entropy_state":
        values = _with_new_history(old.tolist(), new.tolist(), int(state["step"]))
        new.copy_(torch.tensor(values, dtype=new.dtype, device="cpu"))
    elif key in MOMENTS:
        _carry_over_moment(key, param, state, fitted)
    elif key == "residual":
        limits = torch.iinfo(new.dtype)
        for _, (piece, source) in in_slices([local(new), shard_like(param, old)]):
            copy_values(piece, source.int().clamp(limits.min, limits.max))
    elif not STATE[key].scales:
        copy_values(new, old)


def _carry_over_moment(key: str, param: Tensor, state: State, fitted: State) -> None:
    old, shard, scales = state[key], local(fitted[key]), SCALE_KEYS[key]
    if not old.is_floating_point() and is_placed_like(old, param):
        # Avoid a full-size decoded copy, unless the codes must be regrouped into new blocks.
        if shard.is_floating_point():
            decode_moment(key, local(old), state[scales], shard)
            return
        if same_order(local(old), shard):
            shard.copy_(local(old))
            fitted[scales].copy_(state[scales])
            return
    source = shard_like(param, moment_values(state, key))
    if shard.is_floating_point():
        # AdamW's second moment may be inf, and a narrowing cast may overflow. Ours must be finite.
        is_narrow = shard.dtype == torch.bfloat16
        largest = LARGEST_NARROW_MOMENT if is_narrow else torch.finfo(shard.dtype).max
        copy_values(shard, source).clamp_(-largest, largest)
    else:
        encode_moment(key, source, shard, fitted[scales])


def _is_readable(value: Any) -> TypeGuard[Any]:
    return value is not None and (not isinstance(value, Tensor) or has_values(local(value)))


def _with_new_history(old: list[float], new: list[float], step: int) -> list[float]:
    """Return ``old`` with the length of ``new``, keeping the entropies of the latest steps."""
    old_ring, ring = old[HISTORY_START:], new[HISTORY_START:]
    for earlier in range(max(step - min(len(ring), len(old_ring)), 0), step):
        ring[earlier % len(ring)] = old_ring[earlier % len(old_ring)]
    return [*old[:HISTORY_START], *ring]
