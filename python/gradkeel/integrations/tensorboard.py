"""The gradient monitor's statistics and alerts in TensorBoard."""

import math
import textwrap

from gradkeel._arguments import check_count
from gradkeel._errors import needing_extra
from gradkeel.monitor import (
    MODULE_STATISTICS,
    TENSORBOARD_TAGS,
    Alert,
    Columns,
    GradientMonitor,
    watcher_of,
)

with needing_extra("tensorboard"):
    from torch.utils.tensorboard import SummaryWriter

__all__ = ["write_to_tensorboard"]


def write_to_tensorboard(monitor: GradientMonitor, writer: SummaryWriter, every: int = 10) -> None:
    """From now on, send the monitor's statistics and alerts to a writer, which stays the caller's.

    Args:
        monitor: Of several ranks, only the first writes.
        writer: It gets scalars such as ``gradient_norm/<layer>``, and alerts as text.
        every: Scalars are slow to write, so one step in this many is, and each that alerts.
    """
    check_count("every", every, 1)
    seen = 0

    def write(
        step: int, time: float, columns: Columns, scalars: dict[str, float], alerts: list[Alert]
    ) -> None:
        nonlocal seen
        if seen % every == 0 or alerts:
            for column, tag in TENSORBOARD_TAGS.items():
                values = zip(
                    monitor.names, columns[column].tolist(), columns["health"], strict=True
                )
                for name, value, health in values:
                    if not math.isnan(health if column == "norm" else value):
                        writer.add_scalar(f"{tag}/{name}", value, step, time)
        # A module's come at every few steps, which need not be the steps that are written.
        for name, value in scalars.items():
            if seen % every == 0 or alerts or name.startswith(MODULE_STATISTICS):
                writer.add_scalar(name if "/" in name else f"monitor/{name}", value, step, time)
        seen += 1
        if alerts:
            # Indented, so that Markdown leaves the names as they are.
            text = "\n".join(f"{alert}\n{alert.advice}" for alert in alerts)
            writer.add_text("gradient_alerts", textwrap.indent(text, "    "), step, time)

    watcher_of(monitor).outputs.listeners.append(write)
