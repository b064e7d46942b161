"""When to look at the gradients, and a sample's way from the collectors to the outputs."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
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
from gradkeel.monitor._arrays import Floats, has_any
from gradkeel.monitor._names import describe_misfit, match_names
from gradkeel.monitor._outputs import Outputs
from gradkeel.monitor._results import Alert, read_alert, rename_layers
from gradkeel.monitor._state import load_arrays, load_engine, save_arrays, save_engine, upgraded
from gradkeel.monitor.collect.hooks import MAX_ROUTINE_OVERFLOWS, StallHook, StepHook
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.registry import make_collectors
from gradkeel.monitor.collect.sample import Batches, Sample
from gradkeel.monitor.rules.engine import RuleEngine
from gradkeel.optim import has_stepped_in_backward


class Watcher:
    """What works behind a GradientMonitor. The trainers' callbacks tell it when to look."""

    def __init__(
        self,
        layers: Layers,
        engine: RuleEngine,
        outputs: Outputs,
        scaler: GradScaler | None,
        frequency: int,
    ) -> None:
        self.optimizer, self.engine, self.outputs = layers.optimizer, engine, outputs
        self._layers, self._changed = layers, layers.changed
        self._collectors = make_collectors(layers)
        self._scaler, self._frequency = scaler, frequency
        # Steps are counted from the same 0 on all ranks, and numbered from where the log ends.
        self._count, self._first_step = 0, outputs.log.last_step + 1 if outputs.log else 0
        self._trainer_step: Callable[[], int] | None = None
        self._pending: deque[Sample] = deque()
        self._held: Sample | None = None
        self._overflows = 0
        self._has_seen_next_step = self._is_closed = False
        self._step_hook = self._stall_hook = None
        if self.optimizer is not None:
            self._step_hook = StepHook(
                self.optimizer, self._wants_step, self._see_step, self._see_gradient
            )
            self._stall_hook = StallHook(layers.params, self._see_stall)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is closed: it has the results and the state, but no model or log."""
        self.take_in(wait=True)
        links = "optimizer", "_layers", "_scaler", "_step_hook", "_stall_hook", "_trainer_step"
        copies = {"outputs": copy.copy(self.outputs), "_pending": deque(), "_held": None}
        return vars(self) | dict.fromkeys(links) | copies | {"_is_closed": True}

    def close(self) -> None:
        self._is_closed = True
        for hook in (self._step_hook, self._stall_hook):
            if hook:
                hook.remove()
        try:
            self.take_in(wait=True)
        finally:
            self._pending.clear()
            self.outputs.close()

    # Looking when told to.

    def update(self) -> list[Alert]:
        if self._is_closed:
            raise UnusableError("the monitor is closed")
        self.drop_held()
        return self.commit()

    def hold(self) -> None:
        """Read the gradients before a trainer changes them. The step to come gets this sample."""
        if not (is_dry_run() or self._is_left_to_step()):
            self._held = self._look_ahead()

    def drop_held(self) -> None:
        self._held = None

    def commit(self) -> list[Alert]:
        """Count a step now, in place of the optimizer's next one."""
        if is_dry_run() or self._is_left_to_step():
            return []
        sample = self._take_held(self._count) or self._look_ahead()
        self._has_seen_next_step = True
        if self._count_step() and sample:
            self._pending.append(sample)
        return self.take_in(wait=False) if sample else []

    def end_step(self) -> None:
        """Count a held sample whose step a GradScaler has skipped."""
        if self._held:
            self.commit()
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

    def _wants_step(self) -> bool:
        if is_dry_run():
            return False
        has_seen, self._has_seen_next_step = self._has_seen_next_step, False
        return not has_seen and self._count_step()

    def _see_gradient(self, param: Tensor) -> None:
        self._held = None  # It is from an earlier micro-batch.
        if (layer := self._layers.places.get(id(param))) is not None:
            for collector in self._collectors:
                collector.see_gradient(layer, param)

    def _see_step(self, batches: Batches) -> None:
        if sample := self._take_held(self._count - 1):
            for collector in self._collectors:
                collector.see_step(sample, batches)
        else:
            sample = self._collect(batches, self._count - 1)
            if self.optimizer and (partitioning := partitioning_of(self.optimizer)):
                sample.note_clipping(partitioning.clip_factor())
            else:
                sample.note_scaling(*scaling_left_to(self.optimizer))
        self._pending.append(sample)
        self.take_in(wait=False)

    def _see_stall(self) -> None:
        """Gradients that get no step are of unknown scale, so they count only if not finite."""
        if is_capturing() or any(map(is_distributed, self._layers.params)):
            return  # A collective could cross one of the backward pass's own.
        if self._is_left_to_step():
            return
        sample = self._collect((), self._count)
        sample.wait()
        if has_any(is_nonfinite := sample.columns["nonfinite"] > 0):
            sample.is_watched &= is_nonfinite
            self._count += 1
            self._pending.append(sample)
            self.take_in(wait=True)

    def _count_step(self) -> bool:
        """Return whether this step is one to look at. Capturing a CUDA graph is no step."""
        if is_capturing():
            return False
        self._count += 1
        if self._stall_hook:
            self._stall_hook.see_step(self._layers.params)
        return (self._count - 1) % self._frequency == 0

    def _number(self, count: int) -> int:
        if self._trainer_step:  # Never backwards: in the log, that would replace earlier steps.
            self._first_step = max(self._first_step, self._trainer_step() - count)
        return self._first_step + count

    # From the collectors through the rules to the outputs.

    def _collect(self, batches: Batches, count: int) -> Sample:
        self._follow_model()
        sample = Sample(self._number(count), self._layers)
        for collector in self._collectors:
            collector.collect(sample, batches)
        return sample

    def take_in(self, *, wait: bool) -> list[Alert]:
        """Assess the samples that have arrived from their devices, or wait for all of them."""
        alerts = []
        while self._pending and (wait or self._pending[0].has_arrived()):
            alerts += self._assess(self._pending.popleft())
        return alerts

    def _assess(self, sample: Sample) -> list[Alert]:
        sample.wait()
        overflowed = sample.may_overflow and has_any(sample.columns["nonfinite"] > 0)
        self._overflows = self._overflows + 1 if overflowed else 0
        if 0 < self._overflows <= MAX_ROUTINE_OVERFLOWS:
            return []
        for collector in self._collectors:
            collector.finish(sample)
        alerts = self.engine.advance(sample.step, sample.timestamp, sample.columns)
        columns = self.engine.columns | {"health": self.engine.healths()}
        if has_any(is_watched := sample.is_watched) < len(is_watched):
            columns |= {x: np.where(is_watched, columns[x], np.nan) for x in ("norm", "health")}
        self.outputs.add(sample.step, sample.timestamp, columns, alerts)
        return alerts

    # Following the model, and saved states.

    def _follow_model(self) -> None:
        if not (self._is_closed or is_dry_run()) and self._layers.are_stale():
            self._refresh()

    def _refresh(self, saved_names: Sequence[str] = ()) -> None:
        self.take_in(wait=True)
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
        memory, self._collectors = self._memory(), make_collectors(layers)
        self._carry_over(self.engine, memory, layers.names, sources)
        if self._stall_hook:
            self._stall_hook.attach(layers.params)

    def _memory(self) -> dict[str, Floats]:
        return {key: x for collector in self._collectors for key, x in collector.memory.items()}

    def _carry_over(
        self,
        engine: RuleEngine,
        memory: dict[str, Floats],
        names: tuple[str, ...],
        sources: list[int],
    ) -> None:
        """Give each layer the state of the one at its place in ``sources``, or none for -1."""
        self.engine = engine.rearranged(names, sources)
        for collector in self._collectors:
            collector.memory = {key: np.append(memory[key], 0)[sources] for key in collector.memory}

    def state_dict(self) -> dict[str, Any]:
        self._follow_model()  # The checkpoint will be loaded into the model as it is now.
        self.take_in(wait=True)
        return {
            **({"changed": sorted(self._changed)} if self._changed else {}),
            "alerts": [alert.to_dict() for alert in self.outputs.alerts],
            "steps": self._count,
            "first_step": self._first_step,
            **save_arrays(self._memory()),
            **save_engine(self.engine),
        }

    def load_state_dict(self, given: Mapping[str, Any]) -> None:
        self.take_in(wait=True)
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
            raise FormatError(f"this is not a GradientMonitor's whole state: {error}") from None
        if difference := describe_misfit(saved, self.engine.names, changed | self._changed):
            raise FormatError(f"the state is for other layers: {difference}")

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
        self.outputs.resume_after(engine.step, self._frequency, alerts)
