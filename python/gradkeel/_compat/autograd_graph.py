"""Reading autograd's graph, and taking gradients that leave no trace in ``.grad``."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

_PICKS = ("Select", "Unbind", "Index", "Split", "Slice")


def nodes_behind(last: Node | None) -> set[Node]:
    found: set[Node] = set()
    pending = [last]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return found


def vector_picked_from(scalar: Tensor) -> Node | None:
    """For a scalar such as ``weight * losses[i]``, return the node that made the vector."""
    node = scalar.grad_fn
    while node and len(edges := [edge for edge in node.next_functions if edge[0]]) == 1:
        ((source, index),) = edges
        shape = source._input_metadata[index].shape  # type: ignore[union-attr]
        if math.prod(shape) > 1:
            return source if len(shape) == 1 and node.name().startswith(_PICKS) else None
        node = source
    return None


def leaves_among(nodes: set[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if isinstance(node, torch._C._functions.AccumulateGrad)]  # type: ignore[attr-defined]


def saves_its_result(tensor: Tensor) -> bool:
    return hasattr(tensor.grad_fn, "_raw_saved_result")


def refuses_backward(node: Node) -> bool:
    """Whether this is the node that ``once_differentiable`` leaves in a gradient's graph."""
    return node.name() == "torch::autograd::Error"


def is_reentrant(node: Node) -> bool:
    """Whether the node runs a backward pass of its own, which ``autograd.grad`` cannot."""
    return "checkpoint" in node.name().lower()


def gradients(
    scalar: Tensor, params: Sequence[Tensor], leaves: Sequence[Tensor], reentrant: bool
) -> list[Tensor | None]:
    """Return the gradient for each parameter, and keep the graph.

    ``leaves`` are all tensors whose ``.grad`` has been set aside, the parameters among them.
    """
    for leaf in leaves:
        leaf.grad = None
    if reentrant:
        with without_accumulation_hooks(leaves):
            scalar.backward(retain_graph=True)
        return [param.grad for param in params]
    found = torch.autograd.grad(scalar, params, retain_graph=True, allow_unused=True)
    return with_written_gradients(found, params)


def with_written_gradients(
    found: Sequence[Tensor | None], params: Sequence[Tensor]
) -> list[Tensor | None]:
    """Add what Functions such as reversible layers have written to ``.grad`` themselves."""
    return [
        grad if param.grad is None else add(grad, param.grad)
        for grad, param in zip(found, params, strict=True)
    ]


def add(total: Tensor | None, grad: Tensor) -> Tensor:
    if total is None:
        return grad
    # Torch supports dense + sparse, but not sparse + dense.
    return grad + total if total.is_sparse else total + grad


def hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """Return the tables of a tensor's gradient hooks and of its accumulation hooks."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [{} if table is None else table for table in tables]


@contextlib.contextmanager
def without_accumulation_hooks(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Disable post-accumulate-grad hooks in the block, since one may run an optimizer step."""
    tables = [hooks for leaf in leaves if (hooks := leaf._post_accumulate_grad_hooks)]
    saved = [dict(hooks) for hooks in tables]
    try:
        for hooks in tables:
            hooks.clear()
        yield
    finally:
        for hooks, own in zip(tables, saved, strict=True):
            hooks.update(own)
