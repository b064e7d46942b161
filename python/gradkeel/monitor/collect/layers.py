"""Which parameters a monitor watches as its model changes."""

import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkeel._compat.deepspeed import partitioning_of
from gradkeel._compat.modules import ModuleStructure, named_tensors, names_with_wrappers
from gradkeel._compat.wrappers import is_flattened_by_fsdp1
from gradkeel._distributed import is_distributed, is_elsewhere
from gradkeel._errors import warn

NameFilter = str | re.Pattern[str] | Callable[[str], object]

_ABSENT = torch.empty(0, device="cpu")


class Layers:
    """The watched parameters. A name keeps its column for good, so columns are only ever added.

    Attributes:
        params: One for each name. An empty tensor stands for a layer that the model has lost.
        changed: The names that came or went during the run.
        group_numbers: Each one's parameter group, counted from 1, or 0 for none.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, name_filter: NameFilter | None
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._accepts = compile_filter(model, name_filter)
        self.names: tuple[str, ...] = ()
        self.params: list[Tensor] = []
        self.changed: set[str] = set()
        # A monitor may be meant for a part of what the optimizer trains. So of the parameters
        # outside the model, only those that the optimizer is given later are watched.
        self._seen = {id(param): param for params in self._groups() for param in params}
        self.refresh()
        self.changed.clear()
        if any(map(is_flattened_by_fsdp1, self.params)):
            warn(
                "under FSDP1, the monitor sees only this rank's shard of each gradient. Use FSDP2 "
                "(fully_shard) to monitor whole gradients"
            )

    def are_stale(self) -> bool:
        """Whether the model or the optimizer has gained, lost or replaced anything."""
        members = self._list_members()
        return (
            self._structure.has_changed()
            or len(members) != len(self._members)
            or not all(map(operator.is_, members, self._members))
        )

    def _list_members(self) -> list[Tensor | None]:
        return [*itertools.chain(*self._structure.parameter_views, *self._groups())]

    def refresh(self, saved_names: Sequence[str] = ()) -> None:
        """Find the parameters again. Any of ``saved_names`` that is new gets a column too."""
        before = dict(zip(self.names, self.params, strict=True))
        in_model = named_tensors(self.model)
        for name in in_model.keys() & before.keys():
            # From a forward pass on, FSDP2 shows a gathered copy, which is not what it trains.
            if is_distributed(before[name]) and not is_distributed(in_model[name]):
                in_model[name] = before[name]
        found = in_model | dict(self._outside(in_model, {*self.names, *saved_names}))
        found = {name: param for name, param in found.items() if self._accepts(name, param)}
        self.changed |= found.keys() ^ before.keys()
        self.names = tuple(dict.fromkeys([*self.names, *found, *saved_names]))
        params = [found.get(name, _ABSENT) for name in self.names]
        if list(map(id, params)) != list(map(id, self.params)):
            self.params = params  # Callers detect a change by the list's identity.
        self.places = {id(x): index for index, x in enumerate(params) if x is not _ABSENT}

        optimized = {id(x): number for number, xs in enumerate(self._groups(), 1) for x in xs}
        self._seen = {key: param for key, param in self._seen.items() if key in optimized}
        self._seen |= {id(param): param for param in in_model.values()}
        self.is_optimized = np.array([id(x) in optimized or not optimized for x in self.params])
        self.group_numbers = np.array([optimized.get(id(x), 0) for x in self.params], np.intp)
        self.is_whole_optimizer = optimized.keys() <= self.places.keys()
        self.is_here = np.array([not is_elsewhere(param) for param in self.params])
        self.values_per_element = np.array([1.0 + param.is_complex() for param in self.params])
        self._structure = ModuleStructure(self.model)
        self._members = self._list_members()

    def _groups(self) -> list[list[Tensor]]:
        return [group["params"] for group in param_groups(self.optimizer)]

    def _outside(
        self, in_model: dict[str, Tensor], known: set[str]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the optimizer's parameters that are to be watched although the model lacks them."""
        model_ids, taken = set(map(id, in_model.values())), set(in_model)
        for number, group in enumerate(param_groups(self.optimizer)):
            given_names = dict(enumerate(group.get("param_names", ())))
            for index, param in enumerate(group["params"]):
                if id(param) in model_ids:
                    continue
                name = given_names.get(index)
                if not name or name in taken:
                    name = f"param_groups[{number}][{index}]"
                taken.add(name)
                if name in known or id(param) not in self._seen:
                    yield name, param


def param_groups(optimizer: Optimizer | None) -> list[dict[str, Any]]:
    """Return the groups with the model's parameters, where DeepSpeed has put its flat ones."""
    return (partitioning_of(optimizer) or optimizer).param_groups if optimizer else []


def compile_filter(
    model: nn.Module, name_filter: NameFilter | None
) -> Callable[[str, Tensor], object]:
    """Return a test of a parameter and its name, which accepts at least one of the model's."""
    named = named_tensors(model)
    if not named:
        raise ValueError("the model has no parameters")
    if name_filter is None:
        return lambda *_: True
    if isinstance(name_filter, OfOptimizer):
        return name_filter.compile(model)
    if isinstance(name_filter, str | re.Pattern):
        try:
            name_filter = re.compile(name_filter).search
        except re.error as error:
            raise ValueError(f"name_filter is not a regular expression: {error}") from None
    if not callable(accepts := name_filter):
        raise TypeError(f"name_filter must be a regular expression or a function; got {accepts!r}")

    # A filter may be written for names with a wrapper's prefix, such as "^module.head". Assume
    # so if it gives the same answer for all plain names, and accepts a prefixed name.
    full_names = names_with_wrappers(model)
    full = {name: full_names.get(id(param), name) for name, param in named.items()}
    verdicts = {bool(accepts(name)) for name in named}
    if len(verdicts) == 1 and any(map(accepts, full.values())):
        return lambda name, _: accepts(full.get(name, name))
    if True not in verdicts:
        raise ValueError(
            "name_filter accepts none of the model's parameters, which have names like "
            f"{next(iter(named))!r}"
        )
    return lambda name, _: accepts(name)


class OfOptimizer:
    """A ``name_filter`` narrowed to whatever one of several optimizers holds at the time."""

    def __init__(self, optimizer: Optimizer, name_filter: NameFilter | None) -> None:
        self._optimizer, self._name_filter = optimizer, name_filter

    def accepts_any(self, model: nn.Module) -> bool:
        return any(itertools.starmap(self.compile(model), named_tensors(model).items()))

    def compile(self, model: nn.Module) -> Callable[[str, Tensor], object]:
        accepts, optimizer = compile_filter(model, self._name_filter), self._optimizer
        return lambda name, param: (
            accepts(name, param)
            and any(x is param for group in optimizer.param_groups for x in group["params"])
        )
