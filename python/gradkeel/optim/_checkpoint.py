"""The saved form of the state, and the way back from it or from AdamW's."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradkeel._backends.rule import Rule, State
from gradkeel._errors import reading_saved_data, warn
from gradkeel.optim._parameters import ParameterFault, describe
from gradkeel.optim._settings import SETTINGS, Group, read_policy, read_rule_of, without_numpy
from gradkeel.optim._state import check_moment_values, check_state, fit_state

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
        # Neither gloo nor NCCL can gather int16.
        if "residual" in state:
            saved["state"][key] = state | {"residual": state["residual"].int()}
    return saved


@reading_saved_data(is_unchecked=True)
def convert(
    saved: Mapping[str, Any], groups: Sequence[Group]
) -> tuple[list[Group], dict[Tensor, State]]:
    """Return the groups to load, and a copy of the state that fits the parameters of ``groups``.

    Settings that the checkpoint lacks keep their values. Raises ValueError, having
    changed nothing, if the checkpoint does not fit.
    """
    _check_outline(saved, groups)
    pairs = list(zip(saved["param_groups"], groups, strict=True))
    merged = [_merge_group(saved_group, group) for saved_group, group in pairs]
    read_policy(merged)

    state = {}
    for index, (saved_group, group) in enumerate(pairs):
        rule = read_rule_of(index, merged[index])
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            if saved["state"].get(key, {}) == {}:
                continue
            try:
                state[param] = _copy_state(param, saved["state"][key], rule)
            except ParameterFault as fault:
                raise ValueError(f"cannot load {describe(groups, param)}: {fault}") from None
    _warn_of_lost_settings(saved["param_groups"])
    return merged, state


def _copy_state(param: Tensor, saved: Mapping[str, Any], rule: Rule) -> State:
    check_state(param, saved)
    state = {key: value for key, value in saved.items() if key != "max_exp_avg_sq"}
    fit_state(param, state, rule, copy=True)
    check_moment_values(state)
    return state


def _check_outline(saved: Mapping[str, Any], groups: Sequence[Group]) -> None:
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
    saved_sizes = [len(group["params"]) for group in saved_groups]
    sizes = [len(group["params"]) for group in groups]
    if saved_sizes != sizes:
        raise ValueError(
            f"the state has parameter groups of sizes {saved_sizes}, but this optimizer has "
            f"{sizes}: build it with the same groups as the one that was saved"
        )
    if strays := saved["state"].keys() - {key for group in saved_groups for key in group["params"]}:
        raise ValueError(
            f"the state has an entry {strays.pop()!r} for no parameter of its groups: its keys "
            "must be those that the groups list under 'params'"
        )


def _merge_group(saved: Group, current: Group) -> Group:
    merged = {name: current[name] for name in SETTINGS} | saved
    # The back end and `capturable` suit this program, not the one that saved.
    merged |= {"backend": current["backend"], VERSION_KEY: FORMAT_VERSION}
    merged = {name: value for name, value in merged.items() if name not in _TORCH_ONLY_KEYS}
    return merged | {name: current[name] for name in current.keys() & {"capturable"}}


def _warn_of_lost_settings(saved_groups: Sequence[Group]) -> None:
    if any(group.get("amsgrad") for group in saved_groups):
        warn("the loaded state used amsgrad, which BGEAdam lacks: it carries on from exp_avg_sq")
    if any(
        group.get("weight_decay") and not group.get("decoupled_weight_decay", True)
        for group in saved_groups
    ):
        warn("the loaded state used an L2 penalty: BGEAdam decouples weight_decay, as AdamW does")
