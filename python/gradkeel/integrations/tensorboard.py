"""The gradient monitor's statistics and alerts in TensorBoard."""

import textwrap
from typing import Any

from gradkeel._errors import needing_extra
from gradkeel.integrations._following import alerts_in_words, follow
from gradkeel.monitor import Step

with needing_extra("tensorboard"):
    from torch.utils.tensorboard import SummaryWriter as SummaryWriter

__all__ = ["write_to_tensorboard"]


def write_to_tensorboard(monitor: Any, writer: SummaryWriter, every: int = 10) -> None:
    """From now on, send the monitor's statistics and alerts to a writer, which stays the caller's.

    Args:
        monitor: Or a trainer's MonitorCallback, or a RunLog, which is written at once. Of several
            ranks, only the first writes.
        writer: It gets scalars such as ``gradient_norm/<layer>``, and alerts as text.
        every: Scalars are slow to write, so one step in this many is, and each that alerts.
    """

    def write(step: Step, values: dict[str, float]) -> None:
        for tag, value in values.items():
            writer.add_scalar(tag, value, step.number, step.time)
        if step.alerts:
            # Indented, so that Markdown leaves the names as they are.
            text = textwrap.indent(alerts_in_words(step.alerts), "    ")
            writer.add_text("gradient_alerts", text, step.number, step.time)

    follow(monitor, write, every)
