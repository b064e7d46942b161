"""The incidents in a run log's folder. docs/incidents.md describes the files."""

import functools
import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from gradkeel._errors import FormatError
from gradkeel._formats import Migration, migrate
from gradkeel._text import printable
from gradkeel.monitor._results import Alert
from gradkeel.monitor.incidents.replay import ReplayReport, SavedStep, replay

_MIGRATIONS: list[Migration] = []
FORMAT_VERSION = len(_MIGRATIONS) + 1
INCIDENTS_FOLDER = "incidents"
# The kind of alert in an incident that ``gradkeel run`` saves when a script fails within a step.
CRASH = "crash"
# For a step's batch, and again for its weights.
MAX_BYTES = 1 << 30


def batch_path(log_dir: Path, step: int, rank: int) -> Path:
    return log_dir / INCIDENTS_FOLDER / f"step-{step}-rank-{rank}.pt"


def weights_path(log_dir: Path, step: int) -> Path:
    return log_dir / INCIDENTS_FOLDER / f"weights-{step}.pt"


def batch_paths(log_dir: Path) -> list[Path]:
    return list((log_dir / INCIDENTS_FOLDER).glob("step-*.pt"))


class _Record(msgspec.Struct):
    alert: Alert
    rank: int
    micro_batches: list[Any]
    random_states: list[tuple[dict[str, Any], dict[str, Any] | None]]
    eval_modules: list[str]
    has_weights: bool
    notes: tuple[str, ...]


class Incident:
    """A saved step that had a critical alert. Get incidents from ``RunLog.incidents``.

    In distributed training, each rank saves its own incident.

    Args:
        path: The incident's file.

    Attributes:
        step: The step's number, as in the run log.
        alert: The first critical alert of that step.
        rank: The rank whose batch this is.
        micro_batches: The step's micro-batches, with their tensors on the CPU.
        notes: Messages about anything that could not be saved.
        path: The incident's file.

    Raises:
        FormatError: The file is damaged, or is in a newer format.
    """

    def __init__(self, path: Path) -> None:
        try:
            saved = _load(path)
            saved = migrate(saved, saved.get("format_version"), _MIGRATIONS, "incident")
            self._record = record = msgspec.convert(saved, _Record)
        except (ValueError, msgspec.ValidationError) as error:
            raise FormatError(f"cannot read {path}: {error}") from None
        self.step, self.alert, self.rank = record.alert.step, record.alert, record.rank
        self.micro_batches, self.notes, self.path = record.micro_batches, record.notes, path

    @property
    def batch(self) -> Any:
        """The step's batch: a list under gradient accumulation, and None if none was saved."""
        return self.micro_batches[0] if len(self.micro_batches) == 1 else self.micro_batches or None

    @functools.cached_property
    def weights(self) -> dict[str, Tensor] | None:
        """The trainable parameters before the step, and the buffers, by name. None if unsaved."""
        path = weights_path(self.path.parents[1], self.step)
        if not (self._record.has_weights and path.exists()):
            return None
        try:
            return _load(path)
        except ValueError as error:
            raise FormatError(f"cannot read {path}: {error}") from None

    def replay(self, model: nn.Module, loss_fn: Callable[..., Any]) -> ReplayReport:
        """Run the step's forward and backward passes again under the loss debugger.

        The model is left unchanged.

        Args:
            model: The model that was trained. The replay temporarily gives it the saved weights. If
                ``weights`` is None, first load a checkpoint from shortly before the step.
            loss_fn: Called as ``loss_fn(model, batch)``, or as ``loss_fn(batch)`` if it takes one
                argument, for each micro-batch. It returns the loss, or a dict of loss terms.

        Returns:
            The diagnosis of the micro-batch that is most responsible for the alert.

        Raises:
            ValueError: No batch was saved, or the saved weights do not fit this model.
        """
        if not self.micro_batches:
            raise ValueError(f"the incident has no batch to replay. {' '.join(self.notes)}")
        record = self._record
        batches = list(zip(record.micro_batches, record.random_states, strict=True))
        alert = self.alert
        was_nonfinite = alert.kind in ("nonfinite", "loss") and not math.isfinite(alert.value)
        step = SavedStep(batches, self.weights, record.eval_modules, self.notes, was_nonfinite)
        return replay(step, model, loss_fn)

    def __repr__(self) -> str:
        return printable(f"<Incident of rank {self.rank} at {self.alert}>")


def _load(path: Path) -> dict[str, Any]:
    try:
        # Mapped, so that listing a run's incidents does not read their tensors.
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise ValueError(
            f"it is damaged, or holds more than plain data ({type(error).__name__})"
        ) from None
    if not isinstance(saved, dict):
        raise ValueError("it was not written by a monitor")
    return saved
