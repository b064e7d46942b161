"""Converting the optimizer state to a state dict, and loading BGEAdam's or AdamW's state dict."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkeel._backends import (
    ELEMENT_KEYS,
    EXTRA_KEYS,
    SCALE_KEYS,
    STATE,
    Rule,
    State,
    moment_values,
)
from gradkeel._compat.tensors import distributed_like
from gradkeel._distributed import is_distributed, local
from gradkeel._errors import UnusableError, reading_saved_data, warn
from gradkeel._formats import Migration, migrate
from gradkeel._tensors import has_float64
from gradkeel.optim._checkpoints.matching import match_parameters
from gradkeel.optim._parameters import ParameterFault, describe, positions_in
from gradkeel.optim._settings import DEFAULTS, SETTINGS, Group, read_policy, read_rule
from gradkeel.optim._state import PIECES_KEY, fit_state
from gradkeel.optim._state_checks import check_moment_values, check_state, find_fault_in_codes

# It is kept in every group, because torch.distributed.checkpoint drops top-level keys.
VERSION_KEY = "format_version"
_MIGRATIONS: list[Migration] = []
FORMAT_VERSION = len(_MIGRATIONS) + 1

# torch.distributed.checkpoint refuses a checkpoint that lacks a key of the optimizer's groups, and
# ignores a saved key that the groups lack. So every group has these settings, and has any other
# setting only if it differs from its default. Never add to this set.
_VERSION_1_SETTINGS = frozenset((
    "lr", "betas", "eps", "weight_decay", "entropy_mode", "entropy_scaling", "beta1_adaptation",
    "beta2_adaptation", "min_entropy", "bias_correction", "entropy_weighting",
    "adaptive_parameters", "max_entropy_history", "maximize", "max_grad_norm", "nonfinite",
    "backend", "max_consecutive_skips",
))  # fmt: skip

# These choose among torch's implementations, and change how its loader treats state.
_TORCH_ONLY_KEYS = frozenset(
    ("amsgrad", "foreach", "fused", "differentiable", "decoupled_weight_decay")
)


def without_new_defaults(settings: Group, keep: Container[str] = ()) -> Group:
    """Return the settings without those that are newer than version 1 and at their default."""
    unneeded = {name for name in DEFAULTS.keys() - _VERSION_1_SETTINGS if name not in keep}
    return {
        name: value
        for name, value in settings.items()
        if name not in unneeded or value != DEFAULTS[name]
    }


def decode_moments(_: Optimizer, saved: dict[str, Any]) -> None:
    """Replace 8-bit codes by their values, which do not depend on shards or on the layout."""
    for index, state in saved["state"].items():
        for key, scales in SCALE_KEYS.items():
            if scales not in state:
                continue
            if fault := find_fault_in_codes(state, key):
                raise UnusableError(f"cannot save the state of parameter {index}: {fault}")
            decoded = saved["state"][index] | {key: moment_values(state, key)}
            saved["state"][index] = {name: x for name, x in decoded.items() if name != scales}


def make_portable(saved: dict[str, Any], defaults: Group) -> dict[str, Any]:
    """Return a state dict in types that safe loading and collectives accept."""
    # A group that was given these has them in the checkpoint, even at their defaults.
    groups = (
        without_new_defaults(group, {*defaults, "update", "momentum"})
        for group in saved["param_groups"]
    )
    saved["param_groups"] = [
        {name: _without_numpy(x) for name, x in group.items() if name not in _TORCH_ONLY_KEYS}
        for group in groups
    ]
    for index, state in saved["state"].items():
        portable = saved["state"][index] = dict(state)
        for key in state.keys() & STATE.keys():
            if dtype := STATE[key].saved_dtype:
                # After pruning, the next step would reset an entry that has the old shape.
                is_stale = key in ELEMENT_KEYS and state[key].shape != state["exp_avg"].shape
                value = torch.zeros_like(state["exp_avg"]) if is_stale else state[key]
                portable[key] = _converted(value, dtype)
    return saved


def _converted(value: Tensor, dtype: torch.dtype) -> Tensor:
    if is_distributed(value):
        return distributed_like(value, local(value).to(dtype))
    can_stay = dtype != torch.float64 or has_float64(value.device)
    return (value if can_stay else value.cpu()).to(dtype)


def _without_numpy(value: Any) -> Any:
    """Return a setting with numpy's numbers as Python's: ``weights_only=True`` refuses them."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (tuple, list):
        return type(value)(map(_without_numpy, value))
    return value


@reading_saved_data(is_unchecked=True)
def convert(
    saved: Mapping[str, Any], groups: Sequence[Group]
) -> tuple[list[Group], dict[Tensor, State]]:
    """Return the groups to load, and a copy of the state that fits the parameters of ``groups``.

    Settings that the checkpoint lacks keep their values. Raises ValueError, having
    changed nothing, if the checkpoint does not fit.
    """
    _check_outline(saved)
    # AdamW's groups have no version, and its state is that of version 1 without the extra keys.
    version = max((group.get(VERSION_KEY, 1) for group in saved["param_groups"]), default=1)
    saved = migrate(dict(saved), version, _MIGRATIONS, "state")
    if not all("betas" in group for group in saved["param_groups"]):
        raise ValueError(
            "the state dict is not from BGEAdam or AdamW: its parameter groups have no 'betas'"
        )
    match = match_parameters(saved["param_groups"], groups)
    if strays := saved["state"].keys() - {key for keys in match.keys for key in keys}:
        raise ValueError(
            f"the state dict has an entry {strays.pop()!r} that belongs to no parameter: every key "
            "of 'state' must be listed under 'params' in one of its parameter groups"
        )
    merged = [
        _merge_group(source, group, keys)
        for source, group, keys in zip(match.groups, groups, match.keys, strict=True)
    ]
    read_policy(merged)

    is_from_torch = any(map(_was_saved_by_torch, saved["param_groups"]))
    state, positions = {}, positions_in(groups)
    for index, (keys, group) in enumerate(zip(match.keys, groups, strict=True)):
        rule = read_rule(merged[index], index)
        for key, param in zip(keys, group["params"], strict=True):
            if saved["state"].get(key, {}) == {}:
                continue
            try:
                state[param] = _copy_state(
                    param, saved["state"][key], rule, positions[id(param)], is_from_torch
                )
            except ParameterFault as fault:
                raise ValueError(f"cannot load {describe(groups, param)}: {fault}") from None
    _warn_of_lost_settings(saved["param_groups"])
    if match.warning:
        warn(match.warning)
    return merged, state


def _was_saved_by_torch(group: Group) -> bool:
    """Whether this group was last saved by one of torch's own optimizers.

    Those optimizers keep state keys that they do not know, but do not update them.
    """
    return "differentiable" in group


def keep_own_width(wrapper: Optimizer, saved: dict[str, Any]) -> None:
    """Keep this optimizer's ``state_bits`` when ZeroRedundancyOptimizer loads a state dict.

    That loader passes the saved groups on unchanged, and ignores what a hook returns. It modifies
    the caller's dict in place, so this hook must too.
    """
    for group, own in zip(saved["param_groups"], wrapper.param_groups, strict=False):
        if "state_bits" in group.keys() | own.keys():
            group["state_bits"] = own.get("state_bits", DEFAULTS["state_bits"])


def adopt(group: Group, defaults: Group, state: Mapping[Tensor, State]) -> None:
    """Clean up after torch's own loader, which may have loaded a group that AdamW saved."""
    for own in filter(None, map(state.get, group["params"])):
        if _was_saved_by_torch(group):
            for key in EXTRA_KEYS:
                own.pop(key, None)
        _widen_scalars(own)
    for name in _TORCH_ONLY_KEYS:
        group.pop(name, None)
    group.update(
        {name: defaults[name] for name in SETTINGS if name in defaults.keys() - group.keys()}
    )
    group[VERSION_KEY] = FORMAT_VERSION


def _widen_scalars(state: State) -> None:
    """Undo a cast of the whole state, which would otherwise be taken for AdamW's work."""
    if "entropy_state" in state and state["entropy_state"].dtype != torch.float64:
        for key in "step", "entropy_state":
            if isinstance(state.get(key), Tensor):
                state[key] = _converted(state[key], torch.float64)


def _copy_state(
    param: Tensor, saved: Mapping[str, Any], rule: Rule, position: int, is_from_torch: bool
) -> State:
    dropped = {"max_exp_avg_sq", "exp_avg_sq"} if rule.is_muon else {"max_exp_avg_sq"}
    if is_from_torch and isinstance(saved, Mapping):
        # Torch's loader casts entropy_state like a moment. If it has not, the group only has
        # torch's keys because BGEAdam was built from AdamW's groups.
        kinds = [getattr(saved.get(key), "dtype", None) for key in ("entropy_state", "exp_avg")]
        if kinds[0] != torch.float64 or kinds[1] == torch.float64:
            dropped |= {*EXTRA_KEYS, PIECES_KEY}
    if isinstance(saved, Mapping):
        # A flattened distributed checkpoint gives an empty dict for each key that it lacks.
        dropped |= {key for key in EXTRA_KEYS if isinstance(saved.get(key), dict)}
        saved = {key: value for key, value in saved.items() if key not in dropped}
    check_state(param, saved, rule)
    state = dict(saved)
    check_moment_values(state)
    _widen_scalars(state)
    fit_state(param, state, rule, lambda: position, copy=True)
    return state


def _check_outline(saved: Mapping[str, Any]) -> None:
    saved_groups = saved.get("param_groups")
    if not (
        isinstance(saved.get("state"), Mapping)
        and isinstance(saved_groups, Sequence)
        and all(isinstance(group, Mapping) and "params" in group for group in saved_groups)
    ):
        raise ValueError(
            "this is not an optimizer's state dict, which has 'state' and 'param_groups': "
            "pass what optimizer.state_dict() returned"
        )


def _merge_group(saved: Group, current: Group, keys: list[Any]) -> Group:
    merged = (
        {name: current[name] for name in SETTINGS if name in current} | saved | {"params": keys}
    )
    if saved.get("update") == "muon" and current.get("update") == "adam":
        raise ValueError(
            "the state dict is from a run in which Muon updated parameters that Adam updates here, "
            "and Muon does not keep the exp_avg_sq that Adam needs. Build the optimizer with the "
            "same parameters under Muon as in that run"
        )
    # The back end, these settings and the names come from this optimizer, not the checkpoint.
    own = {"capturable", "state_bits"}
    merged |= {"backend": current["backend"], VERSION_KEY: FORMAT_VERSION}
    merged = {name: value for name, value in merged.items() if name not in _TORCH_ONLY_KEYS | own}
    return merged | {
        name: current[name] for name in current.keys() & {*own, "update", "param_names"}
    }


def _warn_of_lost_settings(saved_groups: Sequence[Group]) -> None:
    if any(group.get("amsgrad") for group in saved_groups):
        warn(
            "the state dict was saved with amsgrad=True, which BGEAdam does not support. Training "
            "continues from exp_avg_sq, and max_exp_avg_sq is dropped"
        )
    if any(
        group.get("weight_decay") and not group.get("decoupled_weight_decay", True)
        for group in saved_groups
    ):
        warn(
            "the state dict is from an optimizer that applied weight_decay as an L2 penalty. "
            "BGEAdam will apply it as decoupled weight decay, as AdamW does"
        )
