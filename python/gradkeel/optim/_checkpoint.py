"""The saved form of the state, and the way back from it or from AdamW's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkeel._backends.rule import Rule, State
from gradkeel._errors import reading_saved_data, warn
from gradkeel._tensors import has_float64
from gradkeel.optim._matching import match_parameters
from gradkeel.optim._parameters import ParameterFault, describe
from gradkeel.optim._settings import SETTINGS, Group, read_policy, read_rule_of, without_numpy
from gradkeel.optim._state import EXTRA_KEYS, check_moment_values, check_state, fit_state

# It is kept in every group, because torch.distributed.checkpoint drops top-level keys.
VERSION_KEY = "format_version"
FORMAT_VERSION = 1

# These choose among torch's implementations, and change how its loader treats state.
_TORCH_ONLY_KEYS = frozenset(
    ("amsgrad", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
)


def make_portable(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict in types that safe loading and collectives accept."""
    for group in saved["param_groups"]:
        group.update({name: without_numpy(value) for name, value in group.items()})
    for key, state in saved["state"].items():
        portable = dict(state)
        if "residual" in state:
            # Neither gloo nor NCCL can gather int16. After pruning, the next step resets it.
            residual, moment = state["residual"], state["exp_avg"]
            fits = residual.shape == moment.shape
            portable["residual"] = (residual if fits else torch.zeros_like(moment)).int()
        if "entropy_state" in state and state["entropy_state"].dtype != torch.float64:
            portable["entropy_state"] = state["entropy_state"].cpu().double()
        saved["state"][key] = portable
    return saved


@reading_saved_data(is_unchecked=True)
def convert(
    saved: Mapping[str, Any], groups: Sequence[Group]
) -> tuple[list[Group], dict[Tensor, State]]:
    """Return the groups to load, and a copy of the state that fits the parameters of ``groups``.

    Settings that the checkpoint lacks keep their values. Raises ValueError, having
    changed nothing, if the checkpoint does not fit.
    """
    _check_outline(saved)
    match = match_parameters(saved["param_groups"], groups)
    if strays := saved["state"].keys() - {key for keys in match.keys for key in keys}:
        raise ValueError(
            f"the state has an entry {strays.pop()!r} for no parameter of its groups: its keys "
            "must be those that the groups list under 'params'"
        )
    merged = [
        _merge_group(source, group, keys)
        for source, group, keys in zip(match.groups, groups, match.keys, strict=True)
    ]
    read_policy(merged)

    dropped = {"max_exp_avg_sq"}
    if any(map(was_saved_by_torch, saved["param_groups"])):
        dropped |= set(EXTRA_KEYS)
    state = {}
    for index, (keys, group) in enumerate(zip(match.keys, groups, strict=True)):
        rule = read_rule_of(index, merged[index])
        for key, param in zip(keys, group["params"], strict=True):
            if saved["state"].get(key, {}) == {}:
                continue
            try:
                state[param] = _copy_state(param, saved["state"][key], rule, dropped)
            except ParameterFault as fault:
                raise ValueError(f"cannot load {describe(groups, param)}: {fault}") from None
    _warn_of_lost_settings(saved["param_groups"])
    if match.warning:
        warn(match.warning)
    return merged, state


def was_saved_by_torch(group: Group) -> bool:
    """Whether one of torch's optimizers had this group last.

    Those keep the state that they do not know, without updating it. A group with our settings
    and no version is AdamW's that reached BGEAdam through torch's loader.
    """
    is_torchs = "differentiable" in group
    return is_torchs and (VERSION_KEY in group or "entropy_mode" not in group)


def adopt(group: Group, defaults: Group, state: Mapping[Tensor, State]) -> None:
    """Finish the work of torch's own loader, which may have brought AdamW's group."""
    is_stale = was_saved_by_torch(group)
    for param in group["params"]:
        own = state.get(param, {})
        if is_stale:
            for key in EXTRA_KEYS:
                own.pop(key, None)
        elif "entropy_state" in own and has_float64(param.device):
            own["entropy_state"] = own["entropy_state"].double()  # It was cast like a moment.
    for name in _TORCH_ONLY_KEYS - {"capturable"}:
        group.pop(name, None)
    group.update({name: defaults[name] for name in SETTINGS if name not in group})
    group[VERSION_KEY] = FORMAT_VERSION


def _copy_state(param: Tensor, saved: Mapping[str, Any], rule: Rule, dropped: set[str]) -> State:
    if isinstance(saved, Mapping):
        saved = {key: value for key, value in saved.items() if key not in dropped}
    check_state(param, saved)
    state = dict(saved)
    fit_state(param, state, rule, copy=True)
    check_moment_values(state)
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
    for group in saved_groups:
        version = group.get(VERSION_KEY, FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the state has format version {version!r}, and this gradkeel reads version "
                f"{FORMAT_VERSION}: upgrade gradkeel to load it"
            )
        if "betas" not in group:
            raise ValueError("the state is not BGEAdam's or AdamW's: its groups have no 'betas'")


def _merge_group(saved: Group, current: Group, keys: list[Any]) -> Group:
    merged = {name: current[name] for name in SETTINGS} | saved | {"params": keys}
    # The back end, `capturable` and the names suit this program, not the one that saved.
    merged |= {"backend": current["backend"], VERSION_KEY: FORMAT_VERSION}
    merged = {name: value for name, value in merged.items() if name not in _TORCH_ONLY_KEYS}
    return merged | {name: current[name] for name in current.keys() & {"capturable", "param_names"}}


def _warn_of_lost_settings(saved_groups: Sequence[Group]) -> None:
    if any(group.get("amsgrad") for group in saved_groups):
        warn("the loaded state used amsgrad, which BGEAdam lacks: it carries on from exp_avg_sq")
    if any(
        group.get("weight_decay") and not group.get("decoupled_weight_decay", True)
        for group in saved_groups
    ):
        warn("the loaded state used an L2 penalty: BGEAdam decouples weight_decay, as AdamW does")
