"""FSDP2's parameters, the gradients that it holds back, and running it without communication."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkeel._compat.dispatch import map_tensors
from gradkeel._compat.sharding.overrides import override
from gradkeel._compat.tensors import innermost


class GatheredParam(NamedTuple):
    """A parameter in both its forms. Under tensor parallelism, the gathered one is a DTensor too.

    Attributes:
        pieces: The part of the gathered values that came from each rank.
    """

    sharded: Tensor
    gathered: Tensor
    pieces: dict[int, Tensor]


def _all_states() -> dict[nn.Module, Any]:
    """Return the state of each module that was given to ``fully_shard``, in that order."""
    if not (fsdp := sys.modules.get("torch.distributed.fsdp")):  # Importing it would take a second.
        return {}
    modules = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    return {x: x._get_fsdp_state() for x in modules if isinstance(x, fsdp.FSDPModule)}


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # Older versions have one.


def _states_for(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the FSDP2 states of these modules, and of outer ones that shard their parameters."""
    if not (states := _all_states()):
        return []
    own = set(modules)
    found = (
        state
        for module, state in states.items()
        if module in own
        or any(x._module_info.module in own for y in _groups_of(state) for x in y.fsdp_params)
    )
    return list(dict.fromkeys(found))


def _groups_for(model: nn.Module) -> list[Any]:
    return [group for state in _states_for(model.modules()) for group in _groups_of(state)]


def is_under_fsdp2(model: nn.Module) -> bool:
    return bool(_states_for(model.modules()))


def sharded_forms(model: nn.Module) -> dict[int, Tensor]:
    """Return the optimizer's parameters, by the ids of what FSDP2 has put in their places."""
    return {
        id(stand_in): param.sharded_param
        for group in _groups_for(model)
        for param in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(param, name, None)) is not None
    }


def unreduced_gradients(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return the gradients that wait for a later reduction, each after its sharded parameter.

    They are there after ``set_requires_gradient_sync(False)``, and ``.grad`` does not show them.
    """
    found = []
    for group in _groups_for(model):
        for param in group.fsdp_params:
            gathered = getattr(param, "_unsharded_param", None)
            grads = param.unsharded_accumulated_grad, None if gathered is None else gathered.grad
            distinct = {id(grad): grad for grad in grads if grad is not None}
            found += [(param.sharded_param, grad) for grad in distinct.values()]
        if group._partial_reduce_output is not None:  # HSDP keeps one for the whole group.
            found.append((group.fsdp_params[0].sharded_param, group._partial_reduce_output))
    return found


def drop_unreduced_gradients(model: nn.Module) -> None:
    for group in _groups_for(model):
        group._partial_reduce_output = None
        for param in group.fsdp_params:
            if hasattr(param, "_unsharded_param"):
                param._unsharded_param.grad = None
            # In newer versions this is a read-only name for the gradient above.
            if param.unsharded_accumulated_grad is not None:
                param.unsharded_accumulated_grad = None


class Gathered:
    """Gathers the parameters once, and then has FSDP2 neither send nor free anything.

    Its hooks still cast inputs and outputs. Gradients stay with the gathered parameters, which
    the modules hold except in ``as_in_training``.

    Attributes:
        params: The parameters that have been gathered.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.params: list[GatheredParam] = []
        self._states = _states_for(modules)
        self._groups = [group for state in self._states for group in _groups_of(state)]
        self._sharded_before = [group for group in self._groups if not group.is_unsharded]
        self._shows_shards = False

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """All ranks must enter this together. Leaving it takes no collective."""
        with contextlib.ExitStack() as undo:
            for group in self._groups:
                self._gather(group, undo)
            for state in self._states:
                self._silence(state, undo)
            yield

    @contextlib.contextmanager
    def as_in_training(self) -> Iterator[None]:
        """Have the modules hold shards whenever they would, since a loss may use them directly."""
        self._shows_shards = True
        try:
            for group in self._sharded_before:
                self._show_sharded(group)
            yield
        finally:
            self._shows_shards = False
            _show_gathered(self._groups)

    def _gather(self, group: Any, undo: contextlib.ExitStack) -> None:
        if group in self._sharded_before:
            undo.callback(group._to_sharded)
        # A snapshot may have put other parameters into the modules than FSDP2 believes are there.
        group._to_sharded()
        for param in group.fsdp_params if group._reset_sharded_params else ():
            param._setattr_on_modules(param.sharded_param)
        group.lazy_init()
        try:
            group.unshard(async_op=False)
            group.wait_for_unshard()
        except BaseException:  # Memory may run out halfway, and training must be able to go on.
            group._all_gather_result = None
            for param in group.fsdp_params:
                param.free_unsharded_param()
            raise
        self.params += map(_describe, group.fsdp_params)

    def _silence(self, state: Any, undo: contextlib.ExitStack) -> None:
        groups = _groups_of(state)
        # The hooks update FSDP2's state, which an exception would leave inconsistent.
        undo.callback(setattr, state, "_training_state", state._training_state)
        undo.callback(state._modules_to_run_forward.update, set(state._modules_to_run_forward))
        undo.callback(state._modules_to_run_forward.clear)
        override(state, "_root_pre_forward", partial(_move_inputs, state._device), undo)
        override(state, "_pre_backward", lambda _: _show_gathered(groups), undo)
        for group in groups:
            reshards = group.post_forward_mesh_info is not None and not self._will_be_root(state)
            override(group, "pre_forward", partial(_before_forward, group), undo)
            override(group, "post_forward", partial(self._after_forward, group, reshards), undo)
            override(group, "wait_for_unshard", partial(_show_gathered, [group]), undo)
            override(group, "_to_sharded", partial(self._show_sharded, group), undo)

    def _will_be_root(self, state: Any) -> bool:
        """By default a root stays gathered, which FSDP2 settles in its first forward pass."""
        if state._is_root is not None or not state._auto_reshard_after_forward:
            return False
        others = (module for x in self._states if x is not state for module in x._modules)
        return all(state._modules[0] not in module.modules() for module in others)

    def _after_forward(self, group: Any, reshards: bool, _: Any, args: Any, output: Any) -> Any:
        if reshards:
            self._show_sharded(group)
        return output

    def _show_sharded(self, group: Any) -> None:
        for param in group.fsdp_params if self._shows_shards else ():
            param._setattr_on_modules(param.sharded_param)


def _show_gathered(groups: list[Any]) -> None:
    for group in groups:
        for param in group.fsdp_params:
            param._setattr_on_modules(param.unsharded_param)


def _before_forward(group: Any, _: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    _show_gathered([group])
    return args, kwargs


def _move_inputs(device: torch.device, _: Any, args: Any, kwargs: Any) -> Any:
    given = args, kwargs
    return given if device.type == "cpu" else map_tensors(lambda x: x.to(device), given)


def _describe(param: Any) -> GatheredParam:
    group = getattr(param.mesh_info, "shard_process_group", None)
    ranks = dist.get_process_group_ranks(group) if group else [dist.get_rank()]
    values = innermost(param.unsharded_param).detach()
    # There are fewer chunks than ranks if the last shards are empty.
    pieces = dict(zip(ranks, values.chunk(len(ranks), param.fsdp_placement.dim), strict=False))
    return GatheredParam(param.sharded_param, param.unsharded_param, pieces)
