"""The peak memory of any setup, either captured or estimated from captures of other setups."""

import functools
import itertools
import math

import numpy as np
import torch
from torch.optim import Optimizer

from gradkeel._errors import explained
from gradkeel.graph._graph import Graph
from gradkeel.graph._planning import gradients, structure
from gradkeel.graph._planning.lifetimes import Lifetimes, Spans
from gradkeel.graph._planning.runs import Runs
from gradkeel.graph._planning.setups import Setup
from gradkeel.graph._sums import timeline_of, total_bytes
from gradkeel.optim import BGEAdam, state_bytes

# Smaller blocks mean more modules to wrap, so they must lower the peak to this fraction or less.
_FINER_SHARE = 0.95


class Peaks:
    """Works out peaks for one training step.

    Attributes:
        blocks: The modules to checkpoint or shard, in the order in which they run.
        head: The layer for a chunked loss, if there is one.
        why_batch_is_fixed: What went wrong with another batch size, if anything did.
    """

    def __init__(self, graph: Graph, runs: Runs, optimizer: Optimizer | None) -> None:
        self._graph, self._runs, self._optimizer = graph, runs, optimizer
        self._captured = {Setup(): (given := Lifetimes(graph))}
        self._given_bytes = given.spans.sizes[given.is_given].sum()
        self._scalable: dict[bool, tuple[Lifetimes, np.ndarray]] = {}
        self._states: dict[int | None, int] = {}
        self.head = structure.head_of(graph)
        self.blocks: list[str] = []
        lowest = math.inf
        for paths in structure.sets_of_blocks(graph):
            timelines = (
                x.timeline(given.length)
                for x in (given.spans, given.checkpointed(given.spans, paths))
            )
            if (peak := np.add(*timelines).max()) < _FINER_SHARE * lowest:
                self.blocks, lowest = paths, peak
        # The marker is a prime that divides no tensor size in this graph. In a capture with that
        # batch size, the sizes that it divides are exactly those that grow with the batch.
        sizes = {value.bytes for value in graph.values if value.bytes}
        primes = (n for n in itertools.count(3) if all(n % x for x in range(2, n)))
        self._marker = next(n for n in primes if all(size % n for size in sizes))
        self.why_batch_is_fixed = None if runs.batch_size else "no input has a batch dimension"
        try:
            if runs.batch_size:
                self._scalable_run(autocast=False)
        except Exception as error:
            self.why_batch_is_fixed = f"at batch size {self._marker} the step {explained(error)}"

    def peak(self, setup: Setup, batch_size: int | None = None) -> int:
        """Return the setup's peak: from its own capture if there is one, or else an estimate."""
        exact = None if batch_size else self._captured.get(setup.of_the_passes())
        if exact:
            lifetimes, spans, changes = exact, exact.spans, []
        else:
            lifetimes, spans = self._at_size(batch_size or setup.accumulation, setup.autocast)
            changes = [lifetimes.checkpointed(spans, self.blocks[: setup.checkpointing])]
            changes += (
                [lifetimes.chunked(spans, self.head)] if self.head and setup.chunked_loss else []
            )
        if setup.sharding > 1:
            parts = gradients.on_one_rank(lifetimes, spans, setup, self.blocks)
        else:
            parts = gradients.on_one_device(lifetimes, spans, setup)
        timeline = np.sum([part.timeline(lifetimes.length) for part in parts + changes], axis=0)
        if not batch_size:  # The whole batch stays in memory while its micro-batches run.
            timeline += self._given_bytes - spans.sizes[lifetimes.is_given].sum()
        step = self._workspace(setup)
        if setup.step_in_backward:
            timeline[np.unique(lifetimes.last_uses[lifetimes.is_gradient] + 1)] += step
        else:
            # Reducing the last gradients takes buffers that are gone by the time of the step.
            stays = sum(
                x.sizes[(x.ends == lifetimes.length - 1) & (x.starts < x.ends)].sum() for x in parts
            )
            timeline[-1] = max(timeline[-1], min(timeline[-1], stays) + step)
        return round(float(timeline.max()) + self._state(setup) / setup.sharding)

    def capture(self, setup: Setup) -> None:
        """Run the passes with these changes, so that their peak is no longer an estimate."""
        if (key := setup.of_the_passes()) not in self._captured:
            head = self.head.path if self.head and setup.chunked_loss else None
            blocks = self.blocks[: setup.checkpointing]
            self._captured[key] = Lifetimes(
                self._runs.capture(setup.accumulation, setup.autocast, blocks, head)
            )

    def _at_size(self, batch_size: int | None, autocast: bool) -> tuple[Lifetimes, Spans]:
        if self.why_batch_is_fixed or not (batch_size or autocast):
            self.capture(setup := Setup(autocast=autocast))
            return self._captured[setup], self._captured[setup].spans
        lifetimes, powers = self._scalable_run(autocast)
        ratio = (batch_size or self._runs.batch_size or 1) / self._marker
        return lifetimes, lifetimes.spans._replace(sizes=lifetimes.spans.sizes * ratio**powers)

    def _scalable_run(self, autocast: bool) -> tuple[Lifetimes, np.ndarray]:
        if autocast not in self._scalable:
            lifetimes = Lifetimes(self._runs.capture(self._marker, autocast, (), None))
            self._scalable[autocast] = lifetimes, lifetimes.powers_of(self._marker)
        return self._scalable[autocast]

    def _state(self, setup: Setup) -> int:
        if not (self._optimizer and needs_bge_adam(setup)):
            return self._captured_state
        if setup.state_bits not in self._states:
            # A parameter that gets no gradient has no state.
            groups = [
                x | {"params": [p for p in x["params"] if p.requires_grad]}
                for x in self._optimizer.param_groups
            ]
            self._states[setup.state_bits] = state_bytes(groups, setup.state_bits)
        return self._states[setup.state_bits]

    @functools.cached_property
    def _captured_state(self) -> int:
        return total_bytes(x for x in self._graph.values if x.kind == "optimizer_state")

    def _workspace(self, setup: Setup) -> float:
        """Return the peak of the step's temporaries. Fused and native kernels have none."""
        if isinstance(self._optimizer, BGEAdam):  # Muon works on whole matrices on every rank.
            return self._captured_workspace
        return (
            0 if setup.fused or needs_bge_adam(setup) else self._captured_workspace / setup.sharding
        )

    @functools.cached_property
    def _captured_workspace(self) -> int:
        first = self._captured[Setup()].length // 2
        return max(
            timeline_of(
                (x for x in self._graph.values if (x.birth or 0) >= first), len(self._graph)
            )
        )


def needs_bge_adam(setup: Setup) -> bool:
    return setup.step_in_backward or setup.state_bits is not None


def is_adam(optimizer: Optimizer | None) -> bool:
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
