"""The monitor's public face."""

from __future__ import annotations

import copy
import dataclasses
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
from gradkeel._backends import check_gpus_of, is_capturing
from gradkeel._compat.grad_scaler import scale_in_gradients
from gradkeel._compat.optimizers import run_eagerly
from gradkeel._distributed import is_distributed
from gradkeel._errors import FormatError, UnusableError
from gradkeel._files import PathLike
from gradkeel._looking import is_looking
from gradkeel.monitor._causes import Cause
from gradkeel.monitor._names import describe_misfit, match_names, rename_layers
from gradkeel.monitor._outputs import Outputs
from gradkeel.monitor._results import Alert, MonitorResults
from gradkeel.monitor._rules import Finding, has_any
from gradkeel.monitor._run_log import RunLog, to_alert
from gradkeel.monitor._saved_state import read_array, read_names
from gradkeel.monitor._tracker import ELEMENT_FIELDS, NormTracker
from gradkeel.monitor._windows import Floats
from gradkeel.monitor.collect.dead_units import DeadUnits
from gradkeel.monitor.collect.gradients import GradientStats, Sample
from gradkeel.monitor.collect.hooks import (
    MAX_ROUTINE_OVERFLOWS,
    Batches,
    StallHook,
    StepHook,
    unwrap,
)
from gradkeel.monitor.collect.layers import Layers, NameFilter, norms_in

if TYPE_CHECKING:
    from typing_extensions import Self


class GradientMonitor:
    """Watches the gradient of each parameter, here called a layer, and alerts when one turns bad.

    Args:
        model: Its parameters are watched, also those that it gains or replaces later.
        optimizer: Its steps are watched. BGEAdam shares its own read of the gradients. Without
            one, call :meth:`update` after each backward pass.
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
        self._optimizer = None if optimizer is None else unwrap(optimizer)
        self._layers = layers = Layers(model, self._optimizer, name_filter)
        self.names, self._changed = layers.names, layers.changed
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
        self._dead_units = DeadUnits(model, layers.params)
        self._scaler, self._frequency = scaler, update_frequency
        check_gpus_of(layers.params)

        folder = None if log_dir is None else Path(log_dir).absolute()
        self._outputs = Outputs(self.names, folder, on_alert, enable_real_time_monitoring)
        # Steps are counted from the same 0 on all ranks, and numbered from where the log ends.
        log = self._outputs.log
        self._count, self._first_step = 0, log.last_step + 1 if log else 0
        self._trainer_step: Callable[[], int] | None = None
        self._pending: deque[Sample] = deque()
        self._held: Sample | None = None
        self._overflows = 0
        self._has_seen_next_step = self._is_closed = False
        self._step_hook = self._stall_hook = None
        if self._optimizer is not None:
            self._step_hook = StepHook(self._optimizer, self._wants_step, self._see_step)
            self._stall_hook = StallHook(layers.params, self._see_stall)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a closed monitor: it has the results and the state, but no model or log."""
        self._take_in(wait=True)
        links = "_layers", "_optimizer", "_scaler", "_step_hook", "_stall_hook", "_trainer_step"
        copies = {"_outputs": copy.copy(self._outputs), "_pending": deque(), "_held": None}
        return vars(self) | dict.fromkeys(links) | copies | {"_is_closed": True}

    @run_eagerly
    def update(self) -> list[Alert]:
        """Look at the gradients now, in place of the optimizer's next step. Return new alerts.

        Call it before ``clip_grad_norm_`` to see them unclipped. On a GPU this does not wait, so
        the alerts are those of earlier steps.
        """
        if self._is_closed:
            raise UnusableError("the monitor is closed")
        self._held = None
        return self._commit()

    def _hold(self) -> None:
        """Read the gradients before a trainer changes them. The step to come gets these figures."""
        if not is_looking():
            self._held = self._look_ahead()

    def _look_ahead(self) -> Sample | None:
        """Read the gradients for the next step, if it is one to look at, without counting it."""
        if is_capturing() or self._count % self._frequency:
            return None
        sample = self._take_sample((), self._count)
        if self._scaler is not None and self._scaler.is_enabled():
            sample.may_overflow = True
            if (scale := scale_in_gradients(self._scaler, self._optimizer)) is not None:
                sample.receive(scale.double(), sample.loss_scale, slice(None))
        return sample

    def _commit(self) -> list[Alert]:
        """Count a step now, in place of the optimizer's next one."""
        if is_looking():
            return []
        sample = self._take_held(self._count) or self._look_ahead()
        self._has_seen_next_step = True
        if self._count_step() and sample:
            self._pending.append(sample)
        return self._take_in(wait=False) if sample else []

    def _end_step(self) -> None:
        """Count held figures whose step a GradScaler has skipped."""
        if self._held:
            self._commit()
            self._has_seen_next_step = False

    def _take_held(self, count: int) -> Sample | None:
        sample, self._held = self._held, None
        if sample is None or sample.params is not self._layers.params:
            return None
        sample.step = self._number(count)
        return sample

    @property
    def alerts(self) -> list[Alert]:
        """The last 1,000 alerts. Like all that follows, this waits for a GPU to catch up."""
        self._take_in(wait=True)
        return list(self._outputs.alerts)

    def results(self) -> MonitorResults:
        """Return every layer's figures and health at the last step."""
        self._take_in(wait=True)
        return dataclasses.replace(self._tracker.results(), notes=self._outputs.notes)

    def save_report(self, path: PathLike) -> None:
        """Write the run as one HTML page. Of several ranks, only the first does."""
        self._take_in(wait=True)
        if self._outputs.is_writer:
            self._outputs.overview().save_report(path)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in a form that ``torch.load(weights_only=True)`` accepts."""
        self._follow_model()  # The checkpoint will be loaded into the model as it is now.
        return {
            **({"changed": sorted(self._changed)} if self._changed else {}),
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
        self._follow_model()
        saved_names = read_names(state)
        names = match_names(saved_names, self.names)
        saved = self._tracker._blank(saved_names)
        saved.load_state_dict(state)
        try:
            spelling, known = dict(zip(saved_names, names, strict=True)), frozenset(saved_names)
            alerts = [rename_layers(to_alert(x, known), spelling) for x in state["alerts"]]
            changed = {spelling[name] for name in state.get("changed", ())}
            for key in ("steps", "first_step"):
                check_count(key, state[key], 0, 2**53)
            dead_share = read_array(state, "dead_share", np.zeros(len(names)))
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise FormatError(f"this is not a GradientMonitor's whole state: {error}") from None
        if difference := describe_misfit(names, self.names, changed | self._changed):
            raise FormatError(f"the state is for other layers: {difference}")

        self._changed |= changed
        if self._is_closed:
            self.names = tuple(dict.fromkeys([*self.names, *names]))
        elif changed:
            self._refresh(names)
        columns = {name: index for index, name in enumerate(names)}
        self._carry_over(saved, dead_share, [columns.get(name, -1) for name in self.names])
        self._count, self._first_step = int(state["steps"]), int(state["first_step"])
        if self._outputs.log:
            self._outputs.log.resume_after(int(saved._memory["clock"][0]), self._frequency)
        self._has_seen_next_step, self._held = False, None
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

    def _follow_trainer(self, trainer_step: Callable[[], int]) -> None:
        """Number the steps as a trainer does, which also counts those that it skips."""
        self._trainer_step, step = trainer_step, trainer_step()
        self._count = min(self._count, step)
        self._first_step = step - self._count
        if log := self._outputs.log:
            if step == 0:
                log.start_again()
            log.resume_after(-1, self._frequency)

    def _number(self, count: int) -> int:
        if self._trainer_step:  # Never backwards: in the log, that would replace earlier steps.
            self._first_step = max(self._first_step, self._trainer_step() - count)
        return self._first_step + count

    def _follow_model(self) -> None:
        if not (self._is_closed or is_looking()) and self._layers.are_stale():
            self._refresh()

    def _refresh(self, saved_names: Sequence[str] = ()) -> None:
        self._take_in(wait=True)
        layers = self._layers
        params, places, changed = layers.params, layers.places, set(self._changed)
        layers.refresh(saved_names)
        if layers.names != self.names or self._changed != changed or saved_names:
            self._outputs.set_layers(layers.names, self._changed)
        if layers.params is params:
            return
        # A history follows its parameter to a new name. A new parameter takes that of its name.
        by_name = [*range(len(params)), *[-1] * (len(layers.params) - len(params))]
        sources = list(map(places.get, map(id, layers.params), by_name))
        self.names, dead_share = layers.names, self._dead_units.share
        self._dead_units = DeadUnits(layers.model, layers.params)
        self._carry_over(self._tracker, dead_share, sources)
        self._renew_stall_hook()

    def _carry_over(self, tracker: NormTracker, dead_share: Floats, sources: list[int]) -> None:
        self._tracker = tracker._rearranged(self.names, sources)
        self._dead_units.share = np.append(dead_share, 0)[sources]

    def _renew_stall_hook(self) -> None:
        if self._stall_hook:
            self._stall_hook.remove()
            self._stall_hook = StallHook(self._layers.params, self._see_stall)

    def _count_step(self) -> bool:
        """Return whether this step is one to look at. Capturing a CUDA graph is no step."""
        if is_capturing():
            return False
        self._count += 1
        if hook := self._stall_hook:
            hook.unused_gradients = 0
            if hook.param is not None and not hook.param.requires_grad:
                self._renew_stall_hook()
        return (self._count - 1) % self._frequency == 0

    def _wants_step(self) -> bool:
        if is_looking():
            return False
        has_seen, self._has_seen_next_step = self._has_seen_next_step, False
        return not has_seen and self._count_step()

    def _see_step(self, batches: Batches) -> None:
        if sample := self._take_held(self._count - 1):
            GradientStats(self._layers).see_step(sample, batches)
        else:
            sample = self._take_sample(batches, self._count - 1)
            # A GradScaler leaves unscaling and skipping to a fused optimizer, by these attributes.
            sample.may_overflow = getattr(self._optimizer, "found_inf", None) is not None
            if isinstance(scale := getattr(self._optimizer, "grad_scale", None), Tensor):
                sample.receive(scale.double(), sample.loss_scale, slice(None))
        self._pending.append(sample)
        self._take_in(wait=False)

    def _see_stall(self) -> None:
        """Gradients that get no step are of unknown scale, so they count only if not finite."""
        if is_capturing() or any(map(is_distributed, self._layers.params)):
            return  # A collective could cross one of the backward pass's own.
        sample = self._take_sample((), self._count)
        sample.wait()
        is_nonfinite = sample.columns["nonfinite"] > 0
        if is_nonfinite.any():
            sample.is_watched &= is_nonfinite
            self._count += 1
            self._pending.append(sample)
            self._take_in(wait=True)

    def _take_sample(self, batches: Batches, count: int) -> Sample:
        self._follow_model()
        sample = Sample(self._number(count), self._layers)
        GradientStats(self._layers).collect(sample, batches)
        sample.columns["is_optimized"] = self._layers.is_optimized
        self._dead_units.look(sample)
        return sample

    def _take_in(self, *, wait: bool) -> list[Alert]:
        alerts = []
        while self._pending and (wait or self._pending[0].has_arrived()):
            alerts += self._assess(self._pending.popleft())
        return alerts

    def _assess(self, sample: Sample) -> list[Alert]:
        sample.wait()
        columns, is_watched = sample.columns, sample.is_watched
        overflowed = sample.may_overflow and (columns["nonfinite"] > 0).any()
        self._overflows = self._overflows + 1 if overflowed else 0
        if 0 < self._overflows <= MAX_ROUTINE_OVERFLOWS:
            return []

        GradientStats(self._layers).finish(sample)
        findings = [
            *self._dead_units.assess(sample, columns["zero_fraction"]),
            Finding(
                Cause.NOT_OPTIMIZED, ~columns["is_optimized"], self._tracker._fields["norm"], None
            ),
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
