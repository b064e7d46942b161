"""Differentiates a term that only some ranks of a tensor-parallel model have.

A backward pass runs the collectives of the layers that it goes through, and all ranks must run the
same ones. So if the ranks have different terms, every pass goes through all terms, with an incoming
gradient of zero for all but the term being measured.
"""

import contextlib
from collections.abc import Callable, Mapping

from torch import Tensor

from gradkeel._distributed import is_distributed
from gradkeel._tracing import Shards, leaves_among, nodes_behind
from gradkeel.losses._debugger.stacked_terms import keep_zero


class UnevenTerms:
    """Compares the terms of the ranks that share a batch, which must all create it together.

    Attributes:
        names: The terms that have a gradient on any of these ranks, in the same order on all.
        is_needed: Whether the ranks' terms differ in their names, order or parameters.
    """

    def __init__(self, terms: Mapping[str, Tensor], params: Mapping[str, Tensor], shards: Shards):
        self._terms = terms
        has_partners = any(map(is_distributed, params.values()))
        own = [(name, _reach(x, params) if has_partners else set()) for name, x in terms.items()]
        every = shards.from_partners("its terms", own, params)
        self._reaches: dict[str, set[str]] = {}
        for reaches in every:
            for name, reach in reaches:
                self._reaches.setdefault(name, set()).update(reach)
        self.names = list(self._reaches)
        self.is_needed = any(reaches != own for reaches in every)

    def gradients(
        self, name: str, differentiate: Callable[[Tensor], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        if not self._terms:
            return {}
        own = nodes_behind(self._terms[name].grad_fn) if name in self._terms else set()
        weighted = [term.cpu() * (key == name) for key, term in self._terms.items()]
        total = sum(weighted[1:], weighted[0])
        with contextlib.ExitStack() as hooks:
            for node in nodes_behind(total.grad_fn) - own:
                hooks.enter_context(node.register_hook(keep_zero))
            grads = differentiate(total)
        foreign = set().union(*self._reaches.values()) - self._reaches[name]
        return {key: grad for key, grad in grads.items() if key not in foreign}


def _reach(term: Tensor, params: Mapping[str, Tensor]) -> set[str]:
    leaves = set(map(id, leaves_among(nodes_behind(term.grad_fn))))
    return {name for name, param in params.items() if id(param) in leaves}
