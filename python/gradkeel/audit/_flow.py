"""Where, in a backward pass, a gradient dies on its way to a parameter."""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradkeel._tracing import leaves_among, nodes_behind, stored_values, tensors_in


class Stop(NamedTuple):
    """A node that was given a gradient, and passed on zeros, or nothing."""

    node: Node
    gave_zeros: bool


def is_zero(grad: Tensor) -> bool:
    values = stored_values(grad)
    return not (grad.to_dense() if values is None else values).any()


class Flow:
    """Watches every node behind some tensors, until it is closed.

    Attributes:
        running: The last node to begin.
    """

    def __init__(self) -> None:
        self.running: Node | None = None
        self._senders: dict[Node, list[tuple[Node, int | None]]] = defaultdict(list)
        self._accumulators: dict[int, Node] = {}
        self._passed: dict[Node, list[bool | None]] = {}  # Whether each result was not zero.
        self._fed: set[Node] = set()
        self._handles: dict[Node, list[Any]] = {}

    def watch(self, outer: Node | None, roots: object) -> None:
        """``outer`` is the node that runs this pass inside another, as a checkpoint does."""
        for root in tensors_in(roots):
            if outer and root.grad_fn:
                self._senders[root.grad_fn].append((outer, None))
            for node in nodes_behind(root.grad_fn) - self._handles.keys():
                self._watch(node)

    def leaves(self) -> list[Tensor]:
        """Return the tensors that the watched passes end in."""
        return leaves_among(set(self._accumulators.values()))

    def close(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()

    def stop_before(self, param: Tensor) -> Stop | None:
        """Return the nearest node to a parameter that a gradient reached."""
        start = self._accumulators.get(id(param))
        pending, seen = deque([start] if start else []), {start}
        while pending:
            for sender, place in self._senders[pending.popleft()]:
                if sender in self._fed:
                    passed = False if place is None else self._passed[sender][place]
                    return Stop(sender, passed is not None)
                if sender not in seen:
                    seen.add(sender)
                    pending.append(sender)
        return None

    def _watch(self, node: Node) -> None:
        for leaf in leaves_among({node}):
            self._accumulators[id(leaf)] = node
        for place, (following, _) in enumerate(node.next_functions):
            if following:
                self._senders[following].append((node, place))
        self._handles[node] = [
            node.register_prehook(partial(self._begin, node)),
            node.register_hook(partial(self._end, node)),
        ]

    def _begin(self, node: Node, given: Iterable[Tensor | None]) -> None:
        self.running, self._passed[node] = node, [False] * len(node.next_functions)
        if any(grad is not None and not is_zero(grad) for grad in given):
            self._fed.add(node)

    def _end(self, node: Node, results: Iterable[Tensor | None], _: object) -> None:
        self._passed[node] = [None if grad is None else not is_zero(grad) for grad in results]
