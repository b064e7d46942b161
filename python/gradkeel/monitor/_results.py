"""What the monitor tells. LayerHealth is also the one description of the columns."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import msgspec

from gradkeel._results import Result
from gradkeel._text import printable, text_table
from gradkeel.monitor._causes import KINDS
from gradkeel.monitor._names import match_names

HEALTHS = ("healthy", "warning", "critical")
_MAX_PRINTED_ROWS = 20


@dataclass(frozen=True)
class Alert(Result):
    """The start of a condition in one layer, or in many at once.

    Attributes:
        kind: Such as ``"exploding"``, ``"vanishing"``, ``"oscillating"``, ``"nonfinite"``,
            ``"no_flow"``, ``"dead_units"`` or ``"not_optimized"``.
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
        return KINDS[self.kind].severity if self.kind in KINDS else "warning"

    def __str__(self) -> str:
        where = f"{len(self.layers)} layers, such as " if len(self.layers) > 1 else ""
        return printable(f"step {self.step}: {self.kind} in {where}{self.layer}: {self.message}")


def read_alert(record: Any, names: Container[str]) -> Alert:
    """Return a saved alert about some of these layers. Raises ValueError if it is damaged."""
    try:
        alert = msgspec.convert(record, Alert, strict=False)  # JSON spells NaN as a string.
    except msgspec.ValidationError as error:
        raise ValueError(f"an alert is damaged: {error}") from None
    if not (alert.layer in alert.layers and all(name in names for name in alert.layers)):
        raise ValueError("an alert is of an unknown layer")
    if not (record.keys() >= {"message", "advice", "timestamp"} and abs(alert.step) < 2**63):
        raise ValueError("an alert lacks a field, or its step is out of range")
    return alert


def rename_layers(alert: Alert, spelling: Mapping[str, str]) -> Alert:
    layers = tuple(spelling[name] for name in alert.layers)
    return replace(alert, layer=spelling[alert.layer], layers=layers)


def _measured(title: str, tensorboard: str | None = None) -> Any:
    """Describe a column that a collector fills, and that the log, its exports and the page get.

    Args:
        title: Its heading on the page.
        tensorboard: Its tag there, if it is to be written.
    """
    return field(default=math.nan, metadata={"title": title, "tensorboard": tensorboard})


@dataclass(frozen=True)
class LayerHealth(Result):
    """One parameter's gradient at the last step. docs/monitor.md defines each field.

    A value that is not known is NaN: a NormTracker, for one, sees no elements.
    """

    health: str
    conditions: tuple[str, ...]
    advice: str
    timestamp: float
    # Each number below is the column of its name. Its default serves pickles that predate it.
    norm: float = _measured("Norm", tensorboard="gradient_norm")
    mean: float = _measured("Mean")
    std: float = _measured("Std")
    min: float = _measured("Min")
    max: float = _measured("Max")
    zero_fraction: float = _measured("Zero fraction", tensorboard="gradient_zero_fraction")
    entropy: float = _measured("Entropy", tensorboard="gradient_entropy")
    velocity: float = math.nan
    acceleration: float = math.nan
    trend: float = math.nan
    vanishing_threshold: float = math.nan
    exploding_threshold: float = math.nan
    z_score: float = math.nan
    anomaly_score: float = math.nan
    stability_score: float = math.nan
    is_stable: bool = False
    is_oscillating: bool = False
    clip_factor: float = _measured("Clip factor", tensorboard="gradient_clip_factor")


NUMBERS = tuple(x.name for x in fields(LayerHealth) if x.default is math.nan)
TITLES = {x.name: x.metadata["title"] for x in fields(LayerHealth) if x.metadata}
# The page draws these. The first release's logs have FIRST_FIELDS, and a new log has FIELDS.
DRAWN_FIELDS = ("norm", "vanishing_threshold", "exploding_threshold", "entropy", "beta1", "beta2")
FIRST_FIELDS = (*DRAWN_FIELDS, "health", "mean", "std", "min", "max", "zero_fraction")
FIELDS = tuple(dict.fromkeys([*FIRST_FIELDS, *TITLES]))
TENSORBOARD_TAGS = {
    **{x.name: tag for x in fields(LayerHealth) if (tag := x.metadata.get("tensorboard"))},
    "beta1": "gradient_beta1",
    "beta2": "gradient_beta2",
}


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
