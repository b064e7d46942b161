"""GradientMonitor, the public interface of the monitor."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradkeel._arguments import check_count, check_flag
from gradkeel._backends import check_gpus_of
from gradkeel._compat.optimizers import run_eagerly
from gradkeel._compat.trainers import unwrap_optimizer
from gradkeel._files import PathLike
from gradkeel.monitor._arrays import Floats
from gradkeel.monitor._names import match_names
from gradkeel.monitor._outputs import Outputs
from gradkeel.monitor._results import Alert, MonitorResults
from gradkeel.monitor._stories import stories
from gradkeel.monitor._tracker import check_names, to_norms
from gradkeel.monitor._watcher import Watcher
from gradkeel.monitor.collect.forward.losses import LossLike
from gradkeel.monitor.collect.layers import Layers, NameFilter
from gradkeel.monitor.incidents.saving import IncidentKeeper
from gradkeel.monitor.log.reader import RunLog
from gradkeel.monitor.rules.base import Settings
from gradkeel.monitor.rules.engine import RuleEngine
from gradkeel.optim import stages_of

if TYPE_CHECKING:
    from typing_extensions import Self


class GradientMonitor:
    """Watches a run's gradients, weight updates and loss, and alerts when training goes wrong.

    The monitor keeps statistics for each trainable parameter tensor. Fields called ``layer`` or
    ``layers`` hold the names of those tensors, such as ``"fc.weight"``.

    Args:
        model: The model to watch. Parameters that are added or replaced later are watched too.
        optimizer: Any torch optimizer, also one wrapped by accelerate, Lightning or DeepSpeed's
            ZeRO. The monitor runs at each of its steps. With BGEAdam, it reuses the gradient
            statistics that the optimizer computes anyway. If None, call :meth:`update` after each
            backward pass.
        log_dir: The folder to write the run log to. If it already holds a log, the monitor appends
            to that log, and warns unless you call :meth:`load_state_dict` first.
        name_filter: Selects the parameters to watch: a regular expression to search each name for,
            or a function that takes a name and returns True to watch it.
        on_alert: A function that is called with each :class:`Alert`. It may raise to stop the run.
        scaler: The ``GradScaler``, so that the monitor can unscale the gradients. It is needed only
            if you call :meth:`update` yourself.
        rules: The rules for gradient norms. ``"robust"`` uses medians of log norms, and does not
            depend on the gradients' scale. ``"classic"`` uses the mean and standard deviation of
            the raw norms.
        history: Gradient norms to initialize the thresholds from: an earlier run's ``log_dir`` or
            :class:`RunLog`, or an array of shape ``(steps, parameters)``.
        enable_adaptive_thresholds: If True, each parameter's thresholds follow its recent gradient
            norms. If False, ``vanishing_threshold`` and ``exploding_threshold`` apply to all
            parameters at all steps.
        enable_real_time_monitoring: If False, alerts are still kept and written to the run log, but
            are not passed to ``on_alert`` or to the ``gradkeel.monitor`` logger.
        vanishing_threshold: The fixed lower limit of a gradient norm. With adaptive thresholds,
            only the classic rules use it, as their starting value.
        exploding_threshold: The fixed upper limit of a gradient norm, used in the same way.
        stability_threshold: A parameter's ``is_stable`` is True when its ``stability_score`` is
            above this value.
        anomaly_threshold: A parameter's health is at least ``"warning"`` when its ``anomaly_score``
            is above this value.
        update_frequency: Monitor only one step in this many.
        history_window_size: The number of recent steps that the thresholds are computed from,
            between 10 and 10,000.
        activations: If True, also watch the outputs and attention logits of the model's blocks, at
            every tenth step. This registers forward hooks on the blocks.
        keep_incidents: The number of steps with a critical alert for which to save the batch, the
            random state and the weights, so that ``RunLog.incidents`` can replay them. This
            requires ``log_dir``, and writes your training data there.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD([model.weight], lr=0.1)
        >>> with GradientMonitor(model, optimizer) as monitor:
        ...     model(torch.ones(1, 4)).sum().backward()
        ...     optimizer.step()
        >>> monitor.results()["weight"].norm
        2.0
        >>> print(*monitor.alerts)
        step 0: not_optimized in bias: the parameter is trainable, but not in the optimizer
    """

    __module__ = "gradkeel"

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        log_dir: PathLike | None = None,
        name_filter: NameFilter | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        scaler: GradScaler | None = None,
        rules: Literal["robust", "classic"] = "robust",
        history: PathLike | RunLog | ArrayLike | None = None,
        enable_adaptive_thresholds: bool = True,
        enable_real_time_monitoring: bool = True,
        vanishing_threshold: float = 1e-6,
        exploding_threshold: float = 10.0,
        stability_threshold: float = 0.8,
        anomaly_threshold: float = 0.7,
        update_frequency: int = 1,
        history_window_size: int = 100,
        activations: bool = False,
        keep_incidents: int = 0,
    ) -> None:
        optimizer = unwrap_optimizer(optimizer)
        _check_types(model, optimizer, on_alert, scaler)
        check_count("update_frequency", update_frequency, 1)
        check_flag("enable_real_time_monitoring", enable_real_time_monitoring)
        check_flag("activations", activations)
        check_count("keep_incidents", keep_incidents, 0)
        if keep_incidents and log_dir is None:
            raise ValueError(
                f"keep_incidents={keep_incidents} needs a log_dir to save the incidents in, but "
                "log_dir is None"
            )
        layers = Layers(model, optimizer, name_filter)
        settings = Settings(
            rules,
            enable_adaptive_thresholds,
            vanishing_threshold,
            exploding_threshold,
            stability_threshold,
            anomaly_threshold,
            history_window_size,
        )
        engine = RuleEngine(check_names(layers.names), settings)
        if history is not None:
            engine.start_from(_norms_in(history, layers.names))
        check_gpus_of(layers.params)
        folder = None if log_dir is None else Path(log_dir).absolute()
        stages = stages_of(optimizer)
        outputs = Outputs(layers.names, folder, on_alert, enable_real_time_monitoring, stages)
        incidents = None
        if keep_incidents and outputs.log_dir:
            incidents = IncidentKeeper(model, outputs.log_dir, keep_incidents, outputs.is_writer)
        self._watcher = Watcher(
            layers, engine, outputs, scaler, update_frequency, activations, incidents
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a closed monitor: it has the results and the state, but no model or log."""
        return vars(self) | {"_watcher": copy.copy(self._watcher)}

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all parameters seen so far, frozen ones included, in order of appearance."""
        return self._watcher.engine.names

    @run_eagerly
    def record(self, loss: LossLike | None = None, batch: Any = None) -> None:
        """Record the loss or the batch of the current step. Call this before ``optimizer.step()``.

        This does not synchronize with the GPU.

        Args:
            loss: A tensor with one element, a number, or a dict of named loss terms. The loss of a
                dict is the sum of its terms, unless it has the key ``"loss"``, ``"total"`` or
                ``"total_loss"``. If you call ``record`` several times before one step, as in
                gradient accumulation, the monitor uses the mean.
            batch: One micro-batch, for ``keep_incidents``. The monitor copies it only if the step
                becomes an incident.
        """
        if loss is None and batch is None:
            raise TypeError("record() needs a loss or a batch, and both are None")
        self._watcher.record(loss, batch)

    @run_eagerly
    def update(self) -> list[Alert]:
        """Read the gradients now, instead of at the optimizer's next step.

        Call this after ``backward()`` if the monitor has no optimizer, or before
        ``clip_grad_norm_`` to see the unclipped gradients. With ``step_in_backward()`` and under
        DeepSpeed, ``.grad`` has already been freed, so this does nothing and the monitor reads the
        gradients in the optimizer's step.

        Returns:
            The new alerts. On a GPU this method does not synchronize, so they belong to earlier
                steps.
        """
        return self._watcher.update()

    @property
    def alerts(self) -> list[Alert]:
        """The last 1,000 alerts, oldest first. Reading them synchronizes with the GPU."""
        self._watcher.take_in(wait=True)
        return list(self._watcher.outputs.alerts)

    def results(self) -> MonitorResults:
        """Return the statistics and health at the last step, and the run's events, worst first.

        This synchronizes with the GPU.
        """
        self._watcher.take_in(wait=True)
        outputs = self._watcher.outputs
        told = tuple(map(str, stories(outputs.alerts)))
        return self._watcher.engine.results(outputs.notes, told)

    def save_report(self, path: PathLike) -> None:
        """Write a report of the run as one self-contained HTML page.

        In distributed training, only rank 0 writes. This synchronizes with the GPU.

        Args:
            path: The file to write.
        """
        self._watcher.flush()
        self._watcher.outputs.save_report(Path(path))

    def state_dict(self) -> dict[str, Any]:
        """Return the monitor's state dict, which ``torch.load(weights_only=True)`` can load.

        This synchronizes with the GPU.
        """
        return self._watcher.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state dict. In the log, steps that run again replace the earlier ones.

        Args:
            state: What :meth:`state_dict` returned.

        Raises:
            FormatError: The state dict is damaged, or was saved with other parameters, ``rules`` or
                ``history_window_size``. The monitor is left unchanged.
        """
        self._watcher.load_state_dict(state)

    def close(self) -> None:
        """Remove the monitor's hooks and close the log. Results and reports stay available."""
        self._watcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def watcher_of(monitor: GradientMonitor) -> Watcher:
    return monitor._watcher


def _norms_in(history: Any, names: Sequence[str]) -> Floats:
    """Return an earlier run's norms in the order of ``names``. Layers that it lacks are NaN."""
    if isinstance(history, str | os.PathLike):
        history = RunLog(history)
    if isinstance(log := history, RunLog):
        columns = {name: index for index, name in enumerate(match_names(log.names, names))}
        if columns.keys().isdisjoint(names):
            raise ValueError(
                f"history has none of this model's parameters: it has names like {log.names[0]!r}, "
                f"and the model has names like {names[0]!r}. Pass a log of the same model"
            )
        history = log["norm"][:, [columns.get(name, 0) for name in names]]
        history[:, [name not in columns for name in names]] = np.nan
    return to_norms(history, "history", 2, len(names))


def _check_types(model: object, optimizer: object, on_alert: object, scaler: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    for name, value, kind in (("optimizer", optimizer, Optimizer), ("scaler", scaler, GradScaler)):
        if not (value is None or isinstance(value, kind)):
            raise TypeError(
                f"{name} must be a single {kind.__name__} or None; got {type(value).__name__}"
            )
    if not (on_alert is None or callable(on_alert)):
        raise TypeError(f"on_alert must be a function or None; got {type(on_alert).__name__}")
