"""Which rows of a batch carry a gradient that is finite, but far too large.

Running each row alone would not do for a batch norm or a contrastive loss. But a layer's gradient
is a sum of products of its inputs and its outputs' gradients, and one pass shows the size of those.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradkeel._tracing import (
    bypassing,
    find_wrappers,
    intercepting,
    leaving_unchanged,
    tensors_in,
)
from gradkeel.losses import TermsFunction, evaluate
from gradkeel.monitor._arrays import Floats

# A row stands out at this many times the median row's squared norm, and this share of the top one.
_OVER_MEDIAN, _OF_TOP = 25.0, 1e-3
_MIN_PEERS = 5


def row_weights(model: nn.Module, terms: TermsFunction, batch: Any) -> Floats:
    """Return an estimate of each row's squared gradient norm, or nothing if there are no rows."""
    size = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)
    weights = np.zeros(size)

    def see_call(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        output = next((x for x in tensors_in(result) if x.requires_grad), None)
        if output is None or _by_row(output, size) is None:
            return
        given = next((x for x in tensors_in(args) if x.is_floating_point()), None)
        has_matrix = any(param.ndim > 1 for param in module.parameters(recurse=False))
        inputs = _by_row(given, size) if has_matrix and given is not None else None

        def see_gradient(grad: Tensor) -> None:
            weights[:] += _by_row(grad, size) * (1 if inputs is None else inputs)

        output.register_hook(see_gradient)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            is_trained = any(param.requires_grad for param in module.parameters(recurse=False))
            if size and is_trained and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(see_call))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(bypassing(find_wrappers(model)))
        journal = stack.enter_context(leaving_unchanged(model, terms=terms))
        with intercepting(journal.run):
            if (loss := evaluate(terms).total()) is not None:
                loss.backward()
        # A copy, because the journal puts back all that the model's hooks lead to.
        return weights.copy() if weights.any() else np.empty(0)


def _by_row(tensor: Tensor, size: int) -> Any:
    """Return the sum of squares in each row. The sequence may come first, or be flattened in."""
    if tensor.layout != torch.strided or tensor.is_nested or not (tensor.ndim and tensor.numel()):
        return None
    if len(tensor) != size and tensor.ndim > 2 and tensor.size(1) == size:
        tensor = tensor.transpose(0, 1)
    if len(tensor) % size:
        return None
    return tensor.detach().abs().reshape(size, -1).cpu().double().square().sum(1).numpy()


def outstanding_rows(
    weights: list[Floats], norms: list[float]
) -> tuple[int, tuple[int, ...], float]:
    """Return the micro-batch with the largest gradient, its outstanding rows and their share."""
    index, every = int(np.argmax(norms)), np.concatenate(weights)
    if not len(own := weights[index]):
        return index, (), 0.0
    # A batch norm lifts all rows of the micro-batch, so it is its own measure if it has enough.
    peers = own if len(own) >= _MIN_PEERS else every
    median = np.sort(peers)[(len(peers) - 1) // 2]
    rows = np.flatnonzero((own > _OVER_MEDIAN * median) & (own > _OF_TOP * own.max()))
    return index, tuple(rows.tolist()), float(own[rows].sum() / every.sum())
