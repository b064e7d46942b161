"""The memory of a forward and a backward pass as arrays, and what each change would do to it.

Time runs in half steps: node i is at 2 i, and the moment after it at 2 i + 1.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import enclosing, size_of
from gradkeel.graph._planning.setups import CHUNKS, Head

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Spans(NamedTuple):
    """Pieces of memory, each alive from a start up to and including an end."""

    starts: Ints
    ends: Ints
    sizes: Floats

    @staticmethod
    def of(rows: Sequence[tuple[int, int, float]]) -> "Spans":
        starts, ends, sizes = np.array(rows, dtype=float).reshape(-1, 3).T
        return Spans(starts.astype(np.int64), ends.astype(np.int64), sizes)

    def timeline(self, length: int) -> Floats:
        born, freed = (np.bincount(x, self.sizes, length + 1) for x in (self.starts, self.ends + 1))
        return np.cumsum(born - freed, dtype=np.float64)[:length]


class Block(NamedTuple):
    """The first and the last moment of a module's part in each pass."""

    forward: tuple[int, int]
    backward: tuple[int, int]


class Lifetimes:
    """The lifetimes of a graph's values, except those that belong to the optimizer.

    Attributes:
        length: The number of moments. At the last moment, both passes are over.
        spans: The start, end and size of each value, as captured.
        is_parameter: Whether each value is a parameter.
        is_gradient: Whether each value is the ``.grad`` of a parameter.
        is_given: Whether each value is an input, or another tensor that is not the model's.
        last_uses: The moment at which a node last reads or writes each value, or 0.
    """

    def __init__(self, graph: Graph) -> None:
        self._nodes = nodes = [node for node in graph if node.phase != "optimizer"]
        self.length = 2 * len(nodes)
        self.forward_end = 2 * max(x.position for x in nodes if x.phase == "forward") + 1
        self._values = values = graph.values
        self.spans = Spans.of(
            [
                (0, 0, 0)
                if x.kind == "optimizer_state" or (x.birth or 0) >= len(nodes)
                else (2 * (x.birth or 0), self._end_of(x.death), x.bytes or 0)
                for x in values
            ]
        )
        grads = {f"{value.name}.grad" for value in values if value.kind == "parameter"}
        self.is_parameter = np.array([value.kind == "parameter" for value in values])
        self.is_gradient = np.array([x.kind == "gradient" and x.name in grads for x in values])
        self.is_given = np.array([value.kind in ("input", "external") for value in values])
        self.last_uses, self._last_forward_uses = np.zeros((2, len(values)), dtype=np.int64)
        for node in nodes:
            for uses in (self.last_uses, self._last_forward_uses)[: 1 + (node.phase == "forward")]:
                uses[[*node.reads, *node.writes]] = 2 * node.position

    def _end_of(self, death: int | None) -> int:
        return self.length - 1 if death is None else min(2 * death, self.length - 1)

    def powers_of(self, batch_size: int) -> Ints:
        """Return whether each size is constant (0), linear (1) or quadratic (2) in the batch size.

        ``batch_size`` must be a prime that divides no other dimension.
        """
        sizes = [value.bytes or 1 for value in self._values]
        return np.array([(x % batch_size == 0) + (x % batch_size**2 == 0) for x in sizes])

    @functools.cached_property
    def blocks(self) -> dict[str, Block]:
        """By path, each module that takes part in both passes."""
        own: dict[tuple[str | None, str], list[int]] = {}
        for node in self._nodes:
            own.setdefault((node.module, node.phase), []).append(2 * node.position)
        spans: dict[tuple[str, str], tuple[int, int]] = {}
        for (module, phase), moments in own.items():
            for path in enclosing(module):
                first, last = spans.get((path, phase), (self.length, 0))
                spans[path, phase] = min(first, moments[0]), max(last, moments[-1])
        return {
            path: Block(span, spans[path, "backward"])
            for (path, phase), span in spans.items()
            if phase == "forward" and (path, "backward") in spans
        }

    def owners(self, paths: Sequence[str]) -> Ints:
        """Return, for each value, the index of the path whose module owns or made it, or -1."""
        indices = {path: index for index, path in enumerate(paths)}

        @functools.cache
        def owner_of(module: str | None) -> int:
            return next((indices[path] for path in enclosing(module) if path in indices), -1)

        return np.array([owner_of(value.module) for value in self._values])

    def checkpointed(self, spans: Spans, paths: Sequence[str]) -> Spans:
        """Return the memory that checkpointing these blocks frees, as spans with negative sizes.

        A saved value that only one block uses is freed at the end of the block's forward pass, and
        allocated again when the block's backward pass begins.
        """
        paths = [path for path in paths if path in self.blocks]
        if not paths:
            return Spans.of([])
        owners = self.owners(paths)
        ends, starts = np.array(
            [(self.blocks[x].forward[1], self.blocks[x].backward[0]) for x in paths]
        ).T
        is_inner = (owners >= 0) & self._is_saved & (self._last_forward_uses <= ends[owners])
        # Autocast keeps its casts of the weights until the forward pass is over.
        gone = np.where(self._is_cast_weight, self.forward_end, ends[owners]) + 1
        back = np.minimum(starts[owners], spans.ends) - 1
        is_inner &= gone <= back
        return Spans(gone[is_inner], back[is_inner], -spans.sizes[is_inner])

    def chunked(self, spans: Spans, head: Head) -> Spans:
        """Return the logits that a chunked loss frees, and the head's gradient that it adds."""
        block = self.blocks.get(head.path)
        if block is None:
            return Spans.of([])
        weights = [
            x
            for x in self._values
            if x.kind == "parameter" and x.shape and x.shape[0] == head.classes
        ]
        weight = max(weights, key=lambda value: size_of(value.shape) or 0)
        is_logits = np.array(
            [
                x.birth is not None
                and head.classes in (x.shape or ())
                and size_of(x.shape) != size_of(weight.shape)
                for x in self._values
            ]
        )
        is_logits &= (spans.starts >= block.forward[0]) & (spans.starts <= block.backward[1])
        # Each chunk's gradient is added to those of the others, while the chunk is in memory.
        sums = Spans.of([(self.forward_end, block.backward[1], weight.bytes or 0)])
        freed = Spans(
            spans.starts[is_logits],
            spans.ends[is_logits],
            spans.sizes[is_logits] * (1 / CHUNKS - 1),
        )
        return Spans._make(map(np.concatenate, zip(sums, freed, strict=True)))

    @functools.cached_property
    def _is_saved(self) -> Mask:
        return np.array(["saved" in value.traits for value in self._values])

    @functools.cached_property
    def _is_cast_weight(self) -> Mask:
        is_cast = np.zeros(len(self._values), dtype=bool)
        for node in self._nodes:
            if node.op == "to_copy" and node.parameters:
                is_cast[list(node.writes)] = True
        return is_cast
