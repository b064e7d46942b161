"""One parameter's state: making it, checking it, and fitting it to its parameter."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradkeel._backends.choice import is_on_gpu
from gradkeel._backends.rule import HISTORY_START, UNMEASURED, Rule, State
from gradkeel._compat.tensors import has_values, is_plain
from gradkeel._distributed import is_placed_like, local, shard_like
from gradkeel._tensors import (
    arithmetic_dtype,
    copy_values,
    dense_layout,
    has_float64,
    is_freed,
    same_order,
)
from gradkeel.optim._parameters import ParameterFault

MOMENTS = ("exp_avg", "exp_avg_sq")
ELEMENT_KEYS = (*MOMENTS, "residual")
# What BGEAdam keeps beyond the state of AdamW.
EXTRA_KEYS = ("entropy_state", "residual")
_REQUIRED = ("step", *MOMENTS)
_SCALARS = ("step", "entropy_state")
_OWN_KEYS = frozenset((*_SCALARS, *ELEMENT_KEYS))
_CPU = torch.device("cpu")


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
    """Raise ParameterFault if fitted moments would turn the weights to NaN. Reads them whole."""
    exp_avg, exp_avg_sq = (local(state[key]) for key in MOMENTS)
    if has_values(exp_avg) and (exp_avg.isnan().any() or not (exp_avg_sq >= 0).all()):
        raise ParameterFault("its moments are damaged (NaN or negative): use an earlier checkpoint")


def _find_fault(param: Tensor, state: Mapping[str, Any], wait: bool) -> str | None:
    if not isinstance(state, Mapping):
        return f"its state is a {type(state).__name__}, not a dict"
    if state.keys().isdisjoint(_REQUIRED):  # New, apart from what a subclass may keep here.
        return None
    for key in _REQUIRED:
        if key not in state:
            return f"its state has no {key!r}"
    param_has_values = has_values(local(param))
    for key in MOMENTS:
        tensor = state[key]
        if not _is_dense(tensor):
            return f"its {key} is not a dense tensor with storage"
        if not tensor.is_floating_point():
            return f"its {key} cannot be {tensor.dtype}"
        if tensor.shape != param.shape:
            return f"it has shape {tuple(param.shape)}, but its {key} has {tuple(tensor.shape)}"
        if param_has_values and not has_values(local(tensor)):
            return f"its {key} is a meta or fake tensor"
    if "residual" in state and not (
        _is_dense(state["residual"]) and not state["residual"].is_complex()
    ):
        return "its residual is not a dense tensor of real numbers"
    if not param_has_values or (not wait and _has_scalars_on_gpu(param, state)):
        return None
    if not _is_step_count(state["step"]):
        return f"its step is {state['step']!r}, not a count"
    if "entropy_state" in state and not _is_entropy_state(state["entropy_state"]):
        return "its entropy_state is damaged"
    return None


def _has_scalars_on_gpu(param: Tensor, state: Mapping[str, Any]) -> bool:
    device, scalars = _home_of_scalars(param), state.get("entropy_state")
    size = max(scalars.numel(), HISTORY_START) if isinstance(scalars, Tensor) else 0
    return (
        device.type == "cuda"
        and _is_scalars(state["step"], (), device)
        and _is_scalars(scalars, (size,), device)
    )


def _is_dense(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.layout == torch.strided and not is_freed(local(value))
    )


def _is_step_count(step: Any) -> bool:
    try:
        return 0 <= float(step) < 2**53
    except (TypeError, ValueError, RuntimeError):
        return False


def _is_entropy_state(value: Any) -> bool:
    if not (_is_dense(value) and value.ndim == 1 and len(value) >= HISTORY_START):
        return False
    mean, *products = value[:HISTORY_START].tolist()
    return math.isfinite(mean) and all(0 <= product <= 1 for product in products)


def is_fitted(param: Tensor, state: Mapping[str, Any], rule: Rule) -> bool:
    """Whether ``fit_state`` would make no tensor."""
    return not _misfits(param, state, rule)


def fit_state(param: Tensor, state: dict[str, Any], rule: Rule, *, copy: bool = False) -> None:
    """Bring checked state, which may be empty, into the form that the back ends take.

    Tensors that already have that form stay, unless ``copy`` is set.
    """
    # A parameter that was pruned or grown with its moments starts again from its rounded values.
    if "residual" in state and (
        param.dtype.itemsize != 2 or state["residual"].shape != param.shape
    ):
        del state["residual"]
    # A step count that is not ours was put here by the user, or is being counted by AdamW.
    if not all(
        getattr(state.get(key), "dtype", None) in _own_dtypes(param, key) for key in _SCALARS
    ):
        state.pop("entropy_state", None)
    dtypes = _element_dtypes(param)
    refit = _OWN_KEYS if copy else _misfits(param, state, rule)
    if not refit:
        return

    step, device = state.get("step"), _home_of_scalars(param)
    count = float(step) if _is_readable(step) and not refit.isdisjoint(_SCALARS) else 0.0
    # State made under inference mode could not be updated outside it.
    with torch.inference_mode(False), torch.no_grad():
        fitted = {"step": _scalars(count, torch.float64, device)} if "step" in refit else {}
        for key, dtype in dtypes.items():
            if key in refit:
                fitted[key] = _shaped_like(param, dtype, state.get(key))
        if "entropy_state" in refit:
            values = _entropy_state(state.get("entropy_state"), int(count), rule)
            fitted["entropy_state"] = _scalars(
                values, _scalar_dtype(param, "entropy_state"), device
            )
    if copy:
        fitted |= {key: deepcopy(state[key]) for key in state.keys() - _OWN_KEYS}
    state.update(fitted)


def _element_dtypes(param: Tensor) -> dict[str, torch.dtype]:
    dtypes = dict.fromkeys(MOMENTS, arithmetic_dtype(param.dtype))
    return dtypes | {"residual": torch.int16} if param.dtype.itemsize == 2 else dtypes


def _misfits(param: Tensor, state: Mapping[str, Any], rule: Rule) -> frozenset[str]:
    device = _home_of_scalars(param)
    shapes = {"step": (), "entropy_state": (HISTORY_START + rule.history_size,)}
    dtypes = _element_dtypes(param)
    return frozenset(
        [
            key
            for key, shape in shapes.items()
            if not _is_scalars(state.get(key), shape, device, _scalar_dtype(param, key))
        ]
        + [key for key, dtype in dtypes.items() if not _fits(state.get(key), param, dtype)]
    )


def _home_of_scalars(param: Tensor) -> torch.device:
    values = local(param)
    return values.device if is_on_gpu(values) else _CPU


def _is_readable(value: Any) -> TypeGuard[Any]:
    return value is not None and (not isinstance(value, Tensor) or has_values(value))


def _scalar_dtype(param: Tensor, key: str) -> torch.dtype:
    """Return float64, since a float32 step count stops at 2^24.

    Lightning moves all state but ``step`` to the parameter's device, which may not have float64.
    """
    return torch.float64 if key == "step" or has_float64(param.device) else torch.float32


def _own_dtypes(param: Tensor, key: str) -> tuple[torch.dtype, ...]:
    return torch.float64, _scalar_dtype(param, key)


def _scalars(values: float | list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=_CPU).to(device, non_blocking=True)


def _is_scalars(
    value: Any, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.float64
) -> bool:
    return (
        type(value) is Tensor
        and value.shape == shape
        and value.dtype == dtype
        and value.device == device
        and value.is_contiguous()
    )


def _fits(tensor: Tensor | None, param: Tensor, dtype: torch.dtype) -> bool:
    if tensor is None or tensor.dtype != dtype or not is_placed_like(tensor, param):
        return False
    tensor, param = local(tensor), local(param)
    if tensor.device != param.device or tensor.shape != param.shape:
        return False
    if not is_plain(param):
        return True
    return is_plain(tensor) and not tensor.is_neg() and same_order(tensor, dense_layout(param))


def _shaped_like(param: Tensor, dtype: torch.dtype, values: Tensor | None) -> Tensor:
    # DTensor.from_local would move an offloaded shard to the device of its mesh.
    fitted = torch.zeros_like(param.detach(), dtype=dtype)
    shard = local(fitted)
    if values is not None:
        source = shard_like(param, values)
        if dtype.is_floating_point:
            # AdamW lets its second moment overflow, and so may a narrower type. Ours is finite.
            copy_values(shard, source).clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        else:
            copy_values(shard, source.int().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max))
    return fitted


def _entropy_state(old: Any, step: int, rule: Rule) -> list[float]:
    ring = [UNMEASURED] * rule.history_size
    if not _is_readable(old):
        return [UNMEASURED, 1.0, 1.0, *ring]
    values = old.tolist()
    old_ring = values[HISTORY_START:]
    for earlier in range(max(step - min(len(ring), len(old_ring)), 0), step):
        ring[earlier % len(ring)] = old_ring[earlier % len(old_ring)]
    return [*values[:HISTORY_START], *ring]
