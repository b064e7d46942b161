"""The monitor's public face."""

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
    """Watches a run's gradients, updates and loss, and alerts when it is not learning soundly.

    Each parameter is called a layer here.

    Args:
        model: Its parameters are watched, also those that it gains or replaces later.
        optimizer: Its steps are watched. BGEAdam shares its own read of the gradients. Without
            one, call :meth:`update` after each backward pass. It may be wrapped by accelerate,
            Lightning or DeepSpeed's ZeRO.
        log_dir: A folder for the run log. A log that is already there is continued, with a
            warning unless :meth:`load_state_dict` is called.
        name_filter: Watch only the parameters whose name this regular expression is found in, or
            this function accepts.
        on_alert: Called with each :class:`Alert`. It may raise to stop the run.
        scaler: The ``GradScaler``, if :meth:`update` is called by hand.
        history: To start the thresholds from: an earlier run's ``log_dir``, or its norms with a
            row for each step.
        enable_real_time_monitoring: Off, alerts are kept and written to the log, but do not go to
            ``on_alert`` or ``logging``.
        update_frequency: Look at one step in this many.
        activations: Also watch the outputs and attention logits of the model's blocks, at every
            tenth step. Only this puts hooks on the blocks.
        keep_incidents: Save the batch, the random state and the weights of this many steps with a
            critical alert, for ``RunLog.incidents``. That writes your data to ``log_dir``.

    The other arguments are those of :class:`NormTracker`.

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
        step 0: not_optimized in bias: it is trainable, but not in the optimizer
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
            raise ValueError("keep_incidents needs a log_dir to save them in")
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
        """All layers that the run has had, in the order in which they came."""
        return self._watcher.engine.names

    @run_eagerly
    def record(self, loss: LossLike | None = None, batch: Any = None) -> None:
        """Note the loss or the batch of the step to come. It does not wait for a GPU.

        Args:
            loss: A tensor with one element, a number, or a dict of such terms. The loss is then
                their sum, unless one is named ``"loss"``, ``"total"`` or ``"total_loss"``. With
                several calls before one step, as under gradient accumulation, their mean counts.
            batch: One micro-batch, for ``keep_incidents``. It is copied only at an incident.
        """
        if loss is None and batch is None:
            raise TypeError("record() needs a loss or a batch, and both are None")
        self._watcher.record(loss, batch)

    @run_eagerly
    def update(self) -> list[Alert]:
        """Look at the gradients now, in place of the optimizer's next step. Return new alerts.

        Call it before ``clip_grad_norm_`` to see them unclipped. On a GPU this does not wait, so
        the alerts are those of earlier steps. After ``step_in_backward()`` and under DeepSpeed,
        where ``.grad`` has been freed, it leaves the looking to the optimizer's step.
        """
        return self._watcher.update()

    @property
    def alerts(self) -> list[Alert]:
        """The last 1,000 alerts. Like all that follows, this waits for a GPU to catch up."""
        self._watcher.take_in(wait=True)
        return list(self._watcher.outputs.alerts)

    def results(self) -> MonitorResults:
        """Return the statistics and health at the last step, and the run's events, worst first."""
        self._watcher.take_in(wait=True)
        outputs = self._watcher.outputs
        told = tuple(map(str, stories(outputs.alerts)))
        return self._watcher.engine.results(outputs.notes, told)

    def save_report(self, path: PathLike) -> None:
        """Write the run as one HTML page. Of several ranks, only the first does."""
        self._watcher.flush()
        self._watcher.outputs.save_report(Path(path))

    def state_dict(self) -> dict[str, Any]:
        """Return the state in a form that ``torch.load(weights_only=True)`` accepts."""
        return self._watcher.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from ``state_dict()``. In the log, steps run again replace the earlier ones.

        Raises:
            FormatError: The state is not for these layers, rules and window. Nothing was changed.
        """
        self._watcher.load_state_dict(state)

    def close(self) -> None:
        """Stop watching, and close the log. Results and reports stay available."""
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
            raise ValueError(f"the history has none of these layers: it has {log.names[0]!r}")
        history = log["norm"][:, [columns.get(name, 0) for name in names]]
        history[:, [name not in columns for name in names]] = np.nan
    return to_norms(history, "history", 2, len(names))


def _check_types(model: object, optimizer: object, on_alert: object, scaler: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    for name, value, kind in (("optimizer", optimizer, Optimizer), ("scaler", scaler, GradScaler)):
        if not (value is None or isinstance(value, kind)):
            raise TypeError(
                f"{name} must be one {kind.__name__} or None; got {type(value).__name__}"
            )
    if not (on_alert is None or callable(on_alert)):
        raise TypeError(f"on_alert must be a function or None; got {type(on_alert).__name__}")
