"""A step's sample of named columns, and what a collector that fills them looks like."""

import itertools
import operator
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import Download
from gradkeel.monitor._arrays import Columns, Floats
from gradkeel.monitor.collect.layers import Layers
from gradkeel.optim import ObservedBatch

# What BGEAdam shares of its step. Other optimizers share nothing.
Batches = Sequence[ObservedBatch]

_requires_grad = operator.attrgetter("requires_grad")


class Sample:
    """One step's columns. From a GPU, their values are there only after ``wait``.

    Attributes:
        columns: By name, a value for each layer, or NaN where it is not known.
        may_overflow: Whether a GradScaler is in use, to which an overflow is routine.
        loss_scale: The factor that the gradients carried when they were read, if any.
        is_scale_a_clip: Whether that factor is from DeepSpeed's clipping.
    """

    def __init__(self, step: int, layers: Layers) -> None:
        self.step, self.timestamp = step, time.time()
        params = layers.params  # The layers get a new list when the model changes.
        self.layers, self.params = layers, params
        self.is_watched = np.fromiter(map(_requires_grad, params), bool, len(params))
        self.is_watched &= layers.is_here
        self.has_gradient = np.zeros(len(params), dtype=bool)
        self.columns: Columns = {"is_watched": self.is_watched, "has_gradient": self.has_gradient}
        self.may_overflow = self.is_scale_a_clip = False
        self.loss_scale: Floats | None = None
        self.downloads: list[tuple[Download, Floats, Any]] = []
        self._tables: dict[tuple[str, ...], Floats] = {}

    def table(self, *names: str) -> Floats:
        """Return these columns side by side, with a spare last row for what is not a layer."""
        if names not in self._tables:
            self._tables[names] = table = np.full((len(self.params) + 1, len(names)), np.nan)
            self.columns.update(zip(names, table[:-1].T, strict=True))
        return self._tables[names]

    def layers_of(self, params: Sequence[Tensor]) -> NDArray[np.intp]:
        """Return each parameter's row, which is -1 for one that is not watched."""
        rows = map(self.layers.places.get, map(id, params), itertools.repeat(-1))
        return np.fromiter(rows, np.intp)

    def receive(self, values: Tensor | Floats, destination: Floats, where: Any) -> None:
        """Set ``destination[where]`` to the values, without waiting for their device."""
        if not isinstance(values, Tensor):
            destination[where] = values
        elif values.is_cuda:
            self.downloads.append((Download(values), destination, where))
        else:
            destination[where] = values.numpy(force=True)

    def note_scaling(self, may_overflow: bool, scale: Tensor | None) -> None:
        self.may_overflow = may_overflow
        if isinstance(scale, Tensor):
            self.loss_scale = np.ones(1)
            self.receive(scale.double(), self.loss_scale, slice(None))

    def note_clipping(self, factor: Tensor | None) -> None:
        self.is_scale_a_clip = factor is not None
        self.note_scaling(False, factor)

    def has_arrived(self) -> bool:
        return all(download.has_arrived() for download, _, _ in self.downloads)

    def wait(self) -> None:
        for download, destination, where in self.downloads:
            destination[where] = download.wait()


class Collector:
    """Fills some columns of each sample. It is made afresh whenever the parameters change.

    Attributes:
        memory: Arrays with a value for each layer, 0 at first. They follow their layers when the
            model changes, and are saved under their names.
    """

    def __init__(self, layers: Layers) -> None:
        self.memory: dict[str, Floats] = {}

    def see_gradient(self, layer: int, param: Tensor) -> None:
        """Look at a gradient that the backward pass will free before the next ``collect``."""

    def collect(self, sample: Sample, batches: Batches) -> None:
        """Start measuring, without waiting for a GPU. Only BGEAdam's own step has batches."""

    def see_step(self, sample: Sample, batches: Batches) -> None:
        """Add what the optimizer's step tells to a sample that was collected ahead of it."""

    def finish(self, sample: Sample) -> None:
        """Work out the remaining columns, now that all values have arrived."""
