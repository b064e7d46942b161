"""Telling a model's hidden matrices from its embeddings, heads, norms and biases.

It uses the types, names and order of the modules, and runs nothing. When in doubt, it leaves a
parameter to Adam, which is the safe choice.
"""

import re
from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

_WEIGHT = re.compile(r"weight.*|.*_weight|kernel|w\d?|v\d|w_.*|lora_[ab]", re.IGNORECASE)
_EXPERTS = re.compile(r"expert|moe|stack|_proj$", re.IGNORECASE)
_NOT_A_LAYER = re.compile(r"norm|(embed|embedding)$", re.IGNORECASE)
_PATCH_EMBEDDING = re.compile(r"patch.*(embed|conv)|^conv_proj$", re.IGNORECASE)
_HEAD = re.compile(
    r"(?!pre_)(.*_)?(heads?|classifier|logits|score|outputs?|actor|critic)"
    r"|unembed.*|embed_out|(class|bbox)_embed",
    re.IGNORECASE,
)
_LISTS = nn.ModuleList, nn.ModuleDict


class _Use(NamedTuple):
    """A module's use of a parameter. ``path`` is the module's name, split at the dots."""

    path: tuple[str, ...]
    module: nn.Module
    attribute: str
    param: Tensor


def hidden_matrices(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that Muon should step."""
    modules = _modules_by_path(model)
    uses = _uses_in(modules)
    weights = [use for use in uses if _is_weight(use, modules.get(use.path[:-1]))]
    blocks = _repeated_blocks(modules)
    outer = [
        use
        for use in weights
        if not any(use.path[:length] in blocks for length in range(len(use.path)))
    ]
    # A parameter that is tied to an embedding or a head counts as that embedding or head.
    others = Counter(id(use.param) for use in uses) - Counter(id(use.param) for use in weights)
    # A frozen teacher, or an average of the weights, may come after the head that is trained.
    heads = {
        id(use.param)
        for layers in (outer, [use for use in outer if use.param.requires_grad])
        for use in _heads_among(layers, modules, set(others))
    }
    return {id(use.param) for use in weights if _is_matrix(use.param)} - others.keys() - heads


def stacked_matrices(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that have a matrix for each expert or attention head."""
    return {id(use.param) for use in _uses_in(_modules_by_path(model)) if _is_stack(use)}


def _modules_by_path(model: nn.Module) -> dict[tuple[str, ...], nn.Module]:
    named = model.named_modules(remove_duplicate=False)
    return {tuple(name.split(".")) if name else (): module for name, module in named}


def _uses_in(modules: dict[tuple[str, ...], nn.Module]) -> list[_Use]:
    uses = []
    for path, module in modules.items():
        for attribute, param in module.named_parameters(recurse=False):
            if isinstance(module, ParametrizationList):  # layer.parametrizations.weight.original
                uses.append(_Use(path[:-2], modules[path[:-2]], path[-1], param))
            else:
                uses.append(_Use(path, module, attribute, param))
    return uses


def _type_name(module: nn.Module | None) -> str:
    return str(getattr(module, "original_name", type(module).__name__))  # TorchScript keeps it.


def _is_stack(use: _Use) -> bool:
    is_filter = hasattr(use.module, "kernel_size") or "conv" in _type_name(use.module).lower()
    return use.param.ndim == 3 and not is_filter


def _is_weight(use: _Use, parent: nn.Module | None) -> bool:
    """Whether the module multiplies its input by the parameter."""
    if use.param.ndim < 2 or isinstance(use.module, nn.Embedding | nn.EmbeddingBag):
        return False
    kind = _type_name(use.module)
    if not isinstance(use.module, nn.Linear) and _NOT_A_LAYER.search(kind):
        return False
    if any(map(_PATCH_EMBEDDING.search, (_type_name(parent), *use.path[-2:]))):
        return False
    if not _is_stack(use):
        return bool(_WEIGHT.fullmatch(use.attribute))
    names = kind, *use.path[-1:], use.attribute
    is_named = _WEIGHT.fullmatch(use.attribute) or any(map(_EXPERTS.search, names))
    return bool(is_named) and min(use.param.shape) > 1 and "bias" not in use.attribute


def _is_matrix(param: Tensor) -> bool:
    return sum(size > 1 for size in param.shape) > 1 and len(param) > 1


def _repeated_blocks(modules: dict[tuple[str, ...], nn.Module]) -> set[tuple[str, ...]]:
    """Return the paths of modules such as transformer layers, in which there is no head."""
    blocks = set()
    for path, parent in modules.items():
        if not isinstance(parent, (nn.Sequential, *_LISTS)) or (path and _HEAD.fullmatch(path[-1])):
            continue
        kinds = Counter(map(type, parent.children()))
        for name, child in parent.named_children():
            is_repeated = kinds[type(child)] > 1 or (
                isinstance(parent, _LISTS) and len(parent) == 1
            )
            layers = sum(param.ndim > 1 for param in child.parameters())
            if is_repeated and layers > 1 and type(child) is not nn.Sequential:
                blocks.add((*path, name))
    return blocks


def _heads_among(
    layers: list[_Use], modules: dict[tuple[str, ...], nn.Module], tied: set[int]
) -> list[_Use]:
    # A head may have hidden layers of its own, before its last one.
    named = {}
    for use in layers:
        for length in range(1, len(use.path) + 1):
            if _HEAD.fullmatch(use.path[length - 1]):
                is_several = isinstance(modules[use.path[:length]], _LISTS)
                named[use.path[: length + is_several]] = use
    heads = [*named.values(), *(use for use in layers if id(use.param) in tied)]
    tables = [x.weight.shape for x in modules.values() if isinstance(x, nn.Embedding)]
    if tables and not heads and (largest := max(tables))[0] != largest[1]:
        heads = [use for use in layers if use.param.shape == largest][-1:]
    # Modules are usually defined in the order in which they run, but a head may come first.
    if layers and not any(len(layers[-1].param) == head.param.size(1) for head in heads):
        heads.append(layers[-1])
    return heads
