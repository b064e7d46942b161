"""Keeping apart terms that were stacked into one tensor and then picked out of it.

Autograd sends each term's neighbours a gradient of zero, and 0 x inf would blame it for theirs.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

_Grads = tuple[Tensor | None, ...]


class Stacks:
    """The stacks of scalars that several terms come from."""

    def __init__(self, graphs: Iterable[set[Node]]) -> None:
        joins = ("StackBackward0", "CatBackward0")
        counts = Counter(node for graph in graphs for node in graph if node.name() in joins)
        self._nodes = [node for node, count in counts.items() if count > 1]
        self._fed: set[tuple[Node, int]] = set()
        self._dropped: set[tuple[Node, int]] = set()
        self._kept: set[tuple[Node, int]] = set()

    @contextlib.contextmanager
    def separating(self) -> Iterator[None]:
        """Within the block, a stacked scalar whose gradient is zero gets none."""
        with contextlib.ExitStack() as hooks:
            for node in self._nodes:
                hooks.enter_context(node.register_hook(partial(self._drop_zeros, node)))
            yield

    def keep_unclaimed(self) -> bool:
        """Stop dropping the scalars that no term uses, and say if there are any.

        Their zeros are part of the real backward pass, so what they do is a real fault.
        """
        self._kept = self._dropped - self._fed
        return bool(self._kept)

    def _drop_zeros(self, node: Node, grads: _Grads, _: _Grads) -> _Grads:
        passed = list(grads)
        for index, grad in enumerate(grads):
            if grad is None or grad.numel() != 1 or (node, index) in self._kept:
                continue
            if grad.item() == 0:
                self._dropped.add((node, index))
                passed[index] = None
            else:
                self._fed.add((node, index))
        return tuple(passed)
