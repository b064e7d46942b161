"""Matching the parameters and groups of a state dict to the optimizer's parameters and groups."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from gradkeel.optim._settings import SETTINGS, Group

# What DDP, torch.compile, FSDP1 and activation checkpointing add to a name.
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Match(NamedTuple):
    """For each of the optimizer's groups, a saved group and the keys of its parameters' state."""

    groups: Sequence[Group]
    keys: list[list[Any]]
    warning: str | None


def match_parameters(saved_groups: Sequence[Group], groups: Sequence[Group]) -> Match:
    """Match by name if both sides have the same names, and otherwise by position.

    Raises:
        ValueError: The names do not match, and neither do the sizes of the groups. Or a group
            would have parameters that were saved under different updates.
    """
    saved_keys = [list(group["params"]) for group in saved_groups]
    saved_names, names = _names_in(saved_groups), _names_in(groups)
    # torch.distributed.checkpoint puts names in place of numbers, and has matched by those. It
    # leaves "param_names" in the order in which they were saved.
    if any(isinstance(key, str) for keys in saved_keys for key in keys):
        saved_names = []
    if names and sorted(names) == sorted(saved_names) and len(set(names)) == len(names):
        return _match_by_name(saved_groups, groups)

    saved_sizes, sizes = list(map(len, saved_keys)), [len(group["params"]) for group in groups]
    if saved_sizes != sizes:
        raise ValueError(
            f"the state dict has parameter groups of sizes {saved_sizes}, but this optimizer has "
            f"{sizes}: build the optimizer with the same groups as the saved optimizer"
        )
    return Match(saved_groups, saved_keys, _describe_reordering(saved_names, names))


def _names_in(groups: Sequence[Group]) -> list[str]:
    """Return all names, or none unless every parameter has one."""
    if any(len(group.get("param_names", ())) != len(group["params"]) for group in groups):
        return []
    names = [name for group in groups for name in group.get("param_names", ())]
    return names if all(isinstance(name, str) for name in names) else []


def _match_by_name(saved_groups: Sequence[Group], groups: Sequence[Group]) -> Match:
    places = {
        name: (index, key)
        for index, group in enumerate(saved_groups)
        for name, key in zip(group.get("param_names", ()), group["params"], strict=True)
    }
    spare = [index for index, group in enumerate(saved_groups) if not group["params"]]
    sources, keys, warning = [], [], None
    for index, group in enumerate(groups):
        own = [places[name] for name in group.get("param_names", ())]
        keys.append([key for _, key in own])
        votes = Counter(source for source, _ in own).most_common()
        if not votes:  # An empty group has no name to go by.
            sources.append(spare.pop(0) if spare else min(index, len(saved_groups) - 1))
            continue
        sources.append(votes[0][0])
        if len({saved_groups[other].get("update", "adam") for other, _ in votes}) > 1:
            raise ValueError(
                "in the run that saved this state dict, Muon updated some parameters of group "
                f"{index} and Adam updated others. Build the optimizer as that run did, for "
                "example with BGEAdam.with_muon() and the same override"
            )
        if differing := _differences(saved_groups[other] for other, _ in votes):
            warning = (
                f"the parameters of group {index} were saved in groups that differ in {differing}. "
                "Each parameter's moments were restored, but the whole group now has the settings "
                f"of saved group {sources[-1]}"
            )
        elif differing := _differences(
            groups[i] for i, x in enumerate(sources) if x == sources[-1]
        ):
            warning = (
                f"the parameters of saved group {sources[-1]} are now in groups that differ in "
                f"{differing}. Each parameter's moments were restored, but the saved settings have "
                f"overwritten the settings of all those groups. Set {differing} again after loading"
            )
    has_scheduler = any("initial_lr" in group for group in saved_groups)
    if has_scheduler and len(groups) != len(saved_groups):
        warning = warning or (
            f"the state dict has {len(saved_groups)} parameter groups, but this optimizer has "
            f"{len(groups)}. The scheduler's saved state dict has one learning rate for each saved "
            "group, so it no longer fits: make a new scheduler, and pass last_epoch to it"
        )
    if has_scheduler and sources != list(range(len(saved_groups))):
        warning = warning or (
            "the parameter groups were saved in another order, and were matched by parameter name. "
            "A scheduler's state dict is matched by position, so loading it would give the groups "
            "each other's learning rates: list the groups in the saved order"
        )
    # Groups split from one saved group must not share a learning rate that is a tensor.
    matched = [
        deepcopy(saved_groups[x]) if sources.count(x) > 1 else saved_groups[x] for x in sources
    ]
    return Match(matched, keys, warning)


def _differences(groups: Iterable[Group]) -> str:
    first, *others = groups
    loaded = (
        name for name in SETTINGS if name not in ("state_bits", "update", "momentum", "stacked")
    )
    return ", ".join(x for x in loaded if any(other.get(x) != first.get(x) for other in others))


def _describe_reordering(saved_names: list[str], names: list[str]) -> str | None:
    """Return a warning if a parameter name appears at another position than in the state dict."""
    if not saved_names or not names:
        return None
    saved, own = _without_prefixes(saved_names), _without_prefixes(names)
    known = set(saved) & set(own)
    for index, pair in enumerate(zip(saved, own, strict=True)):
        if pair[0] != pair[1] and not known.isdisjoint(pair):
            return (
                "the state dict was loaded by position, because its parameter names do not match "
                "this optimizer's names one to one, and the order seems to have changed: "
                f"{names[index]!r} got the state of {saved_names[index]!r}. To match by name, give "
                "the parameters the same unique names when saving and when loading"
            )
    return None


def _without_prefixes(names: list[str]) -> list[tuple[str, ...]]:
    """Return the names' parts, without wrappers and without the leading parts that all share."""
    paths = [[part for part in name.split(".") if part not in _WRAPPERS] for name in names]
    while all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    return list(map(tuple, paths))
