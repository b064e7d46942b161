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
    """Send a monitor's statistics and alerts to Weights & Biases.

    Args:
        monitor: A :class:`~gradkeel.GradientMonitor` or a trainer's MonitorCallback, whose steps
            are written from now on. It may also be a :class:`~gradkeel.RunLog`, whose recorded
            steps are written immediately. In distributed training, only the first rank writes.
        run: The run that ``wandb.init()`` returned. The default is the current run. It gets values
            such as ``gradient_norm/<parameter>``, plotted against ``gradkeel/step``, and a table
            named ``gradient_alerts``. Finishing the run is up to you.
        every: Write values once in this many steps. A step with an alert is always written.
    """
    rows: list[list[Any]] = []
    prefixes: set[str] = set()

    def write(step: Step, values: dict[str, float]) -> None:
        if not (target := run or wandb.run):
            raise ValueError(
                "there is no W&B run to write to: call wandb.init() first, or pass run="
            )
        # W&B's own step counts calls of log(), or is set by the user, so we use a separate x-axis.
        for prefix in {tag.partition("/")[0] for tag in values} - prefixes:
            target.define_metric(f"{prefix}/*", step_metric=_STEP)
            prefixes.add(prefix)
        data: dict[str, Any] = values | {_STEP: step.number}
        if step.alerts and len(rows) < _MAX_TABLE_ROWS:
            rows.extend([getattr(alert, name) for name in _COLUMNS] for alert in step.alerts)
            data["gradient_alerts"] = wandb.Table(list(_COLUMNS), list(rows))
        target.log(data)

    follow(monitor, write, every)
