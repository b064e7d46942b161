"""Decides when to read a run's gradients, and tracks model changes and loaded state dicts."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradkeel._arguments import check_count
from gradkeel._backends import is_capturing
from gradkeel._compat.deepspeed import partitioning_of
from gradkeel._compat.optimizers import scale_in_gradients, scaling_left_to
from gradkeel._distributed import is_distributed
from gradkeel._dry_run import is_dry_run
from gradkeel._errors import FormatError, UnusableError
from gradkeel._tracing import RandomState
from gradkeel.monitor._arrays import Floats, has_any
from gradkeel.monitor._names import describe_misfit, match_names
from gradkeel.monitor._outputs import Outputs
from gradkeel.monitor._pipeline import Pipeline
from gradkeel.monitor._results import Alert, read_alert, rename_layers
from gradkeel.monitor._state import load_arrays, load_engine, save_arrays, save_engine, upgraded
from gradkeel.monitor.collect.forward.losses import LossLike
from gradkeel.monitor.collect.hooks import StallHook, StepHook
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.registry import make_collectors
from gradkeel.monitor.collect.sample import Batches, Ending, Sample
from gradkeel.monitor.incidents.saving import IncidentKeeper
from gradkeel.monitor.rules.engine import RuleEngine
from gradkeel.optim import ObservedStep, has_stepped_in_backward


def _in_hook(method: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(watcher: "Watcher", *args: Any) -> Any:
        try:
            return not watcher._is_closed and method(watcher, *args)
        except Exception as error:
            if watcher.on_error is None:
                raise
            watcher.on_error(error)
            return False

    return guarded


class Watcher:
    """The implementation of GradientMonitor. The trainers' callbacks also call it directly.

    A "look" is one read of the gradients, which produces a Sample.

    Attributes:
        max_norm: The norm that a trainer will clip the gradients to after the look, if it clips.
        on_error: If set, an exception in a step's hooks is passed to it, and the step continues.
    """

    def __init__(
        self,
        layers: Layers,
        engine: RuleEngine,
        outputs: Outputs,
        scaler: GradScaler | None,
        frequency: int,
        activations: bool,
        incidents: IncidentKeeper | None,
    ) -> None:
        self.optimizer, self.outputs = layers.optimizer, outputs
        self.max_norm: float | None = None
        self.on_error: Callable[[Exception], None] | None = None
        self._layers, self._changed = layers, layers.changed
        self._make_collectors = partial(
            make_collectors, frequency=frequency, activations=activations
        )
        self._pipeline = Pipeline(self._make_collectors(layers), engine, outputs)
        self._pipeline.incidents = incidents
        self._scaler, self._frequency = scaler, frequency
        # Steps are counted from the same 0 on all ranks, and numbered from where the log ends.
        self._count, self._first_step = 0, outputs.log.last_step + 1 if outputs.log else 0
        self._trainer_step: Callable[[], int] | None = None
        self._held: Sample | None = None
        self._has_seen_next_step = self._is_closed = False
        self._step_hook = self._stall_hook = None
        if self.optimizer is not None:
            self._step_hook = StepHook(
                self.optimizer,
                self._wants_step,
                self._see_gradients,
                self._see_gradient,
                self._see_step,
            )
            self._stall_hook = StallHook(layers.params, self._see_stall)

    @property
    def engine(self) -> RuleEngine:
        return self._pipeline.engine

    @property
    def incidents(self) -> IncidentKeeper | None:
        return self._pipeline.incidents

    def __getstate__(self) -> dict[str, Any]:
        """A copy is closed: it has the results and the state, but no model or log."""
        self.flush()
        links = "optimizer", "_layers", "_scaler", "_step_hook", "_stall_hook", "_trainer_step"
        pipeline = copy.copy(self._pipeline)
        pipeline.outputs = copy.copy(self.outputs)
        copies = {
            "outputs": pipeline.outputs,
            "_pipeline": pipeline,
            "_held": None,
            "on_error": None,
        }
        return vars(self) | dict.fromkeys(links) | copies | {"_is_closed": True}

    def close(self) -> None:
        self._is_closed = True
        for hook in (self._step_hook, self._stall_hook):
            if hook:
                hook.remove()
        try:
            self.flush()
        finally:
            self._pipeline.discard()
            for collector in self._pipeline.collectors:
                collector.close()
            if incidents := self._pipeline.incidents:
                incidents.inputs.close()
            self.outputs.close()

    def take_in(self, *, wait: bool) -> list[Alert]:
        return self._pipeline.take_in(wait=wait)

    def flush(self) -> None:
        """Synchronize and process all pending samples, even one whose step has not run yet."""
        self._end(Ending.UNKNOWN)
        self.take_in(wait=True)

    def record(
        self, loss: LossLike | None, batch: Any = None, start: RandomState | None = None
    ) -> None:
        """Record a loss or a batch. ``start`` is the random state from when the batch began."""
        if self._is_closed:
            raise UnusableError("the monitor is closed: create a new GradientMonitor")
        if is_dry_run() or is_capturing():
            return
        if loss is not None:
            self._pipeline.losses.record(loss)
        if batch is not None and (incidents := self._pipeline.incidents) and not incidents.is_full:
            incidents.inputs.record(batch, start)

    # Looking when told to.

    def update(self) -> list[Alert]:
        if self._is_closed:
            raise UnusableError("the monitor is closed: create a new GradientMonitor")
        self.drop_held()
        return self.commit()

    def hold(self) -> None:
        """Read the gradients before a trainer changes them, and keep the sample for the step."""
        if not (is_dry_run() or self._is_left_to_step()):
            self._held = self._look_ahead()

    def holds_bad_gradients(self) -> bool:
        """Whether the held sample has NaN or inf that cannot be a GradScaler's overflow."""
        if not (self._held and self._held.has_arrived()) or self._held.may_overflow:
            return False
        self._held.wait()
        return bool(has_any(self._held.columns["nonfinite"] > 0))

    def abandon_step(self, cause: str, batch: Any, start: RandomState | None) -> str | None:
        """Save the batch of a step that raised. Return a message about it, if it had begun."""
        self.record(None, batch, start)
        self.flush()
        incidents = self.incidents
        return incidents.see_crash(self._number(self._count), cause) if incidents else None

    def drop_held(self) -> None:
        self._held = None

    def commit(self) -> list[Alert]:
        """Count a step now, in place of the optimizer's next one."""
        if is_dry_run() or self._is_left_to_step():
            return []
        sample = self._take_held(self._count) or self._look_ahead()
        self._has_seen_next_step = True
        if self._count_step() and sample:
            self._pipeline.open(sample)
            if self.optimizer is None:
                self._end(Ending.UNKNOWN)
        return self.take_in(wait=False)

    def end_step(self) -> None:
        """Count a held sample, and end an open one, whose step a GradScaler has skipped."""
        if self._held:
            self.commit()
        if self._pipeline.is_open:
            self._end(Ending.NEXT_LOOK)
            self.take_in(wait=False)
        self._has_seen_next_step = False

    def follow_trainer(self, trainer_step: Callable[[], int]) -> None:
        """Number the steps as a trainer does, which also counts those that it skips."""
        self._trainer_step, step = trainer_step, trainer_step()
        self._count = min(self._count, step)
        self._first_step = step - self._count
        if log := self.outputs.log:
            if step == 0:
                log.start_again()
            log.resume_after(-1, self._frequency)

    def _is_left_to_step(self) -> bool:
        """Whether ``.grad`` does not have the gradients, so that only the step can show them."""
        optimizer = self.optimizer
        if optimizer is None:
            return False
        return has_stepped_in_backward(optimizer) or partitioning_of(optimizer) is not None

    def _look_ahead(self) -> Sample | None:
        """Read the gradients for the next step, if it is one to look at, without counting it."""
        if is_capturing() or self._count % self._frequency:
            return None
        sample = self._collect((), self._count)
        sample.max_norm = self.max_norm
        if self._scaler is not None and self._scaler.is_enabled():
            sample.note_scaling(True, scale_in_gradients(self._scaler, self.optimizer))
        return sample

    def _take_held(self, count: int) -> Sample | None:
        sample, self._held = self._held, None
        if sample is None or sample.params is not self._layers.params:
            return None
        sample.step = self._number(count)
        return sample

    # Looking when a hook calls.

    @_in_hook
    def _wants_step(self) -> bool:
        if is_dry_run():
            return False
        has_seen, self._has_seen_next_step = self._has_seen_next_step, False
        if has_seen:
            return self._pipeline.look_again()
        is_wanted, incidents = self._count_step(), self._pipeline.incidents
        # BGEAdam reports its gradients after the update, too late to save an incident's weights.
        if (
            is_wanted
            and incidents
            and not self._is_left_to_step()
            and incidents.could_save_weights()
        ):
            self._see_gradients(())
        return is_wanted

    @_in_hook
    def _see_gradient(self, param: Tensor) -> None:
        self._held = None  # It is from an earlier micro-batch.
        if (layer := self._layers.places.get(id(param))) is not None:
            for collector in self._pipeline.collectors:
                collector.see_gradient(layer, param)

    @_in_hook
    def _see_gradients(self, batches: Batches) -> None:
        self._open(batches, is_after_update=False)
        self.take_in(wait=False)

    @_in_hook
    def _see_step(self, step: ObservedStep | None) -> None:
        if step:
            self._open(step.batches, is_after_update=True)
        self._end(Ending.STEP, step)
        self.take_in(wait=False)

    def _open(self, batches: Batches, is_after_update: bool) -> None:
        """Open a sample for the step that has just been counted, unless ``update`` has."""
        if self._pipeline.is_open:
            return
        if not (sample := self._take_held(self._count - 1)):
            sample = self._collect(batches, self._count - 1, is_after_update)
            if self.optimizer and (partitioning := partitioning_of(self.optimizer)):
                sample.note_clipping(partitioning.clip_factor())
            else:
                sample.note_scaling(*scaling_left_to(self.optimizer))
        self._pipeline.open(sample)

    def _end(self, ending: Ending, step: ObservedStep | None = None) -> None:
        # By the next look, the passes that the collectors would prepare for have run.
        if self._pipeline.end(ending, step) and ending is not Ending.NEXT_LOOK:
            self._prepare()

    def _prepare(self) -> None:
        for collector in self._pipeline.collectors:
            collector.prepare(will_look=self._count % self._frequency == 0)

    @_in_hook
    def _see_stall(self) -> None:
        """Check gradients on which step() has not been called for many backward passes.

        Their loss scale is unknown, so only NaN and inf are reported. If very many passes go by
        without a step, that is reported too.
        """
        if is_capturing() or any(map(is_distributed, self._layers.params)):
            return  # A collective could cross one of the backward pass's own.
        if self._is_left_to_step():
            return
        sample = self._collect((), self._count)
        sample.wait()
        if has_any(is_nonfinite := sample.columns["nonfinite"] > 0):
            sample.is_watched &= is_nonfinite
        elif self._stall_hook and (passes := self._stall_hook.overdue_passes()):
            sample.late_columns["unused_gradients"] = np.full(len(sample.params), float(passes))
        else:
            return
        self._count += 1
        self._pipeline.open(sample)
        self.flush()

    def _count_step(self) -> bool:
        """Return whether this step is one to look at. Capturing a CUDA graph is no step."""
        if is_capturing():
            return False
        self._end(Ending.NEXT_LOOK)
        self._count += 1
        if self._stall_hook:
            self._stall_hook.see_step(self._layers.params)
        if (self._count - 1) % self._frequency:
            self._pipeline.pass_over_step()
            self._prepare()
            return False
        for collector in self._pipeline.collectors:
            collector.see_weights()
        return True

    def _number(self, count: int) -> int:
        if self._trainer_step:  # Never backwards: in the log, that would replace earlier steps.
            self._first_step = max(self._first_step, self._trainer_step() - count)
        return self._first_step + count

    def _collect(self, batches: Batches, count: int, is_after_update: bool = False) -> Sample:
        self._end(Ending.NEXT_LOOK)
        self._follow_model()
        sample = Sample(self._number(count), self._layers, is_after_update)
        for collector in self._pipeline.collectors:
            collector.collect(sample, batches)
        return sample

    # Following the model, and saved states.

    def _follow_model(self) -> None:
        if not (self._is_closed or is_dry_run()) and self._layers.are_stale():
            self._refresh()

    def _refresh(self, saved_names: Sequence[str] = ()) -> None:
        self.flush()
        layers = self._layers
        params, places, changed = layers.params, layers.places, set(self._changed)
        layers.refresh(saved_names)
        if layers.names != self.engine.names or self._changed != changed or saved_names:
            self.outputs.set_layers(layers.names, self._changed)
        if layers.params is params:
            return
        # A history follows its parameter to a new name. A new parameter takes that of its name.
        sources = [
            places.get(id(param), index if index < len(params) else -1)
            for index, param in enumerate(layers.params)
        ]
        memory, pipeline = self._memory(), self._pipeline
        for collector in pipeline.collectors:
            collector.close()
        pipeline.collectors = self._make_collectors(layers)
        self._carry_over(self.engine, memory, layers.names, sources)
        if self._stall_hook:
            self._stall_hook.attach(layers.params)

    def _memory(self) -> dict[str, Floats]:
        return {key: x for each in self._pipeline.collectors for key, x in each.memory.items()}

    def _carry_over(
        self,
        engine: RuleEngine,
        memory: dict[str, Floats],
        names: tuple[str, ...],
        sources: list[int],
    ) -> None:
        """Give each layer the state of the one at its place in ``sources``, or none for -1."""
        self._pipeline.engine = engine.rearranged(names, sources)
        for collector in self._pipeline.collectors:
            collector.memory = {key: np.append(memory[key], 0)[sources] for key in collector.memory}

    def state_dict(self) -> dict[str, Any]:
        self._follow_model()  # The checkpoint will be loaded into the model as it is now.
        self.flush()
        memory = self._memory()
        return {
            **({"changed": sorted(self._changed)} if self._changed else {}),
            "alerts": [alert.to_dict() for alert in self.outputs.alerts],
            "steps": self._count,
            "first_step": self._first_step,
            **save_arrays(memory, dict.fromkeys(memory, np.zeros(len(self.engine.names)))),
            **save_engine(self.engine),
        }

    def load_state_dict(self, given: Mapping[str, Any]) -> None:
        self.flush()
        self._follow_model()
        state = upgraded(given)
        saved = tuple(match_names(state["names"], self.engine.names))
        engine = load_engine(state, saved, self.engine.settings)
        try:
            spelling = dict(zip(state["names"], saved, strict=True))
            alerts = [rename_layers(read_alert(x, spelling), spelling) for x in state["alerts"]]
            changed = {spelling[name] for name in state.get("changed", ())}
            for key in ("steps", "first_step"):
                check_count(key, state[key], 0, 2**53)
            memory = load_arrays(state, dict.fromkeys(self._memory(), np.zeros(len(saved))))
        except (ValueError, TypeError, LookupError) as error:
            raise FormatError(
                f"this is not a complete GradientMonitor state dict: {error}"
            ) from None
        if difference := describe_misfit(saved, self.engine.names, changed | self._changed):
            raise FormatError(f"the state dict is for other parameters: {difference}")

        self._changed |= changed
        if changed and not self._is_closed:
            self._refresh(saved)
        names = self.engine.names
        if self._is_closed:
            names = tuple(dict.fromkeys([*names, *saved]))
        places = {name: index for index, name in enumerate(saved)}
        self._carry_over(engine, memory, names, [places.get(name, -1) for name in names])
        self._count, self._first_step = int(state["steps"]), int(state["first_step"])
        self._has_seen_next_step, self._held = False, None
        self._pipeline.drop_records()
        self.outputs.resume_after(engine.step, self._frequency, alerts)
