"""Dividing a model's parameters between Muon and Adam, and showing the result."""

import fnmatch
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradkeel._arguments import check_choice
from gradkeel._backends import UPDATES
from gradkeel._compat.wrappers import is_flattened_by_fsdp1
from gradkeel._errors import warn
from gradkeel._text import some_of
from gradkeel.optim._muon.hidden import hidden_matrices, stacked_matrices
from gradkeel.optim._muon.shapes import looks_like_stack
from gradkeel.optim._parameters import FLATTENED_BY_FSDP1, ParameterFault, check_matrix, describe
from gradkeel.optim._settings import Group, read_rule

_MAX_NAMES_SHOWN = 24


def divide_groups(
    model: nn.Module, groups: Sequence[Group] | None, override: Mapping[str, str] | None
) -> list[Group]:
    """Split each group into Muon and Adam groups. With no groups, split the whole model."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            "with_muon takes the model (an nn.Module), because it needs to know which layer each "
            f"parameter belongs to; got {type(model).__name__}. To choose the parameters yourself, "
            "pass BGEAdam a parameter group with update='muon'"
        )
    if lazy := next((name for name, x in model.named_parameters() if is_lazy(x)), None):
        raise ValueError(
            f"parameter {lazy!r} has no shape yet: run the model once before with_muon"
        )
    if any(map(is_flattened_by_fsdp1, model.parameters())):
        raise ValueError(FLATTENED_BY_FSDP1)
    chosen, stacks = hidden_matrices(model), stacked_matrices(model)
    _apply_override(model, chosen, {} if override is None else override)
    if not override and not any(id(x) in chosen and x.requires_grad for x in model.parameters()):
        warn(
            "with_muon found no hidden matrix (a hidden layer's weight) that requires a gradient, "
            "so Muon will update nothing. If it missed some, name them, as in "
            "override={'encoder.weight': 'muon'}"
        )
    divided = []
    for group in groups or [{"params": list(model.named_parameters())}]:
        parts = defaultdict(list)
        for entry in group["params"]:
            param = entry[1] if isinstance(entry, tuple) else entry
            parts[_settings_for(param, id(param) in chosen, id(param) in stacks)].append(entry)
        in_order = sorted(parts, key=lambda settings: ("update", "adam") in settings)
        divided += [group | dict(key) | {"params": parts[key]} for key in in_order]
    return divided


def _settings_for(param: Tensor, is_muon: bool, is_stack: bool) -> tuple[tuple[str, object], ...]:
    if is_muon and is_stack != looks_like_stack(param):
        return ("update", "muon"), ("stacked", is_stack)
    return (("update", "muon" if is_muon else "adam"),)


def _apply_override(model: nn.Module, chosen: set[int], override: Mapping[str, str]) -> None:
    if not isinstance(override, Mapping) or not all(isinstance(key, str) for key in override):
        raise TypeError(
            "override must be a dict that maps names to 'muon' or 'adam', such as "
            f"{{'fc': 'muon'}}; got {override!r}"
        )
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern, update in override.items():
        is_muon = check_choice(f"override[{pattern!r}]", update, UPDATES) == "muon"
        matches = [
            param
            for name, param in named
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        ]
        matrices = {id(param) for param in matches if param.ndim > 1}
        if not (matrices if is_muon else matches):
            kind = "matrix" if matches else "parameter"
            raise ValueError(
                f"override[{pattern!r}] matches no {kind}. Use a name from "
                "model.named_parameters() or model.named_modules(); * is a wildcard"
            )
        if is_muon:
            chosen |= matrices
        else:
            chosen -= matrices


def check_muon_group(groups: Sequence[Group]) -> None:
    """Raise ValueError if the last group uses Muon and has a parameter that is not a matrix."""
    if read_rule(groups[-1], wait=False).is_muon:
        for param in groups[-1]["params"]:
            try:
                if not is_lazy(param):
                    check_matrix(param)
            except ParameterFault as fault:
                raise ValueError(f"cannot add {describe(groups, param)}: {fault}") from None


def describe_split(groups: Sequence[Group]) -> list[str]:
    """Return a paragraph on each update's trainable parameters, or none if Muon has no group."""
    if not any(group.get("update") == "muon" for group in groups):
        return []
    paragraphs = []
    for update in reversed(UPDATES):
        own = [group for group in groups if group.get("update", "adam") == update]
        trained = [
            (param, name)
            for group in own
            for param, name in zip_longest(group["params"], group.get("param_names", ()))
            if param is not None and param.requires_grad
        ]
        sizes = [0 if is_lazy(param) else param.numel() for param, _ in trained]
        names = _in_short([name for _, name in trained if name])
        tensors = "tensor" if len(sizes) == 1 else "tensors"
        text = f"{update.title()} updates {len(sizes)} {tensors} with {sum(sizes):,} elements"
        text += f": {names}" if names else ""
        paragraphs.append(
            textwrap.fill(text, 100, subsequent_indent="    ", break_long_words=False)
        )
    return paragraphs


def _in_short(names: list[str]) -> str:
    """List the names, with one pattern for those that differ in their indices alone."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<=\.)\d+(?=\..+\.)", "*", name)].append(name)
    shown = [f"{key} ({len(same)})" if len(same) > 1 else same[0] for key, same in alike.items()]
    return some_of(shown, _MAX_NAMES_SHOWN)
