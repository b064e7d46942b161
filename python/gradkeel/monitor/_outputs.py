"""Where a step's results go: the log or the overview, ``logging``, and the user's callbacks."""

import logging
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from gradkeel.monitor._arrays import Columns, has_any
from gradkeel.monitor._names import match_names
from gradkeel.monitor._results import FIELDS, Alert, Step, rename_layers
from gradkeel.monitor.log.format import HEADER_FILE
from gradkeel.monitor.log.reader import RunLog, summarize_log
from gradkeel.monitor.log.writer import LogWriter
from gradkeel.monitor.summary.overview import Overview
from gradkeel.monitor.summary.page import RunSummary

_MAX_KEPT_ALERTS = 1000
# Fewer than a log gets for its report, since these stay in the training process.
_BINS_IN_MEMORY = 2048
_LARGEST = float(np.finfo(np.float32).max)

Listener = Callable[[Step], None]

logger = logging.getLogger("gradkeel.monitor")


class Outputs:
    """All ranks keep alerts and call ``on_alert``. Only the first writes anything.

    The stages of a pipeline have other layers, so there the first of each writes, by itself.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        log_dir: Path | None,
        on_alert: Callable[[Alert], object] | None,
        is_real_time: bool,
        stages: "dist.ProcessGroup | None",
    ) -> None:
        self.is_writer = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
        self._stage = ""
        if stages and not self.is_writer and 0 in dist.get_process_group_ranks(stages):
            self.is_writer, self._stage = True, f"stage-{dist.get_rank(stages)}"
            log_dir = log_dir and log_dir / self._stage
        self._names, self.log_dir = names, log_dir
        self.uses_logging = self.is_writer
        self._on_alert, self._is_real_time = on_alert, is_real_time
        self.log = LogWriter(log_dir, names) if log_dir and self.is_writer else None
        self._overview = (
            Overview(names, _BINS_IN_MEMORY) if self.is_writer and not log_dir else None
        )
        self.alerts: deque[Alert] = deque(maxlen=_MAX_KEPT_ALERTS)
        self.listeners: list[Listener] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy writes nothing and calls nobody. It can still read the log for a report."""
        return vars(self) | {"log": None, "listeners": [], "_on_alert": None}

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(map(str, self.log.gaps)) if self.log else ()

    def set_layers(self, names: tuple[str, ...], changed: Collection[str]) -> None:
        if self.log:
            self.log.set_layers(names, frozenset(changed))
        if self._overview and names != self._names:
            self._overview.add_layers(names)
        self._names = names

    def store(
        self,
        step: int,
        timestamp: float,
        columns: Columns,
        scalars: dict[str, float],
        alerts: list[Alert],
    ) -> None:
        """Take a whole step, with all its alerts."""
        if not self.is_writer:
            return
        values = _in_float32(columns)
        if self.log:
            self.log.append(step, timestamp, values, scalars, alerts)
        if self._overview:
            self._overview.add(step, values, scalars)
        for listener in self.listeners:
            listener(Step(step, timestamp, self._names, columns, scalars, alerts))

    def announce(self, alerts: list[Alert]) -> None:
        """Keep and tell new alerts. ``on_alert`` may raise, to stop the run."""
        self.alerts.extend(alerts)
        if not self._is_real_time:
            return
        for alert in alerts if self.uses_logging else ():
            level = logging.ERROR if alert.severity == "critical" else logging.WARNING
            logger.log(level, "%s. %s", alert, alert.advice)
        for alert in alerts:
            if self._on_alert:
                self._on_alert(alert)

    def resume_after(self, step: int, frequency: int, alerts: list[Alert]) -> None:
        """Carry on from a saved state, which had these alerts."""
        if self.log:
            self.log.resume_after(step, frequency)
        if self._overview:
            self._overview = Overview(self._names, _BINS_IN_MEMORY)
        self.alerts = deque(alerts, _MAX_KEPT_ALERTS)

    def save_report(self, path: Path) -> None:
        if self.is_writer:
            own = path.with_stem(f"{path.stem}-{self._stage}") if self._stage else path
            self.summary().save_report(own)

    def summary(self) -> RunSummary:
        if self.log_dir and (self.log_dir / HEADER_FILE).exists():
            run = summarize_log(RunLog(self.log_dir))
            if self.log and self.log.held_alerts:
                # The log may spell its layers otherwise, or may not have had room for new ones.
                spelled = match_names(self._names, run.overview.names)
                run.overview.add_layers(tuple(dict.fromkeys([*run.overview.names, *spelled])))
                spelling = dict(zip(self._names, spelled, strict=True))
                run.alerts += [rename_layers(alert, spelling) for _, alert in self.log.held_alerts]
        else:
            run = RunSummary(
                self._overview or Overview(self._names, _BINS_IN_MEMORY), list(self.alerts), []
            )
            if len(self.alerts) == _MAX_KEPT_ALERTS:
                run.notes = [
                    f"Without a log_dir, only the last {_MAX_KEPT_ALERTS:,} alerts are kept."
                ]
        if self.log and self.log.unsaved_gap:
            run.notes = list(dict.fromkeys([*run.notes, str(self.log.unsaved_gap)]))
            run.is_complete = False
        return run

    def close(self) -> None:
        if self.log:
            self.log.close()


def _in_float32(columns: Columns) -> NDArray[np.float32]:
    wide = np.array([columns[name] for name in FIELDS])
    with np.errstate(all="ignore"):
        values = wide.astype(np.float32)
    if has_any(is_infinite := np.isinf(values)):  # A finite value stays finite.
        np.copyto(values, np.copysign(_LARGEST, values), where=is_infinite & np.isfinite(wide))
    return values
