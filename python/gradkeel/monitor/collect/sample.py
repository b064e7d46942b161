"""A step's sample of named columns, and what a collector that fills them looks like."""

import enum
import itertools
import operator
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import Download
from gradkeel.monitor._arrays import Columns, Floats, Subjects
from gradkeel.monitor._results import Alert
from gradkeel.monitor.collect.layers import Layers
from gradkeel.optim import ObservedBatch

# What BGEAdam shares of its step. Other optimizers share nothing.
Batches = Sequence[ObservedBatch]

_requires_grad = operator.attrgetter("requires_grad")


class Inbox:
    """Values on their way to the host. From a GPU, they are in place only after ``wait``."""

    def __init__(self) -> None:
        self.downloads: list[tuple[Download, NDArray[Any], Any]] = []

    def receive(self, values: Any, destination: NDArray[Any], where: Any) -> None:
        """Set ``destination[where]`` to the values, without waiting for their device."""
        if not isinstance(values, Tensor):
            destination[where] = values
        elif values.is_cuda:
            self.downloads.append((Download(values), destination, where))
        else:
            destination[where] = values.numpy(force=True)

    def adopt(self, other: "Inbox") -> None:
        self.downloads += other.downloads

    def has_arrived(self) -> bool:
        return all(download.has_arrived() for download, _, _ in self.downloads)

    def wait(self) -> None:
        for download, destination, where in self.downloads:
            destination[where] = download.wait()
        self.downloads = []


class Ending(enum.Enum):
    """What has followed a look at the gradients."""

    STEP = enum.auto()  # The optimizer has just stepped.
    NEXT_LOOK = enum.auto()  # No step was seen, but any that was to come has been taken.
    UNKNOWN = enum.auto()  # The step may still come, or leaves the model's weights to its host.


class Sample(Inbox):
    """One step's values. Those about its gradients come first, and the rest once it has ended.

    Attributes:
        columns: By name, a value for each layer, or NaN where it is not known.
        late_columns: Those that are known only after the update.
        scalars: Single values by name, which like ``subjects`` count as late.
        is_after_update: Whether the gradients were read in BGEAdam's own step.
        may_overflow: Whether a GradScaler is in use, to which an overflow is routine.
        loss_scale: The factor that the gradients carried when they were read, if any.
        is_scale_a_clip: Whether that factor is from DeepSpeed's clipping.
        max_norm: What a trainer will clip the gradients to, if anything.
        is_told: Whether BGEAdam reported the step, so ``totals`` has its norm and clip factor.
        is_dropped: Whether it was a routine overflow, which the rules and the log do not get.
        held: What each collector keeps from one of its calls for the next.
        alerts: Those about the gradients, once the rules have seen them.
    """

    def __init__(self, step: int, layers: Layers, is_after_update: bool = False) -> None:
        super().__init__()
        self.step, self.timestamp = step, time.time()
        params = layers.params  # The layers get a new list when the model changes.
        self.layers, self.params = layers, params
        self.is_watched = np.fromiter(map(_requires_grad, params), bool, len(params))
        self.is_watched &= layers.is_here
        self.has_gradient = np.zeros(len(params), dtype=bool)
        self.columns: Columns = {"is_watched": self.is_watched, "has_gradient": self.has_gradient}
        self.late_columns: Columns = {}
        self.scalars: dict[str, float] = {}
        self.subjects: Subjects = {}
        self.losses: list[tuple[list[str], Floats]] = []  # Each record's terms and values.
        self.last_look: tuple[int, Floats] | None = None  # A layer, and if its gradient was kept.
        self.unseen_losses: list[Floats] = []  # Those of the steps that were passed over.
        self.inputs: list[Any] = []  # The micro-batches, if incidents are kept.
        self.is_after_update = is_after_update
        self.ending: Ending | None = None
        self.may_overflow = self.is_scale_a_clip = self.is_dropped = self.is_told = False
        self.loss_scale: Floats | None = None
        self.max_norm: float | None = None
        self.totals = np.full(2, np.nan)
        self.held: dict[Collector, Any] = {}
        self.alerts: list[Alert] | None = None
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

    def note_scaling(self, may_overflow: bool, scale: Tensor | None) -> None:
        self.may_overflow = may_overflow
        if isinstance(scale, Tensor):
            self.loss_scale = np.ones(1)
            self.receive(scale.double(), self.loss_scale, slice(None))

    def note_clipping(self, factor: Tensor | None) -> None:
        self.is_scale_a_clip = factor is not None
        self.note_scaling(False, factor)


class Collector:
    """Fills some columns of each sample. It is made afresh whenever the parameters change.

    Its methods are listed in the order of a step. Only the two that finish may read values,
    because none may wait for a GPU.

    Attributes:
        memory: Arrays with a value for each layer, 0 at first. They follow their layers when the
            model changes, and are saved under their names.
    """

    def __init__(self, layers: Layers) -> None:
        self.memory: dict[str, Floats] = {}

    @staticmethod
    def with_memory(memory: dict[str, Floats]) -> "Collector":
        """Return one that collects nothing."""
        collector = Collector.__new__(Collector)
        collector.memory = memory
        return collector

    def prepare(self, will_look: bool) -> None:
        """Get ready for the passes of the next step, and forget those of the last."""

    def see_weights(self) -> None:
        """Look at the weights, once for each step that is looked at, before any is updated."""

    def see_gradient(self, layer: int, param: Tensor) -> None:
        """Look at a gradient that the backward pass will free before the next ``collect``."""

    def collect(self, sample: Sample, batches: Batches) -> None:
        """Start measuring. Only BGEAdam's own step has batches. The sample may yet be dropped."""

    def finish(self, sample: Sample) -> None:
        """Work out the remaining columns about the gradients."""

    def see_step_begin(self, sample: Sample) -> None:
        """Look again, if the sample was taken by ``update()`` and other code has run since."""

    def see_ending(self, sample: Sample, batches: Batches) -> None:
        """Start measuring what the step has done. On a GPU, this may come before ``finish``."""

    def finish_late(self, sample: Sample) -> None:
        """Work out the late columns, the scalars and the subjects."""

    def close(self) -> None:
        """Remove any hooks."""
