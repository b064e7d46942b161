"""Gradients that DDP never averages, because the loss goes around its wrapper."""

import gc
from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkeel._compat.modules import replicated_by
from gradkeel._tracing import Line, find_wrappers, trainable
from gradkeel.audit._model.results import ModelFinding

_MESSAGE = (
    "The loss calls the module inside DistributedDataParallel, and never the wrapper with "
    "gradients enabled. So DDP never averages these gradients, and the replicas drift apart."
)
_FIX = (
    "Call the wrapper: model(x), not model.module(x). Move the work of any other method of the "
    "inner module into forward(). To skip the averaging on purpose, use model.no_sync()."
)


def wrappers_in_use(model: nn.Module) -> list[DistributedDataParallel]:
    """Return the model's DDP wrappers, without any that the program has let go of."""
    if not any(isinstance(x, DistributedDataParallel) for x in model.modules()):
        if not find_wrappers(model):
            return []
        gc.collect()
    return find_wrappers(model)


def unaveraged_findings(
    model: nn.Module,
    wrappers: list[DistributedDataParallel],
    called: list[DistributedDataParallel],
    callers: dict[str, Line | None],
) -> Iterator[ModelFinding]:
    """Yield a finding for the parameters of DDP wrappers that the loss never called.

    One call of a wrapper makes DDP average all of its gradients, however they were computed.
    ``callers`` has, for each parameter with a gradient, the line that ran its module.
    """
    skipped = _ids_in(wrappers) - _ids_in(called)
    params = trainable(model)
    if names := tuple(name for name in callers if id(params[name]) in skipped):
        file, line = next(filter(None, map(callers.get, names)), (None, None))
        yield ModelFinding("not_averaged", names, "inner_module", file, line, None, _MESSAGE, _FIX)


def _ids_in(wrappers: Iterable[DistributedDataParallel]) -> set[int]:
    return {id(param) for wrapper in wrappers for param in replicated_by(wrapper)}
