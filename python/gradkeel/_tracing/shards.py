"""A dry run of a model whose parameters are spread over ranks, by FSDP2 or tensor parallelism."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradkeel._compat.autograd_graph import add, gradients
from gradkeel._compat.modules import named_tensors
from gradkeel._compat.sharding.fsdp2 import Gathered, sharded_forms, unreduced_gradients
from gradkeel._distributed import finish_reductions, is_distributed, whole
from gradkeel._tracing.data_parallel import refuse_fsdp1, sharing_ranks
from gradkeel._tracing.lockstep import Lockstep
from gradkeel._tracing.reachable import walk

_T = TypeVar("_T")


class Shards:
    """Adapts a dry run to a sharded model. For a model that is not sharded, it changes nothing.

    FSDP2's parameters are gathered once, so each rank can then run its own batch, run its own
    number of backward passes, or fail. Tensor parallelism communicates as usual.

    Attributes:
        lockstep: The guard for every collective of the run, or None if the model is not sharded.
    """

    def __init__(self, lockstep: Lockstep | None, gathered: Gathered) -> None:
        self.lockstep, self._gathered = lockstep, gathered
        self._by_id = {id(param.gathered): param for param in gathered.params}

    def call(self, function: Callable[[], _T]) -> _T:
        """Run the user's function. Before and after it, the model holds gathered parameters."""
        with self._gathered.as_in_training():
            return function()

    def twins(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the sharded form of each gathered parameter, since a loss may use either form."""
        return {name: self._by_id[id(x)].sharded for name, x in params.items() if self.pieces(x)}

    def pieces(self, param: Tensor) -> dict[int, Tensor]:
        """Return the part that came from each rank, if this is a gathered parameter."""
        return self._by_id[id(param)].pieces if id(param) in self._by_id else {}

    def gradients(
        self,
        scalar: Tensor,
        params: Mapping[str, Tensor],
        leaves: Sequence[Tensor],
        reentrant: bool,
    ) -> dict[str, Tensor]:
        """Return the gradients that there are, by name, with no reduction left to do."""
        used = set(map(id, leaves))
        twins = {name: x for name, x in self.twins(params).items() if id(x) in used}
        found = gradients(scalar, [*params.values(), *twins.values()], leaves, reentrant)
        grads = dict(zip(params, found, strict=False))
        for name, grad in zip(twins, found[len(params) :], strict=True):
            if grad is not None:
                direct = whole(grad).to(params[name].device, params[name].dtype)
                grads[name] = add(grads[name], _replicated_like(params[name], direct))
        present = {name: grad for name, grad in grads.items() if grad is not None}
        return dict(zip(present, finish_reductions(list(present.values())), strict=True))

    def raise_if_any_failed(self) -> None:
        """Raise if any rank failed. Call it after the run, if no rank can continue alone."""
        if self.lockstep:
            self.lockstep.raise_if_any_failed()

    def from_all_ranks(self, what: str, own: _T) -> dict[int, _T]:
        """Return each rank's value. All ranks must ask."""
        if self.lockstep is None:
            return {0: own}
        return self.lockstep.exchange(f"shares {what}", self.lockstep.ranks, own)

    def from_partners(self, what: str, own: Any, params: Mapping[str, Tensor]) -> list[Any]:
        """Return the values of the ranks that run one batch together, by tensor parallelism."""
        meshes = [x.device_mesh for x in params.values() if is_distributed(x)]
        if not (self.lockstep and meshes):
            return [own]
        ranks = tuple(sorted(max(meshes, key=lambda mesh: mesh.size()).mesh.flatten().tolist()))
        return list(self.lockstep.exchange(f"shares {what}", ranks, own).values())


@contextlib.contextmanager
def running_on_shards(model: nn.Module, function: object) -> Iterator[Shards]:
    """Prepare a dry run of ``function``. If the model is sharded, all ranks must do so together.

    If the block raises on one rank, no other rank hangs: the ranks that need that rank raise too.
    """
    refuse_fsdp1(model)
    if not (peers := sharing_ranks(model)):
        yield Shards(None, Gathered(()))
        return
    # Include other sharded models that the function reaches, such as a teacher. Otherwise undoing
    # the run would leave their parameters inconsistent with FSDP2's internal state.
    reached = (x for _, x in walk({"function": function}, {}) if issubclass(type(x), nn.Module))
    gathered, lockstep = Gathered([*model.modules(), *reached]), Lockstep(peers)
    # FSDP2 keeps its gathered parameters for training, which inference tensors would not allow.
    with torch.inference_mode(False), lockstep.guarding(), gathered.holding():
        yield Shards(lockstep, gathered)


def _replicated_like(param: Tensor, values: Tensor) -> Tensor:
    """Convert values that all ranks share to a tensor that can be added to ``param``'s gradient."""
    if not is_distributed(param):
        return values
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(values, param.device_mesh)


def optimized_params(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that an optimizer would hold, even while FSDP2 shows gathered ones."""
    sharded = sharded_forms(model)
    return {name: sharded.get(id(x), x) for name, x in named_tensors(model).items()}


def held_gradients(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the gradients in ``.grad``, and those that FSDP2 has yet to reduce, with names."""
    params = optimized_params(model)
    names = {id(param): name for name, param in params.items()}
    unreduced = [(names[id(x)], grad) for x, grad in unreduced_gradients(model) if id(x) in names]
    return [(name, x.grad) for name, x in params.items() if x.grad is not None] + unreduced
