"""Keeping apart terms that are picked out of one vector, such as a stack of losses.

Autograd sends each term's neighbours a gradient of zero, and 0 x inf would blame it for theirs.
So a zero that another term makes non-zero is taken to mean "not mine", and yields zero.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from gradkeel._tracing import nodes_behind, vector_picked_from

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
        with contextlib.ExitStack() as hooks:
            for node, nonzero in self._nonzero_masks.get(id(term), {}).items():
                hooks.enter_context(node.register_hook(partial(_zero_foreign, nonzero)))
            yield


def _record_nonzero(
    nonzero_masks: dict[Node, list[Tensor | None]], node: Node, grads: _Grads
) -> None:
    if node.next_functions and not any(grad is not None and grad.is_sparse for grad in grads):
        nonzero_masks[node] = [None if grad is None else grad != 0 for grad in grads]


def _zero_foreign(nonzero: list[Tensor | None], results: _Grads, grads: _Grads) -> _Grads:
    is_unused = not any(grad is not None and grad.any() for grad in grads)
    if is_unused and any(mask is not None and mask.any() for mask in nonzero):
        return (None,) * len(results)
    if len(grads) > 1 or grads[0] is None or nonzero[0] is None:
        return results
    foreign = nonzero[0] & (grads[0] == 0)
    return tuple(
        result.masked_fill(foreign & ~result.isfinite(), 0)
        if result is not None and result.shape == foreign.shape and not result.is_sparse
        else result
        for result in results
    )
