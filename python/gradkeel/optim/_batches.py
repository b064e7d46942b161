"""Batches whose decisions the host takes: several as one, on this rank or across ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import torch

from gradkeel._backends.native import NativeBatch
from gradkeel._backends.plain import PlainBatch
from gradkeel._backends.rule import Magnitudes, Reading, name_of_mix
from gradkeel._compat.wrappers import Peers
from gradkeel._distributed import reduce_norm, reduce_shards

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Batch(Protocol):
    """Parameters for one step."""

    def measure(self) -> Reading:
        """Read all gradients and write nothing."""

    def update(self, clip: float) -> Reading:
        """Step on the gradients times ``clip``, measuring first if that is still to do."""


class MixedBatch:
    """Whole tensors on both back ends."""

    def __init__(self, native: NativeBatch, plain: PlainBatch) -> None:
        self._batches = native, plain

    def measure(self) -> Reading:
        return _merge([batch.measure() for batch in self._batches])

    def update(self, clip: float) -> Reading:
        return _merge([batch.update(clip) for batch in self._batches])


class ShardedBatch:
    """Shards, which are stepped on the magnitudes of their whole tensors, and other tensors."""

    def __init__(
        self, others: Batch, shards: dict[NativeBatch | PlainBatch, list[DTensor]]
    ) -> None:
        self._others, self._shards = others, shards
        self._reading: Reading | None = None

    def measure(self) -> Reading:
        others = self._others.measure()
        for batch in self._shards:
            batch.measure()
        rows, all_finite = reduce_shards(
            _on_host([row for batch in self._shards for row in batch.magnitudes()]),
            [param for params in self._shards.values() for param in params],
            others_finite=not others[1],
        )
        wholes = list(map(Magnitudes._make, rows.tolist()))
        readings = [others]
        for batch, params in self._shards.items():
            readings.append(batch.set_magnitudes(wholes[: len(params)]))
            del wholes[: len(params)]
        norm, culprits, backend = _merge(readings)
        self._reading = norm if all_finite else math.nan, culprits, backend
        return self._reading

    def update(self, clip: float) -> Reading:
        reading = self._reading or self.measure()
        for batch in (self._others, *self._shards):
            batch.update(clip)
        return reading


class PartitionedBatch:
    """This rank's whole tensors, where other ranks step the rest of the model."""

    def __init__(self, own: Batch, peers: Peers) -> None:
        self._own, self._peers = own, peers
        self._reading: Reading | None = None

    def measure(self) -> Reading:
        self._reading = self._share(self._own.measure())
        return self._reading

    def update(self, clip: float) -> Reading:
        own = self._own.update(clip)
        return self._reading or self._share(own)

    def _share(self, own: Reading) -> Reading:
        norm, culprits, backend = own
        total = reduce_norm(_on_host([math.nan if culprits else norm]), self._peers)
        return float(total), culprits, backend


def _on_host(values: Sequence[float] | Sequence[Magnitudes]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _merge(readings: Iterable[Reading]) -> Reading:
    norms, culprits, backends = zip(*readings, strict=True)
    return (
        math.hypot(*norms),
        [param for params in culprits for param in params],
        name_of_mix(backends),
    )
