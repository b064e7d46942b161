"""A sample's way from the collectors through the rules to the outputs.

Its gradients are assessed first, so that ``on_alert`` can stop a run before the update. The sample
then stays open until its step has ended, and goes to the log whole.
"""

from collections import deque
from typing import Any

import numpy as np

from gradkeel.monitor._arrays import has_any
from gradkeel.monitor._outputs import Outputs
from gradkeel.monitor._results import Alert
from gradkeel.monitor.collect.forward.losses import Losses
from gradkeel.monitor.collect.hooks import MAX_ROUTINE_OVERFLOWS
from gradkeel.monitor.collect.sample import Collector, Ending, Sample
from gradkeel.monitor.incidents.saving import IncidentKeeper
from gradkeel.monitor.rules.engine import RuleEngine
from gradkeel.optim import ObservedStep


class Pipeline:
    """The samples that are under way, in order. Only the last can be open."""

    def __init__(self, collectors: list[Collector], engine: RuleEngine, outputs: Outputs) -> None:
        self.collectors, self.engine, self.outputs = collectors, engine, outputs
        self.losses = Losses()
        self.incidents: IncidentKeeper | None = None
        self._pending: deque[Sample] = deque()
        self._overflows = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy has what the collectors remember, and none of their links to the model."""
        memories = [Collector.with_memory(collector.memory) for collector in self.collectors]
        links = {"collectors": memories, "losses": Losses(), "incidents": None}
        return vars(self) | links | {"_pending": deque()}

    @property
    def is_open(self) -> bool:
        return bool(self._pending) and self._pending[-1].ending is None

    def open(self, sample: Sample) -> None:
        self.losses.give_to(sample)
        sample.inputs = self._take_inputs()
        self._pending.append(sample)

    def drop_records(self) -> None:
        self.losses.drop()
        self._take_inputs()

    def pass_over_step(self) -> None:
        self.losses.pass_over()
        self._take_inputs()

    def look_again(self) -> bool:
        """Tell the open sample that its step is about to begin. Return whether there is one."""
        for collector in self.collectors if self.is_open else ():
            collector.see_step_begin(self._pending[-1])
        return self.is_open

    def _take_inputs(self) -> list[Any]:
        return self.incidents.inputs.take() if self.incidents else []

    def end(self, ending: Ending, step: ObservedStep | None = None) -> bool:
        """Tell the open sample what has followed it. Return whether there was one."""
        if not self.is_open:
            return False
        sample = self._pending[-1]
        sample.ending, sample.is_told = ending, step is not None
        if ending is Ending.STEP:
            self.losses.give_to(sample)
            self._take_inputs()  # L-BFGS runs the model again within its step.
        if step:
            sample.receive(step.norm, sample.totals, 0)
            sample.receive(step.factor, sample.totals, 1)
        for collector in self.collectors:
            collector.see_ending(sample, step.batches if step else ())
        return True

    def take_in(self, *, wait: bool) -> list[Alert]:
        """Assess the samples that have arrived from their devices, or wait for all of them."""
        alerts: list[Alert] = []
        while self._pending and (wait or self._pending[0].has_arrived()):
            (sample := self._pending[0]).wait()
            if sample.ending is None:
                return alerts + self._assess_open(sample)
            self._pending.popleft()
            news = self._assess_gradients(sample) + self._assess_the_rest(sample)
            self._announce(sample, news)
            alerts += news
        return alerts

    def discard(self) -> None:
        self._pending.clear()

    def _announce(self, sample: Sample, alerts: list[Alert]) -> None:
        if alerts and self.incidents:  # First, because on_alert may end the run.
            self.incidents.see(sample, alerts, all(x is sample for x in self._pending))
        self.outputs.announce(alerts)

    def _assess_open(self, sample: Sample) -> list[Alert]:
        try:
            self._announce(sample, news := self._assess_gradients(sample))
        except BaseException:
            # The run stops here, and the log must show why.
            self.end(Ending.UNKNOWN)
            self._pending.popleft().wait()
            self.outputs.alerts.extend(self._assess_the_rest(sample))
            raise
        return news

    def _assess_gradients(self, sample: Sample) -> list[Alert]:
        if sample.alerts is not None:
            return []
        sample.alerts, sample.is_dropped = [], True
        overflowed = sample.may_overflow and bool(has_any(sample.columns["nonfinite"] > 0))
        # A loss that is not finite before its scaling is no overflow that a scaler can cure.
        overflowed = overflowed and all(np.isfinite(x).all() for _, x in sample.losses)
        self._overflows = self._overflows + 1 if overflowed else 0
        if 0 < self._overflows <= MAX_ROUTINE_OVERFLOWS:
            return []
        for collector in self.collectors:
            collector.finish(sample)
        sample.alerts = self.engine.advance(sample.step, sample.timestamp, sample.columns)
        sample.is_dropped = False
        return sample.alerts

    def _assess_the_rest(self, sample: Sample) -> list[Alert]:
        if sample.is_dropped:
            return []
        for collector in self.collectors:
            collector.finish_late(sample)
        self.losses.finish_late(sample)
        engine, scalars = self.engine, sample.scalars
        news = engine.complete(sample.late_columns, scalars, sample.subjects)
        columns = engine.columns | {"health": engine.healths()}
        engine.scalars["global_health"] = float(engine.global_health(columns["health"]))
        scalars["global_health"] = engine.scalars["global_health"]
        if has_any(is_watched := sample.is_watched) < len(is_watched):
            columns |= {x: np.where(is_watched, columns[x], np.nan) for x in ("norm", "health")}
        alerts = [*(sample.alerts or ()), *news]
        self.outputs.store(sample.step, sample.timestamp, columns, scalars, alerts)
        return news
