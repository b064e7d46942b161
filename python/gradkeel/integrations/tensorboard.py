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
    """Send a monitor's statistics and alerts to TensorBoard.

    Args:
        monitor: A :class:`~gradkeel.GradientMonitor` or a trainer's MonitorCallback, whose steps
            are written from now on. It may also be a :class:`~gradkeel.RunLog`, whose recorded
            steps are written immediately. In distributed training, only the first rank writes.
        writer: The SummaryWriter to write to. It gets scalars such as
            ``gradient_norm/<parameter>``, and the alerts as text. Closing it is up to you.
        every: Write scalars once in this many steps, because writing them is slow. A step with an
            alert is always written.
    """

    def write(step: Step, values: dict[str, float]) -> None:
        for tag, value in values.items():
            writer.add_scalar(tag, value, step.number, step.time)
        if step.alerts:
            # Indented, so that Markdown leaves the names as they are.
            text = textwrap.indent(alerts_in_words(step.alerts), "    ")
            writer.add_text("gradient_alerts", text, step.number, step.time)

    follow(monitor, write, every)
