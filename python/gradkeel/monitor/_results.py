"""What the monitor tells."""

from dataclasses import dataclass

from gradkeel._results import Result
from gradkeel._text import printable, text_table
from gradkeel.monitor._causes import CRITICAL_KINDS
from gradkeel.monitor._names import match_names

HEALTHS = ("healthy", "warning", "critical")
_MAX_PRINTED_ROWS = 20


@dataclass(frozen=True)
class Alert(Result):
    """The start of a condition in one layer, or in many at once.

    Attributes:
        kind: ``"exploding"``, ``"vanishing"``, ``"oscillating"``, ``"nonfinite"``, ``"no_flow"``,
            ``"dead_units"`` or ``"not_optimized"``.
        layer: The parameter's name. Of several, the one that ``value`` is from.
        step: Counted from 0.
        value: What was measured: for the first two kinds, a norm.
        threshold: The limit that it passed, if there is one.
        layers: All that it concerns.
        message: The evidence, in words.
        advice: What to look at or change.
        timestamp: In seconds since the epoch.
    """

    kind: str
    layer: str
    step: int
    value: float
    threshold: float | None
    layers: tuple[str, ...] = ()
    message: str = ""
    advice: str = ""
    timestamp: float = 0.0

    @property
    def severity(self) -> str:
        """``"critical"`` or ``"warning"``."""
        return "critical" if self.kind in CRITICAL_KINDS else "warning"

    def __str__(self) -> str:
        where = f"{len(self.layers)} layers, such as " if len(self.layers) > 1 else ""
        return printable(f"step {self.step}: {self.kind} in {where}{self.layer}: {self.message}")


@dataclass(frozen=True)
class LayerHealth(Result):
    """One parameter's gradient at the last step. docs/monitor.md defines each field.

    A figure that is not known is NaN: a NormTracker, for one, sees no elements.
    """

    health: str
    conditions: tuple[str, ...]
    advice: str
    timestamp: float
    norm: float
    mean: float
    std: float
    min: float
    max: float
    zero_fraction: float
    entropy: float
    velocity: float
    acceleration: float
    trend: float
    vanishing_threshold: float
    exploding_threshold: float
    z_score: float
    anomaly_score: float
    stability_score: float
    is_stable: bool
    is_oscillating: bool


@dataclass(frozen=True)
class MonitorResults(Result):
    """All watched layers at the last step. ``results[name]`` gives one.

    Attributes:
        step: None before the first.
        health: That of the worst layer.
        layers: By name, without frozen parameters.
        notes: The steps that could not be written to the log.
    """

    step: int | None
    health: str
    layers: dict[str, LayerHealth]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether every layer is healthy."""
        return self.health == "healthy"

    def __getitem__(self, name: str) -> LayerHealth:
        if name not in self.layers:  # It may have a wrapper's prefix, as in named_parameters().
            (name,) = match_names([name], self.layers)
        return self.layers[name]

    def __str__(self) -> str:
        if self.step is None:
            return "no step has been seen"
        worst_first = sorted(self.layers.items(), key=lambda item: -HEALTHS.index(item[1].health))
        shown = worst_first[:_MAX_PRINTED_ROWS]
        rows = [(name, x.health, ", ".join(x.conditions), f"{x.norm:.3g}") for name, x in shown]
        lines = [f"step {self.step}: {self.health}", *text_table(rows, left_aligned=3)]
        if len(worst_first) > len(shown):
            lines.append(f"... and {len(worst_first) - len(shown)} more")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
