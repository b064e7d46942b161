"""Separates the gradients of terms that are elements of one vector, such as a stack of losses.

When one element is differentiated, autograd sends the other elements a gradient of zero. If another
element has an infinite derivative, 0 * inf gives NaN, and the wrong term would be blamed. So where
this term's gradient is zero and another term's is not, the result is forced to zero.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from gradkeel._distributed import is_distributed, local
from gradkeel._tracing import leaves_among, nodes_behind, vector_picked_from

_Grads = tuple[Tensor | None, ...]


class StackedTerms:
    def __init__(self, terms: Iterable[Tensor], differentiate: Callable[[Tensor], object]) -> None:
        """Find the terms that share a vector, and see where their sum has a gradient."""
        by_vector = defaultdict(list)
        for term in terms:
            if vector := vector_picked_from(term):
                by_vector[vector].append(term)
        self._nonzero_masks: dict[int, dict[Node, list[Tensor | None]]] = {}
        for vector, stacked in by_vector.items():
            if len(stacked) > 1:
                nonzero_masks: dict[Node, list[Tensor | None]] = {}
                with contextlib.ExitStack() as hooks:
                    for node in nodes_behind(vector):
                        hooks.enter_context(
                            node.register_prehook(partial(_record_nonzero, nonzero_masks, node))
                        )
                    differentiate(sum(stacked[1:], stacked[0]))
                self._nonzero_masks |= dict.fromkeys(map(id, stacked), nonzero_masks)

    @contextlib.contextmanager
    def separating(self, term: Tensor) -> Iterator[None]:
        masks = self._nonzero_masks.get(id(term), {})
        # The layers of a tensor-parallel model must run on every rank, whatever they are given.
        leaves = leaves_among(nodes_behind(term.grad_fn)) if masks else []
        may_skip = not any(map(is_distributed, leaves))
        with contextlib.ExitStack() as hooks:
            for node, nonzero in masks.items():
                hooks.enter_context(node.register_hook(partial(_zero_foreign, may_skip, nonzero)))
            yield


def _record_nonzero(
    nonzero_masks: dict[Node, list[Tensor | None]], node: Node, grads: _Grads
) -> None:
    if node.next_functions and not any(grad is not None and grad.is_sparse for grad in grads):
        nonzero_masks[node] = [None if grad is None else local(grad) != 0 for grad in grads]


def _zero_foreign(
    may_skip: bool, nonzero: list[Tensor | None], results: _Grads, grads: _Grads
) -> _Grads:
    if _are_zero(grads) and any(mask is not None and mask.any() for mask in nonzero):
        return (None,) * len(results) if may_skip else keep_zero(results, grads)
    if len(grads) > 1 or grads[0] is None or nonzero[0] is None:
        return results
    foreign = nonzero[0] & (local(grads[0]) == 0)
    return tuple(
        _cleared(x, foreign) if x is not None and local(x).shape == foreign.shape else x
        for x in results
    )


def keep_zero(results: _Grads, grads: _Grads) -> _Grads:
    """A hook for another term's node, which keeps a zero gradient from becoming 0 * inf = NaN."""
    if not _are_zero(grads):
        return results
    return tuple(None if result is None else _cleared(result, True) for result in results)


def _are_zero(grads: _Grads) -> bool:
    return not any(grad is not None and local(grad).any() for grad in grads)


def _cleared(grad: Tensor, where: Tensor | bool) -> Tensor:
    """Return a copy with NaN and inf set to zero. Other ranks may not call this: no collectives."""
    if grad.is_sparse:
        return grad
    values = local(copy := grad.clone())
    values.masked_fill_(~values.isfinite() & where, 0)
    return copy
