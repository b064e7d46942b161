"""The gradient monitor's statistics and alerts in Weights & Biases."""

from typing import Any

from gradkeel._errors import needing_extra
from gradkeel.integrations._following import follow
from gradkeel.monitor import Step

with needing_extra("wandb"):
    import wandb

__all__ = ["write_to_wandb"]

_STEP = "gradkeel/step"
_COLUMNS = "step", "severity", "kind", "layer", "message", "advice"
_MAX_TABLE_ROWS = 1000


def write_to_wandb(monitor: Any, run: "wandb.Run | None" = None, every: int = 10) -> None:
    """From now on, send the monitor's statistics and alerts to a run, which stays the caller's.

    Args:
        monitor: Or a trainer's MonitorCallback, or a RunLog, which is written at once. Of several
            ranks, only the first writes.
        run: From ``wandb.init()``; by default the current one. It gets values such as
            ``gradient_norm/<layer>`` against ``gradkeel/step``, and the table ``gradient_alerts``.
        every: One step in this many is written, and each that alerts.
    """
    rows: list[list[Any]] = []
    prefixes: set[str] = set()

    def write(step: Step, values: dict[str, float]) -> None:
        if not (target := run or wandb.run):
            raise ValueError("there is no run to write to: call wandb.init() first, or pass run=")
        # W&B's own step counts calls of log(), or is the caller's, so ours has its own axis.
        for prefix in {tag.partition("/")[0] for tag in values} - prefixes:
            target.define_metric(f"{prefix}/*", step_metric=_STEP)
            prefixes.add(prefix)
        data: dict[str, Any] = values | {_STEP: step.number}
        if step.alerts and len(rows) < _MAX_TABLE_ROWS:
            rows.extend([getattr(alert, name) for name in _COLUMNS] for alert in step.alerts)
            data["gradient_alerts"] = wandb.Table(list(_COLUMNS), list(rows))
        target.log(data)

    follow(monitor, write, every)
