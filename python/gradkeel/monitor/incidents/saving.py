"""Saving a step that has had a critical alert."""

import dataclasses
import numbers
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkeel._compat.modules import named_modules, named_tensors, trainable
from gradkeel._compat.tensors import is_plain
from gradkeel._distributed import local
from gradkeel._errors import warn
from gradkeel._files import replacing_bytes
from gradkeel._text import some_of
from gradkeel.monitor._results import Alert
from gradkeel.monitor.collect.sample import Ending, Sample
from gradkeel.monitor.incidents.files import (
    CRASH,
    FORMAT_VERSION,
    MAX_BYTES,
    batch_path,
    weights_path,
)
from gradkeel.monitor.incidents.inputs import Inputs, MicroBatch, versions_in

# Alerts this soon after an incident are its consequences: NaN weights follow NaN gradients.
_STEPS_OF_ONE_INCIDENT = 2
_LIMIT = f"the limit of {MAX_BYTES >> 30} GiB"


class IncidentKeeper:
    """Saves the first few steps that have a critical alert. Each rank saves its own batch."""

    def __init__(self, model: nn.Module, log_dir: Path, count: int, saves_weights: bool) -> None:
        self.inputs = Inputs(model)
        self._model, self._log_dir, self._saves_weights = model, log_dir, saves_weights
        self._left, self._last_step = count, -np.inf

    @property
    def is_full(self) -> bool:
        return self._left == 0

    def could_save_weights(self) -> bool:
        """Whether an alert can arrive before the update changes the weights. On a GPU it cannot."""
        return not self.is_full and all(x.is_cpu and is_plain(x) for x in self._model.parameters())

    def see(self, sample: Sample, alerts: list[Alert], is_newest: bool) -> None:
        alert = next((x for x in alerts if x.severity == "critical"), None)
        if (
            not alert
            or self.is_full
            or 0 <= sample.step - self._last_step <= _STEPS_OF_ONE_INCIDENT
        ):
            return
        self._keep(sample.inputs, alert, is_newest and _has_its_weights(sample))

    def see_crash(self, step: int, cause: str) -> str | None:
        """Save the step in which the script raised. Return a message, or None if none had begun."""
        if not (inputs := self.inputs.take()):
            return None
        message = f"The script ended with {cause} in step {step:,}, which the monitor never saw."
        alert = Alert(CRASH, "", step, np.nan, None, (), message, "", time.time(), "critical")
        self._keep(inputs, alert, has_weights=True)
        return message

    def _keep(self, inputs: list[MicroBatch], alert: Alert, has_weights: bool) -> None:
        self._left, self._last_step = self._left - 1, alert.step
        if self.is_full:
            self.inputs.close()
        try:
            self._save(inputs, alert, has_weights)
        except (OSError, RuntimeError) as error:  # The alert matters more than its evidence.
            warn(f"cannot save the incident of step {alert.step:,} in {self._log_dir}: {error}")

    @torch.no_grad()
    def _save(self, inputs: list[MicroBatch], alert: Alert, has_weights: bool) -> None:
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        copier, notes = _Copier(), []
        try:
            batches = [copier.copy(each.batch) for each in inputs]
        except _TooLarge:
            inputs, batches = [], []
            notes.append(f"The batch is larger than {_LIMIT}.")
        if not (batches or notes):
            notes.append(
                "No batch was seen, because the model's forward hooks did not run: it is called in "
                "compiled code, or not as model(...). Call monitor.record(batch=...), or take the "
                "batches from a DataLoader under gradkeel run."
            )
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            notes.append(f"This is rank {rank}'s batch. The fault may be in another rank's.")
        if copier.left_out:
            types = some_of(sorted(copier.left_out))
            notes.append(f"Objects of these types in the batch were saved as None: {types}.")
        if any(each.versions != versions_in(each.batch) for each in inputs):
            notes.append("The batch was changed in place before it could be saved.")

        weights = trainable(self._model) | named_tensors(self._model, buffers=True)
        if why_not := _why_no_weights(weights, has_weights):
            notes.append(f"The weights from before the step were not saved: {why_not}.")
        elif self._saves_weights:
            copies = {name: x.detach().to("cpu", copy=True) for name, x in weights.items()}
            _write(weights_path(self._log_dir, alert.step), copies)
        record = {
            "format_version": FORMAT_VERSION,
            "alert": alert.to_dict(),
            "rank": rank,
            "micro_batches": batches,
            "random_states": [
                [state and state.to_saved() for state in (x.start, x.at_forward)] for x in inputs
            ],
            "eval_modules": [name for name, x in named_modules(self._model) if not x.training],
            "has_weights": not why_not,
            "notes": notes,
        }
        _write(batch_path(self._log_dir, alert.step, rank), record)


def _has_its_weights(sample: Sample) -> bool:
    """Whether the weights are still those that the sample's gradients came from."""
    if sample.ending is None:
        return not sample.is_after_update
    is_prompt = all(param.is_cpu for param in sample.params)
    is_ahead = sample.ending is Ending.UNKNOWN and not sample.is_after_update
    return is_prompt and (is_ahead or sample.scalars.get("skipped") == 1)


def _why_no_weights(weights: dict[str, Tensor], has_weights: bool) -> str | None:
    if not all(map(is_plain, weights.values())):
        return "they are sharded, or are not plain tensors"
    if sum(x.numel() * x.itemsize for x in weights.values()) > MAX_BYTES:
        return f"they are larger than {_LIMIT}"
    return None if has_weights else "the optimizer had already changed them"


def _write(path: Path, content: dict[str, Any]) -> None:
    with replacing_bytes(path) as file:
        torch.save(content, file)


class _TooLarge(Exception):
    pass


class _Copier:
    """Turns a batch into what ``torch.load(weights_only=True)`` accepts."""

    def __init__(self) -> None:
        self.left_out: set[str] = set()
        self._room = MAX_BYTES

    def copy(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            is_numeric = value.ndim and value.dtype.kind in "biufc"
            value = torch.from_numpy(value.copy()) if is_numeric else value.tolist()
        if isinstance(value, Tensor):
            return self._copy_tensor(local(value))
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return value
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {self.copy(key): self.copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.copy, value))
        if isinstance(value, str | Path):
            return str(value)
        if isinstance(value, numbers.Integral):
            return int(value)
        self.left_out.add(type(value).__name__)
        return None

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        self._room -= tensor.numel() * tensor.itemsize if tensor.layout == torch.strided else 0
        if self._room < 0:
            raise _TooLarge
        # A copy, because a slice would be saved with the whole dataset that it is a view of.
        return tensor.detach().as_subclass(Tensor).to("cpu", copy=True)
