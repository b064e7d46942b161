"""The monitor's public face."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradkeel._arguments import check_count, check_flag
from gradkeel._backends.choice import check_gpus_of
from gradkeel._backends.gpu_report import is_capturing
from gradkeel._backends.loss_scale import scale_in_gradients
from gradkeel._backends.shards import is_distributed, is_elsewhere
from gradkeel._backends.step_hooks import run_eagerly
from gradkeel._errors import FormatError, UnusableError
from gradkeel._files import PathLike
from gradkeel._results import save_as_page
from gradkeel.monitor._causes import Cause
from gradkeel.monitor._dead_units import DeadUnits
from gradkeel.monitor._hooks import MAX_ROUTINE_OVERFLOWS, StallHook, StepHook, unwrap
from gradkeel.monitor._layers import NameFilter, choose_layers, norms_in
from gradkeel.monitor._outputs import Outputs
from gradkeel.monitor._results import Alert, MonitorResults
from gradkeel.monitor._rules import Finding, has_any
from gradkeel.monitor._run_log import RunLog, to_alert
from gradkeel.monitor._sample import Sample
from gradkeel.monitor._saved_state import read_array
from gradkeel.monitor._tracker import ELEMENT_FIELDS, NormTracker
from gradkeel.optim._observers import ObservedBatch

if TYPE_CHECKING:
    from typing_extensions import Self


class GradientMonitor:
    """Watches the gradient of each parameter, here called a layer, and alerts when one turns bad.

    Args:
        model: As it is trained: make the monitor after sharding or replacing parameters.
        optimizer: Its steps are watched. BGEAdam shares its own read of the gradients. Without
            one, call :meth:`update` after each backward pass.
        log_dir: A folder for the run log. A log that is already there is continued.
        name_filter: Watch only the parameters whose name this regular expression is found in, or
            this function accepts.
        on_alert: Called with each :class:`Alert`. It may raise to stop the run.
        scaler: The ``GradScaler``, if :meth:`update` is called by hand.
        history: To start the thresholds from: an earlier run's ``log_dir``, or its norms with a
            row for each step.
        enable_real_time_monitoring: Off, alerts are kept and written to the log, but do not go to
            ``on_alert`` or ``logging``.
        update_frequency: Look at one step in this many.

    The other arguments are those of :class:`NormTracker`.

    Example:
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
    ) -> None:
        _check_types(model, optimizer, on_alert, scaler)
        check_count("update_frequency", update_frequency, 1)
        check_flag("enable_real_time_monitoring", enable_real_time_monitoring)
        layers = choose_layers(model, name_filter)
        self.names, self._params = tuple(layers), list(layers.values())
        self._tracker = NormTracker(
            self.names,
            rules=rules,
            history=norms_in(history, self.names),
            enable_adaptive_thresholds=enable_adaptive_thresholds,
            vanishing_threshold=vanishing_threshold,
            exploding_threshold=exploding_threshold,
            stability_threshold=stability_threshold,
            anomaly_threshold=anomaly_threshold,
            history_window_size=history_window_size,
        )
        self._places = {id(param): index for index, param in enumerate(self._params)}
        self._is_here = np.array([not is_elsewhere(param) for param in self._params])
        self._sizes = np.zeros(len(layers))
        self._dead_units = DeadUnits(model, self._params)
        self._optimizer = None if optimizer is None else unwrap(optimizer)
        self._scaler, self._frequency = scaler, update_frequency
        check_gpus_of(self._params)

        folder = None if log_dir is None else Path(log_dir).absolute()
        self._outputs = Outputs(self.names, folder, on_alert, enable_real_time_monitoring)
        # Steps are counted from the same 0 on all ranks, and numbered from where the log ends.
        self._count, self._first_step = 0, self._outputs.last_logged_step + 1
        self._pending: deque[Sample] = deque()
        self._overflows = 0
        self._has_seen_next_step = self._is_closed = False
        self._step_hook = self._stall_hook = None
        if self._optimizer is not None:
            self._step_hook = StepHook(self._optimizer, self._wants_step, self._see_step)
            self._stall_hook = StallHook(self._params, self._see_stall)

    @run_eagerly
    def update(self) -> list[Alert]:
        """Look at the gradients now, in place of the optimizer's next step. Return new alerts.

        Call it before ``clip_grad_norm_`` to see them unclipped. On a GPU this does not wait, so
        the alerts are those of earlier steps.
        """
        if self._is_closed:
            raise UnusableError("the monitor is closed")
        return self._commit(self._look_ahead())

    def _look_ahead(self) -> Sample | None:
        """Read the gradients for the next step, if it is one to look at, without counting it."""
        if is_capturing() or self._count % self._frequency:
            return None
        sample = self._take_sample((), self._count)
        if self._scaler is not None and self._scaler.is_enabled():
            sample.may_overflow = True
            if (scale := scale_in_gradients(self._scaler, self._optimizer)) is not None:
                sample.unscale_by(scale)
        return sample

    def _commit(self, sample: Sample | None) -> list[Alert]:
        self._has_seen_next_step = True
        if self._count_step() and sample:
            self._pending.append(sample)
        return self._take_in(wait=False) if sample else []

    @property
    def alerts(self) -> list[Alert]:
        """The last 1,000 alerts. Like all that follows, this waits for a GPU to catch up."""
        self._take_in(wait=True)
        return list(self._outputs.alerts)

    def results(self) -> MonitorResults:
        """Return every layer's figures and health at the last step."""
        self._take_in(wait=True)
        return self._tracker.results()

    def save_report(self, path: PathLike) -> None:
        """Write the run as one HTML page. Of several ranks, only the first does."""
        self._take_in(wait=True)
        if self._outputs.is_writer:
            save_as_page(self._outputs.overview(), path)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in a form that ``torch.load(weights_only=True)`` accepts."""
        return {
            "alerts": [alert.to_dict() for alert in self.alerts],
            "steps": self._count,
            "first_step": self._first_step,
            "dead_share": torch.from_numpy(self._dead_units.share.copy()),
            **self._tracker.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from ``state_dict()``. In the log, steps run again replace the earlier ones.

        Raises:
            FormatError: The state is not for these layers, rules and window. Nothing was changed.
        """
        self._take_in(wait=True)
        saved = self._tracker._check_state(state)
        try:
            alerts = [to_alert(record, frozenset(self.names)) for record in state["alerts"]]
            for key in ("steps", "first_step"):
                check_count(key, state[key], 0, 2**53)
            dead_share = read_array(state, "dead_share", self._dead_units.share)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise FormatError(f"this is not a GradientMonitor's whole state: {error}") from None
        self._tracker._restore(saved)
        self._count, self._first_step = int(state["steps"]), int(state["first_step"])
        self._has_seen_next_step = False
        self._dead_units.share[:] = dead_share
        self._outputs.alerts.clear()
        self._outputs.alerts.extend(alerts)
        self._outputs.restart_overview()

    def close(self) -> None:
        """Stop watching, and close the log. Results and reports stay available."""
        self._is_closed = True
        for hook in (self._step_hook, self._stall_hook):
            if hook:
                hook.remove()
        try:
            self._take_in(wait=True)
        finally:
            self._pending.clear()
            self._outputs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _number_next_step(self, step: int) -> None:
        self._count, self._first_step = 0, step

    def _count_step(self) -> bool:
        """Return whether this step is one to look at. Capturing a CUDA graph is no step."""
        if is_capturing():
            return False
        self._count += 1
        if self._stall_hook:
            self._stall_hook.unused_gradients = 0
        return (self._count - 1) % self._frequency == 0

    def _wants_step(self) -> bool:
        has_seen, self._has_seen_next_step = self._has_seen_next_step, False
        return not has_seen and self._count_step()

    def _see_step(self, batches: Sequence[ObservedBatch]) -> None:
        sample = self._take_sample(batches, self._count - 1)
        # A GradScaler leaves unscaling and skipping to a fused optimizer, by these attributes.
        sample.may_overflow = getattr(self._optimizer, "found_inf", None) is not None
        if isinstance(scale := getattr(self._optimizer, "grad_scale", None), Tensor):
            sample.unscale_by(scale)
        self._pending.append(sample)
        self._take_in(wait=False)

    def _see_stall(self) -> None:
        """Gradients that get no step are of unknown scale, so they count only if not finite."""
        if is_capturing() or any(map(is_distributed, self._params)):
            return  # A collective could cross one of the backward pass's own.
        sample = self._take_sample((), self._count)
        is_nonfinite = sample.finish()["nonfinite"] > 0
        if is_nonfinite.any():
            sample.is_watched &= is_nonfinite
            self._count += 1
            self._pending.append(sample)
            self._take_in(wait=True)

    def _take_sample(self, batches: Sequence[ObservedBatch], count: int) -> Sample:
        sample = Sample(self._first_step + count, self._params)
        sample.is_watched &= self._is_here
        sample.take_from(batches, self._places)
        if has_any(sample.is_watched & ~sample.has_gradient):
            sample.read_the_rest()
            if self._optimizer is not None:
                optimized = {
                    id(p) for group in self._optimizer.param_groups for p in group["params"]
                }
                sample.is_optimized[:] = [key in optimized for key in self._places]
        # A lazy module's parameter has no size until it is used.
        for layer in (sample.has_gradient & (self._sizes == 0)).nonzero()[0]:
            param = self._params[layer]
            self._sizes[layer] = param.numel() * (2 if param.is_complex() else 1)
            sample.is_watched[layer] &= param.numel() > 0
        self._dead_units.look(sample)
        return sample

    def _take_in(self, *, wait: bool) -> list[Alert]:
        alerts = []
        while self._pending and (wait or self._pending[0].has_arrived()):
            alerts += self._assess(self._pending.popleft())
        return alerts

    def _assess(self, sample: Sample) -> list[Alert]:
        columns, is_watched = sample.finish(), sample.is_watched
        overflowed = sample.may_overflow and (columns["nonfinite"] > 0).any()
        self._overflows = self._overflows + 1 if overflowed else 0
        if 0 < self._overflows <= MAX_ROUTINE_OVERFLOWS:
            return []

        columns["zero_fraction"] = columns["zeros"] / np.maximum(self._sizes, 1)
        findings = [
            *self._dead_units.assess(sample, columns["zero_fraction"]),
            Finding(Cause.NOT_OPTIMIZED, ~sample.is_optimized, self._tracker._fields["norm"], None),
        ]
        alerts = self._tracker._advance(
            sample.step,
            sample.timestamp,
            columns["norm"],
            sample.has_gradient,
            is_watched,
            {name: columns[name] for name in ELEMENT_FIELDS},
            findings,
        )
        fields = (
            columns | self._tracker._fields | {"health": self._tracker._healths().astype(float)}
        )
        if has_any(is_watched) < len(is_watched):
            fields |= {key: np.where(is_watched, fields[key], np.nan) for key in ("norm", "health")}
        self._outputs.add(sample.step, sample.timestamp, fields, alerts)
        return alerts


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
