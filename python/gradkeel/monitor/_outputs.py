"""Where a step's results go: the log or the overview, ``logging``, and the user's callbacks."""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch.distributed as dist

from gradkeel.monitor._log_format import FIELDS, HEADER_FILE
from gradkeel.monitor._log_writer import LogWriter
from gradkeel.monitor._overview import Overview
from gradkeel.monitor._results import Alert
from gradkeel.monitor._rules import has_any
from gradkeel.monitor._run_log import RunLog
from gradkeel.stats._windows import Floats

MAX_KEPT_ALERTS = 1000
_LARGEST = float(np.finfo(np.float32).max)

Listener = Callable[[int, float, Mapping[str, Floats], list[Alert]], None]

logger = logging.getLogger("gradkeel.monitor")


class Outputs:
    """All ranks keep alerts and call ``on_alert``. Only the first writes anything."""

    def __init__(
        self,
        names: tuple[str, ...],
        log_dir: Path | None,
        on_alert: Callable[[Alert], object] | None,
        is_real_time: bool,
    ) -> None:
        self.is_writer = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
        self._names, self._log_dir = names, log_dir
        self._on_alert, self._is_real_time = on_alert, is_real_time
        self._log = LogWriter(log_dir, names) if log_dir and self.is_writer else None
        self._overview = Overview(names) if self.is_writer and not log_dir else None
        self.alerts: deque[Alert] = deque(maxlen=MAX_KEPT_ALERTS)
        self.listeners: list[Listener] = []

    @property
    def last_logged_step(self) -> int:
        return self._log.last_step if self._log else -1

    def add(
        self, step: int, timestamp: float, fields: Mapping[str, Floats], alerts: list[Alert]
    ) -> None:
        self.alerts.extend(alerts)
        if self.is_writer:
            self._store(step, timestamp, fields, alerts)
            for listener in self.listeners:
                listener(step, timestamp, fields, alerts)
        if not self._is_real_time:
            return
        for alert in alerts if self.is_writer else ():
            level = logging.ERROR if alert.severity == "critical" else logging.WARNING
            logger.log(level, "%s. %s", alert, alert.advice)
        # Last, because it may raise to stop the run.
        for alert in alerts:
            if self._on_alert:
                self._on_alert(alert)

    def restart_overview(self) -> None:
        if self._overview:
            self._overview = Overview(self._names)

    def overview(self) -> Overview:
        if self._log_dir and (self._log_dir / HEADER_FILE).exists():
            return Overview.of(RunLog(self._log_dir))
        overview = self._overview or Overview(self._names)
        overview.alerts = list(self.alerts)
        if len(self.alerts) == MAX_KEPT_ALERTS:
            overview.notes = [
                f"Without a log_dir, only the last {MAX_KEPT_ALERTS:,} alerts are kept."
            ]
        return overview

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _store(
        self, step: int, timestamp: float, fields: Mapping[str, Floats], alerts: list[Alert]
    ) -> None:
        wide = np.array([fields[name] for name in FIELDS])
        if has_any(np.abs(wide) > _LARGEST):  # A finite value stays finite.
            wide = np.where(np.isinf(wide), wide, wide.clip(-_LARGEST, _LARGEST))
        with np.errstate(under="ignore"):
            values = wide.astype(np.float32)
        if self._log:
            self._log.append(step, timestamp, values, alerts)
        if self._overview:
            self._overview.add(step, values)
