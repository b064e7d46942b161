"""Routing one step's parameters to the back ends. All are checked before any is written."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradkeel._backends import (
    ELEMENT_KEYS,
    Batch,
    CpuBatch,
    CudaBatch,
    LocalParam,
    Rule,
    State,
    TorchBatch,
    announce_fallback,
    why_no_kernel,
    why_no_kernels_on,
)
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import (
    finish_reductions,
    first_element,
    is_distributed,
    is_elsewhere,
    layout_of,
    local,
    shard_like,
    shards_if_alike,
)
from gradkeel._errors import UnusableError
from gradkeel._tensors import is_on_gpu
from gradkeel.optim._parameters import (
    ParameterFault,
    check_matrix,
    check_steppable,
    describe,
    positions_in,
    takes_kernel,
)
from gradkeel.optim._settings import Group, read_rule
from gradkeel.optim._state import fit_state
from gradkeel.optim._state_checks import check_state

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

States = MutableMapping[Tensor, State]


@dataclass(slots=True)
class Batches:
    """One step's batches. The shards of distributed parameters have batches of their own.

    Attributes:
        backend: ``"native"``, ``"torch"`` or ``"mixed"``, or None if no parameter has a gradient.
        only_kernels: The one batch, if a single call of the CPU kernels does all the writing.
        has_muon: Whether any parameter may be one that Muon steps.
    """

    whole: Sequence[Batch]
    sharded: Sequence[Batch]
    backend: str | None
    only_kernels: CpuBatch | None = None
    has_muon: bool = False


def route(
    groups: Sequence[Group],
    state: States,
    backend: str,
    subset: Mapping[int, list[Tensor]] | None = None,
) -> Batches:
    """Return the parameters that have a gradient in batches, with their state made or refitted.

    Args:
        groups: The optimizer's parameter groups.
        state: The optimizer's state.
        backend: The optimizer's ``backend`` setting.
        subset: The parameters to step, by the index of their group. By default, all are.
    """
    cpu, pending, has_muon = CpuBatch(), [], False
    for index in range(len(groups)) if subset is None else subset:
        rule = read_rule(groups[index], index, wait=False)
        params = groups[index]["params"] if subset is None else subset[index]
        has_muon = has_muon or rule.update == "muon"
        if params and params[0].is_cpu and not rule.has_tensors and backend != "torch":
            # After the first step, the kernels usually take everything here.
            params = cpu.add_group(rule, params, state)
        if params:
            pending.append((index, rule, params))
    if not pending:
        return Batches(
            [cpu], (), "native" if len(cpu) else None, None if has_muon else cpu, has_muon
        )
    return _Router(cpu, groups, state, backend).route(pending, has_muon)


class _Route(NamedTuple):
    gpu: torch.device | None
    is_native: bool
    is_sharded: bool = False


class _Checked(NamedTuple):
    rule: Rule
    param: Tensor
    grad: Tensor
    route: _Route
    ready: LocalParam | None = None


class _Router:
    """Checks, prepares and routes the parameters that the CPU kernels did not take as they are."""

    def __init__(self, cpu: CpuBatch, groups: Sequence[Group], state: States, backend: str):
        self._groups, self._state, self._backend = groups, state, backend
        self._batches: dict[_Route, Batch] = {_Route(None, is_native=True): cpu}

    def route(self, pending: Sequence[tuple[int, Rule, list[Tensor]]], has_muon: bool) -> Batches:
        checked = []
        for index, rule, params in pending:
            if params := self._take_ready(rule, params):
                checked += self._check(index, rule, params)
        if checked:
            self._prepare(checked)
        used = [(route, batch) for route, batch in self._batches.items() if len(batch)]
        names = {batch.backend for _, batch in used}
        return Batches(
            [batch for route, batch in used if not route.is_sharded] or [CpuBatch()],
            [batch for route, batch in used if route.is_sharded],
            "mixed" if len(names) > 1 else next(iter(names), None),
            has_muon=has_muon,
        )

    def _batch(self, route: _Route) -> Batch:
        if route not in self._batches:
            self._batches[route] = _kernels(route.gpu) if route.is_native else TorchBatch(route.gpu)
        return self._batches[route]

    def _take_ready(self, rule: Rule, params: list[Tensor]) -> list[Tensor]:
        """Batch the parameters that pass the fast native checks, and return the others."""
        if self._backend == "torch":
            if rule.has_tensors:
                return params
            checker, batch = CpuBatch(), self._batch(_Route(None, is_native=False))
            params = checker.add_group(rule, params, self._state)
            for param in checker.params():
                batch.add(LocalParam(rule, param, param, param.grad, self._state[param]))  # type: ignore[arg-type]
            return params
        tried: set[torch.device] = set()
        while gpu := next(
            (p.device for p in params if is_on_gpu(p) and p.device not in tried), None
        ):
            tried.add(gpu)
            if why_no_kernels_on(gpu) is None:
                kernels = self._batch(_Route(gpu, is_native=True))
                assert isinstance(kernels, CudaBatch)
                params = kernels.add_group(rule.on(gpu), params, self._state)
        return params

    def _check(self, index: int, rule: Rule, params: list[Tensor]) -> list[_Checked]:
        @functools.cache
        def rule_for(gpu: torch.device | None) -> Rule:
            return rule.on(gpu) if gpu else read_rule(self._groups[index], index)

        checked = []
        for param in params:
            if (grad := param.grad) is None or is_elsewhere(param):
                continue
            if is_distributed(param) and (ready := self._ready_shard(rule_for, param, grad)):
                checked.append(ready)
                continue
            try:
                check_steppable(param, grad)
                if rule.is_muon:
                    check_matrix(param)
                check_state(param, self._state.get(param, {}), rule, wait=False)
                route = self._route_of(param, grad)
            except ParameterFault as fault:
                name = describe(self._groups, param)
                raise UnusableError(f"cannot step {name}: {fault}") from None
            checked.append(_Checked(rule_for(route.gpu), param, grad, route))
        return checked

    def _ready_shard(
        self, rule_for: Callable[[torch.device | None], Rule], param: DTensor, grad: Tensor
    ) -> _Checked | None:
        """Return the shard if it passes the kernels' checks.

        It is not added yet: all ranks must add their shards in one order, ready or not.
        """
        state = self._state.get(param)
        if self._backend == "torch" or not isinstance(state, dict):
            return None
        keys = [key for key in ELEMENT_KEYS if key in state]
        found = shards_if_alike(param, [param, grad, *(state[key] for key in keys)])
        if not found or why_no_kernel(found[0]):
            return None
        values, local_grad, *elements = found
        gpu = values.device if values.is_cuda else None
        local_state = state | dict(zip(keys, elements, strict=True))
        shard = _local_param(rule_for(gpu), param, values, local_grad, local_state)
        if not _kernels(gpu).add_as_it_is(shard):
            return None
        return _Checked(shard.rule, param, grad, _Route(gpu, True, is_sharded=True), shard)

    def _route_of(self, param: Tensor, grad: Tensor) -> _Route:
        is_native, values = takes_kernel(param, grad, self._backend), local(param)
        gpu = values.device if is_on_gpu(values) and is_on_gpu(local(grad)) else None
        if gpu and self._backend != "torch":
            announce_fallback(gpu)
        return _Route(gpu, is_native, is_distributed(param))

    @torch.no_grad()
    def _prepare(self, checked: list[_Checked]) -> None:
        grads = finish_reductions([item.grad for item in checked])
        by_layout: dict[Any, list[tuple[LocalParam, _Route]]] = defaultdict(list)
        for (rule, param, unreduced, route, ready), grad in zip(checked, grads, strict=True):
            if own := ready if ready and grad is unreduced else self._fit(rule, param, grad):
                by_layout[layout_of(param) if is_distributed(param) else None].append((own, route))
        for alike in by_layout.values():
            for own, route in alike:
                self._batch(route).add(own)

    def _fit(self, rule: Rule, param: Tensor, grad: Tensor) -> LocalParam | None:
        """Create or convert the state. Return this rank's part, or None if it is meta or fake."""
        state = self._state.setdefault(param, {})
        fit_state(param, state, rule, lambda: self._positions[id(param)])
        if not has_values(values := local(param)):
            return None
        local_state = {key: local(value) for key, value in state.items()}
        return _local_param(rule, param, values, shard_like(param, grad), local_state)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return positions_in(self._groups)


def _local_param(
    rule: Rule, param: Tensor, values: Tensor, grad: Tensor, state: State
) -> LocalParam:
    start = first_element(param) if "seed" in state else 0  # Only narrow state needs it.
    return LocalParam(rule, param, values, grad, state, start)


def _kernels(gpu: torch.device | None) -> CpuBatch | CudaBatch:
    return CudaBatch(gpu) if gpu else CpuBatch()
