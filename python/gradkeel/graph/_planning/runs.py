"""Capturing the user's step with a plan's changes applied, as the plan's code applies them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from gradkeel._tracing import map_tensors, named_modules, reachable_tensors, walk
from gradkeel.graph._capture.capture import ModelCall, capture_call
from gradkeel.graph._graph import Graph
from gradkeel.graph._planning.setups import CHUNKS


class Runs:
    """Captures of one model call, with different changes applied.

    Attributes:
        batch_size: The size of ``batch_dim`` in the first input that has that dimension, or None.
    """

    def __init__(self, call: ModelCall, is_fake: bool, batch_dim: int) -> None:
        self._call, self._is_fake, self._dim = call, is_fake, batch_dim
        inputs = reachable_tensors((call.args, call.kwargs))
        self.batch_size = next((x.size(batch_dim) for x in inputs if x.ndim > batch_dim), None)

    def capture(
        self, batch_size: int | None, autocast: bool, blocks: Sequence[str], head: str | None
    ) -> Graph:
        """Return both passes, with these blocks checkpointed and a chunked loss at this head."""
        call, resized = self._call, {}
        if batch_size is not None and batch_size != self.batch_size:
            resized = {id(tensor): self._resized(tensor, batch_size) for tensor in self._batch}
            call = call.on(lambda tensor: resized.get(id(tensor), tensor))
        changed = _ChangedCall(
            **vars(call), resized=resized, autocast=autocast, blocks=blocks, head=head
        )
        return capture_call(changed, None, self._is_fake)

    @functools.cached_property
    def _batch(self) -> list[Tensor]:
        """The inputs that have the batch's size, and any labels that the loss refers to."""
        call, model = self._call, self._call.module
        seen: dict[int, Any] = {
            id(x): x for x in (*model.modules(), *model.parameters(), *model.buffers())
        }
        found = walk(
            {"inputs": (call.args, call.kwargs), "loss": call.loss, "function": call.function}, seen
        )
        return [
            item
            for _, item in found
            if isinstance(item, Tensor) and not isinstance(item, nn.Parameter)
            if item.ndim > self._dim and item.size(self._dim) == self.batch_size
        ]

    def _resized(self, tensor: Tensor, batch_size: int) -> Tensor:
        source = tensor.detach().to("meta") if self._is_fake else tensor.detach()
        rows = torch.arange(batch_size, device=source.device) % source.size(self._dim)
        return source.index_select(self._dim, rows).requires_grad_(tensor.requires_grad)


@dataclasses.dataclass(frozen=True)
class _ChangedCall(ModelCall):
    resized: dict[int, Tensor]
    autocast: bool
    blocks: Sequence[str]
    head: str | None

    def forward(self) -> tuple[Any, Tensor | None]:
        # The capture puts the modules' attributes back.
        modules = dict(named_modules(self.module))
        for block in map(modules.__getitem__, self.blocks):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if self.blocks:
            for config in cache_users(self.module).values():
                config.use_cache = False
        with contextlib.ExitStack() as contexts:
            if self.resized:
                contexts.enter_context(_Substituting(self.resized))
            if self.autocast:
                device = next(self.module.parameters()).device
                contexts.enter_context(torch.autocast(device.type, torch.bfloat16))
            if self.head is None:
                return super().forward()
            return None, _chunked_loss(modules[self.head], super().forward)


def cache_users(model: nn.Module) -> dict[str, Any]:
    """Return the configs of transformers models that keep a cache of keys and values, by module.

    A checkpoint would add to the cache again when it recomputes.
    """
    found: dict[int, tuple[str, Any]] = {}
    for path, module in named_modules(model):
        if getattr(config := vars(module).get("config"), "use_cache", None) is True:
            found.setdefault(id(config), (path, config))
    return dict(found.values())


class _Substituting(TorchFunctionMode):
    def __init__(self, tensors: dict[int, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda x: self._tensors.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


class _ReachedHead(BaseException):
    """Ends the forward pass. The model's own handlers of errors must not catch it."""


def _chunked_loss(head: nn.Module, forward: Callable[[], object]) -> Tensor:
    def chunk_loss(rows: Tensor) -> Tensor:
        targets = rows.new_zeros(len(rows), dtype=torch.int64)
        return functional.cross_entropy(head(rows).float(), targets, reduction="sum")

    with _stopping_at(head) as inputs:
        forward()
    chunks = inputs.pop().flatten(0, -2).chunk(CHUNKS)
    return torch.stack([checkpoint(chunk_loss, rows, use_reentrant=False) for rows in chunks]).sum()


@contextlib.contextmanager
def _stopping_at(module: nn.Module) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []

    def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs.append(args[0])
        raise _ReachedHead

    with module.register_forward_pre_hook(stop), contextlib.suppress(_ReachedHead):
        yield inputs
