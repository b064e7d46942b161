"""Trainable tensors that the loss uses and that the model has not registered."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from gradkeel._text import some_of
from gradkeel._tracing import (
    Call,
    Locator,
    Site,
    leaves_among,
    named_modules,
    nodes_behind,
    optimized_params,
    walk,
)
from gradkeel.audit._model.results import ModelFinding

_UNSEEN = "so parameters() and state_dict() leave them out."
# For each origin: the message and the fix.
_ORIGINS = {
    "attribute": (
        f"The loss uses these tensors, but the model has not registered them, {_UNSEEN}",
        "Keep layers in an nn.ModuleList or nn.ModuleDict, and tensors in an nn.Parameter or an "
        "nn.ParameterList.",
    ),
    "computed": (
        f"These tensors come from an operation on a parameter, such as to(), {_UNSEEN}",
        "Apply the operation first, as in nn.Parameter(tensor.to(dtype)).",
    ),
    "created": (
        "These parameters are created during the forward pass, after the optimizer was created.",
        "Create them in __init__.",
    ),
    "outside": (
        "The loss uses these parameters, but neither the model nor the optimizer has them.",
        "Add them to the optimizer, or freeze them if they are not meant to learn.",
    ),
}


class Unregistered(NamedTuple):
    """A leaf of the loss's graph.

    Attributes:
        origin: A key of ``_ORIGINS``, or ``"other_model"`` if another module has registered it.
        site: Its first use.
    """

    leaf: Tensor
    name: str
    origin: str
    site: Site


def held_by(model: nn.Module) -> dict[Tensor, str]:
    """Return the tensors in a model's attributes that require a gradient and are no parameters."""
    registered = _registered_in(model)
    roots = {f"model.{name}".rstrip("."): module for name, module in named_modules(model)}
    return {
        item: name.removeprefix("model.")
        for name, item in walk(roots, {}, follows_code=False)
        if issubclass(type(item), Tensor) and item.requires_grad and item not in registered
    }


def _registered_in(model: nn.Module) -> set[Tensor]:
    return {*model.parameters(), *optimized_params(model).values()}


class UnregisteredFinder:
    """Finds unregistered tensors. Create it before the forward pass, and pass it each operator."""

    def __init__(self, model: nn.Module, loss: object, locator: Locator) -> None:
        self._locator = locator
        self._registered, self._held = _registered_in(model), held_by(model)
        self._outside: dict[Tensor, str] = {}
        self._of_other_models: set[Tensor] = set()
        for name, item in walk({"loss": loss}, {}):
            if issubclass(type(item), Tensor):
                self._outside[item] = name
            elif issubclass(type(item), nn.Module):
                self._of_other_models.update(item.parameters(recurse=False))
        self._first_uses: dict[Tensor, Site] = {}
        self._inputs: set[Tensor] = set()

    def see(self, call: Call, site: Site) -> None:
        for tensor in call.inputs:
            is_parameter = isinstance(tensor, nn.Parameter) and tensor not in self._registered
            if (is_parameter or tensor in self._held) and tensor not in self._first_uses:
                self._first_uses[tensor] = site
                # An input may require a gradient too, as for a gradient penalty.
                inputs = () if is_parameter else self._locator.module_inputs() or ()
                if any(tensor is x for x in inputs):
                    self._inputs.add(tensor)

    def among(self, leaves: list[Tensor], made_here: set[Tensor]) -> list[Unregistered]:
        """Return the unregistered tensors among ``leaves``, the leaves of the loss's graph.

        ``made_here`` has the leaves that the forward pass created.
        """
        found: dict[Tensor, Unregistered] = {}
        for tensor, name in self._held.items():
            if tensor in self._first_uses and tensor not in self._inputs:
                behind = [tensor] if tensor.is_leaf else leaves_among(nodes_behind(tensor.grad_fn))
                # Skip a stored activation, which is computed from registered parameters.
                if self._registered.isdisjoint(behind):
                    origin = "attribute" if tensor.is_leaf else "computed"
                    site = self._first_uses[tensor]
                    for leaf in behind:
                        found.setdefault(leaf, Unregistered(leaf, name, origin, site))
        for leaf, site in self._first_uses.items():
            if leaf not in found and isinstance(leaf, nn.Parameter):
                origin = "other_model" if leaf in self._of_other_models else "outside"
                name = self._outside.get(leaf, f"a parameter of shape {tuple(leaf.shape)}")
                if leaf in made_here or leaf in self._outside:
                    origin = "created" if leaf in made_here else origin
                    found[leaf] = Unregistered(leaf, name, origin, site)
        used = set(leaves)
        return [x for x in found.values() if x.leaf in used]


def unregistered_findings(
    found: list[Unregistered], optimized: set[int] | None
) -> tuple[list[ModelFinding], list[str]]:
    """Return findings and notes. ``optimized`` has the ids that the optimizers hold, if known."""
    by_origin: dict[str, list[Unregistered]] = defaultdict(list)
    for each in found:
        is_outside = each.origin in ("outside", "other_model")
        if optimized is not None and id(each.leaf) in optimized:
            by_origin["optimized"] += [] if is_outside else [each]
        elif optimized is not None or not is_outside:
            by_origin[each.origin].append(each)
    notes = {
        "optimized": (
            "The optimizer holds these tensors, but the model has not registered them, so "
            "state_dict() will not save them"
        ),
        "other_model": (
            "The loss uses these parameters of another module, but the optimizer does not hold them"
        ),
    }
    return list(_findings(by_origin)), [
        f"{text}: {some_of([x.name for x in by_origin[origin]])}."
        for origin, text in notes.items()
        if by_origin[origin]
    ]


def _findings(by_origin: dict[str, list[Unregistered]]) -> Iterator[ModelFinding]:
    for origin, (message, fix) in _ORIGINS.items():
        if group := by_origin[origin]:
            site, names = group[0].site, tuple(x.name for x in group)
            file, line = site.user_line or (None, None)
            yield ModelFinding(
                "not_optimized", names, "unregistered", file, line, site.module, message, fix
            )
