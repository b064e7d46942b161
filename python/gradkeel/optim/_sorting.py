"""Sorting one step's parameters among the back ends. All are checked before any is touched."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradkeel._backends.choice import announce_fallback, is_on_gpu, why_no_kernel, why_no_kernels_on
from gradkeel._backends.cuda import CudaBatch
from gradkeel._backends.foreach import ForeachBatch
from gradkeel._backends.native import NativeBatch
from gradkeel._backends.plain import PlainBatch
from gradkeel._backends.rule import Part, Rule, State
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import (
    finish_reductions,
    is_distributed,
    is_elsewhere,
    layout_of,
    local,
    shard_like,
    shards_if_alike,
)
from gradkeel._errors import UnusableError
from gradkeel.optim._batches import Batch, MixedBatch, ShardedBatch
from gradkeel.optim._parameters import ParameterFault, check_steppable, describe, takes_kernel
from gradkeel.optim._settings import Group, read_rule_of
from gradkeel.optim._state import ELEMENT_KEYS, check_state, fit_state

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

States = MutableMapping[Tensor, State]


class Unsorted(NamedTuple):
    """The parameters of a group that the CPU kernels did not take as they are."""

    group_index: int
    rule: Rule
    params: list[Tensor]


class _Route(NamedTuple):
    gpu: torch.device | None
    is_native: bool
    is_sharded: bool


class _Checked(NamedTuple):
    rule: Rule
    param: Tensor
    grad: Tensor
    route: _Route
    ready: Part | None = None


class Sorting:
    """The batches of a step that the CPU kernels cannot take alone."""

    def __init__(self, native: NativeBatch, groups: Sequence[Group], state: States, backend: str):
        self._groups, self._state, self._backend = groups, state, backend
        self._native, self._plain = native, PlainBatch()
        self._host_shards: dict[NativeBatch | PlainBatch, list[DTensor]] = defaultdict(list)
        self._shard_batches = NativeBatch(), PlainBatch()
        self._on_gpus: dict[_Route, CudaBatch | ForeachBatch] = {}

    def add(self, unsorted: Sequence[Unsorted]) -> None:
        checked = []
        for index, rule, params in unsorted:
            if self._backend != "torch":
                params = self._offer_to_gpus(rule, params)
            checked += self._check(index, rule, params)
        if checked:
            self._prepare(checked)

    def on_host(self) -> Batch | None:
        """Return the parameters whose decisions the host takes, if there are any."""
        wholes = MixedBatch(self._native, self._plain)
        if self._host_shards:
            return ShardedBatch(wholes, self._host_shards)
        return wholes if len(self._native) or len(self._plain) else None

    def all_batches(self) -> list[NativeBatch | PlainBatch | CudaBatch | ForeachBatch]:
        return [self._native, self._plain, *self._shard_batches, *self._on_gpus.values()]

    def on_gpus(self, *, sharded: bool) -> list[CudaBatch | ForeachBatch]:
        batches = self._on_gpus.items()
        return [batch for route, batch in batches if route.is_sharded == sharded and len(batch)]

    def _offer_to_gpus(self, rule: Rule, params: list[Tensor]) -> list[Tensor]:
        """Let each GPU's kernels take what needs no preparing, and return the rest."""
        tried: set[torch.device] = set()
        while gpu := next(
            (p.device for p in params if is_on_gpu(p) and p.device not in tried), None
        ):
            tried.add(gpu)
            if why_no_kernels_on(gpu) is None:
                batch = self._gpu_batch(_Route(gpu, is_native=True, is_sharded=False))
                assert isinstance(batch, CudaBatch)
                params = batch.add_group(rule.on(gpu), params, self._state)
        return params

    def _check(self, index: int, rule: Rule, params: list[Tensor]) -> list[_Checked]:
        @functools.cache
        def rule_for(gpu: torch.device | None) -> Rule:
            return rule.on(gpu) if gpu else read_rule_of(index, self._groups[index])

        checked = []
        for param in params:
            if (grad := param.grad) is None or is_elsewhere(param):
                continue
            if is_distributed(param) and (ready := self._ready_shard(rule_for, param, grad)):
                checked.append(ready)
                continue
            try:
                check_steppable(param, grad)
                check_state(param, self._state.get(param, {}), wait=False)
                route = self._route(param, grad)
            except ParameterFault as fault:
                name = describe(self._groups, param)
                raise UnusableError(f"cannot step {name}: {fault}") from None
            checked.append(_Checked(rule_for(route.gpu), param, grad, route))
        return checked

    def _ready_shard(
        self, rule_for: Callable[[torch.device | None], Rule], param: DTensor, grad: Tensor
    ) -> _Checked | None:
        """Return the shard if the kernels' own checks pass it, which take a fraction of the time.

        It is only tried here: all ranks must add their shards in one order, ready or not.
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
        part = Part(rule_for(gpu), param, values, local_grad, local_state)
        if not (CudaBatch(gpu) if gpu else NativeBatch()).add_as_it_is(part):
            return None
        return _Checked(part.rule, param, grad, _Route(gpu, is_native=True, is_sharded=True), part)

    def _route(self, param: Tensor, grad: Tensor) -> _Route:
        is_native = takes_kernel(param, grad, self._backend)
        values = local(param)
        gpu = values.device if is_on_gpu(values) and is_on_gpu(local(grad)) else None
        if gpu and self._backend != "torch":
            announce_fallback(gpu)
        return _Route(gpu, is_native, is_distributed(param))

    @torch.no_grad()
    def _prepare(self, checked: list[_Checked]) -> None:
        grads = finish_reductions([item.grad for item in checked])
        by_layout: dict[Any, list[tuple[Part, _Route]]] = defaultdict(list)
        for (rule, param, unreduced, route, ready), grad in zip(checked, grads, strict=True):
            if part := ready if ready and grad is unreduced else self._fit(rule, param, grad):
                layout = layout_of(param) if is_distributed(param) else None
                by_layout[layout].append((part, route))
        for alike in by_layout.values():
            for part, route in alike:
                self._add_part(part, route)

    def _fit(self, rule: Rule, param: Tensor, grad: Tensor) -> Part | None:
        """Make or refit the state. Return this rank's part, unless it has no values."""
        state = self._state.setdefault(param, {})
        fit_state(param, state, rule)
        if not has_values(values := local(param)):
            return None
        local_state = {key: local(value) for key, value in state.items()}
        return Part(rule, param, values, shard_like(param, grad), local_state)

    def _add_part(self, part: Part, route: _Route) -> None:
        if route.gpu:
            self._gpu_batch(route).add(part)
        elif is_distributed(part.param):
            batch = self._shard_batches[not route.is_native]
            batch.add(part)
            self._host_shards[batch].append(part.param)
        else:
            (self._native if route.is_native else self._plain).add(part)

    def _gpu_batch(self, route: _Route) -> CudaBatch | ForeachBatch:
        if route not in self._on_gpus:
            assert route.gpu
            self._on_gpus[route] = (CudaBatch if route.is_native else ForeachBatch)(route.gpu)
        return self._on_gpus[route]
