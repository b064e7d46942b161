"""The gradient monitor's figures and alerts in TensorBoard."""

import math
import textwrap
from collections.abc import Mapping

from gradkeel._arguments import check_count
from gradkeel._errors import needing_extra
from gradkeel.monitor import Alert, GradientMonitor
from gradkeel.monitor._windows import Floats

with needing_extra("tensorboard"):
    from torch.utils.tensorboard import SummaryWriter

__all__ = ["write_to_tensorboard"]

_FIELDS = ("norm", "entropy", "zero_fraction", "beta1", "beta2")


def write_to_tensorboard(monitor: GradientMonitor, writer: SummaryWriter, every: int = 10) -> None:
    """From now on, send the monitor's figures and alerts to a writer, which stays the caller's.

    Args:
        monitor: Of several ranks, only the first writes.
        writer: It gets scalars such as ``gradient_norm/<layer>``, and alerts as text.
        every: Scalars are slow to write, so one step in this many is, and each that alerts.
    """
    check_count("every", every, 1)
    seen = 0

    def write(step: int, time: float, fields: Mapping[str, Floats], alerts: list[Alert]) -> None:
        nonlocal seen
        if seen % every == 0 or alerts:
            for field in _FIELDS:
                values = zip(monitor.names, fields[field].tolist(), fields["health"], strict=True)
                for name, value, health in values:
                    if not math.isnan(health if field == "norm" else value):
                        writer.add_scalar(f"gradient_{field}/{name}", value, step, time)
        seen += 1
        if alerts:
            # Indented, so that Markdown leaves the names as they are.
            text = "\n".join(f"{alert}\n{alert.advice}" for alert in alerts)
            writer.add_text("gradient_alerts", textwrap.indent(text, "    "), step, time)

    monitor._outputs.listeners.append(write)
