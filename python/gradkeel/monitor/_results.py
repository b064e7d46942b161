"""What the monitor tells. LayerHealth is also the one description of the columns."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import msgspec

from gradkeel._results import Result
from gradkeel._text import printable, text_table
from gradkeel.monitor._arrays import Columns
from gradkeel.monitor._causes import KINDS, KINDS_WITHOUT_LAYERS
from gradkeel.monitor._names import match_names

HEALTHS = ("healthy", "warning", "critical")
_MAX_PRINTED_ROWS = 20


@dataclass(frozen=True)
class Alert(Result):
    """The start of a condition in one layer, or in many at once.

    Attributes:
        kind: Such as ``"exploding"``, ``"nonfinite"`` or ``"stalled"``. docs/alerts.md has all.
        layer: The parameter's name. Of several, the one that ``value`` is from. For
            ``"activation"`` it is a module's name, and for ``"loss"`` that word.
        step: Counted from 0.
        value: What was measured: for an exploding or vanishing gradient, its norm.
        threshold: The limit that it passed, if there is one.
        layers: All that it concerns.
        message: The evidence, in words.
        advice: What to look at or change.
        timestamp: In seconds since the epoch.
        severity: ``"critical"`` or ``"warning"``.
        size: How many times the usual value ``value`` is, if there is a usual one.
        since: For a slow change, the step at which it began.
        headline: A few words, for its part in a story.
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
    severity: str = ""
    size: float | None = None
    since: int | None = None
    headline: str = ""

    def __post_init__(self) -> None:
        if not self.severity:  # In earlier releases, the kind alone decided it.
            severity = KINDS[self.kind].severity if self.kind in KINDS else "warning"
            object.__setattr__(self, "severity", severity)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __str__(self) -> str:
        others = f"{len(self.layers)} layers, such as " if len(self.layers) > 1 else ""
        where = "" if self.kind == "loss" else f" in {others}{self.layer}"
        return printable(f"step {self.step}: {self.kind}{where}: {self.message}")


def read_alert(record: Any, names: Container[str]) -> Alert:
    """Return a saved alert about some of these layers. Raises ValueError if it is damaged."""
    try:
        alert = msgspec.convert(record, Alert, strict=False)  # JSON spells NaN as a string.
    except msgspec.ValidationError as error:
        raise ValueError(f"an alert is damaged: {error}") from None
    are_known = alert.kind in KINDS_WITHOUT_LAYERS or all(name in names for name in alert.layers)
    if not (alert.layer in alert.layers and are_known):
        raise ValueError("an alert is of an unknown layer")
    if not (record.keys() >= {"message", "advice", "timestamp"} and abs(alert.step) < 2**63):
        raise ValueError("an alert lacks a field, or its step is out of range")
    if alert.severity not in HEALTHS[1:]:
        raise ValueError("an alert has an unknown severity")
    return alert


def rename_layers(alert: Alert, spelling: Mapping[str, str]) -> Alert:
    if alert.kind in KINDS_WITHOUT_LAYERS:
        return alert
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
    """One parameter's gradient and update at the last step. docs/monitor.md defines each field.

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
    weight_norm: float = _measured("Weight norm", tensorboard="weight_norm")
    update_norm: float = _measured("Update norm", tensorboard="update_norm")
    update_ratio: float = _measured("Update ratio", tensorboard="update_ratio")
    unchanged_fraction: float = _measured("Unchanged", tensorboard="unchanged_fraction")
    lr: float = _measured("Learning rate", tensorboard="lr")


NUMBERS = tuple(x.name for x in fields(LayerHealth) if x.default is math.nan)
TITLES = {x.name: x.metadata["title"] for x in fields(LayerHealth) if x.metadata}
# The page draws these. The first release's logs have FIRST_FIELDS, and a new log has FIELDS.
_FIRST_DRAWN = ("norm", "vanishing_threshold", "exploding_threshold", "entropy", "beta1", "beta2")
DRAWN_FIELDS = (*_FIRST_DRAWN, "update_ratio")
FIRST_FIELDS = (*_FIRST_DRAWN, "health", "mean", "std", "min", "max", "zero_fraction")
FIELDS = tuple(dict.fromkeys([*FIRST_FIELDS, *TITLES]))
TENSORBOARD_TAGS = {
    **{x.name: tag for x in fields(LayerHealth) if (tag := x.metadata.get("tensorboard"))},
    "beta1": "gradient_beta1",
    "beta2": "gradient_beta2",
}
# A step's scalars have these names, "loss/<term>", and "<one of these statistics>/<module>".
STEP_SCALARS = ("loss", "global_norm", "global_clip_factor", "skipped", "global_health")
MODULE_STATISTICS = ("activation_rms", "activation_max", "attention_logit")


class Step(NamedTuple):
    """One step as the log has it. ``columns`` has each of FIELDS, with a value for each name."""

    number: int
    time: float
    names: tuple[str, ...]
    columns: Columns
    scalars: dict[str, float]
    alerts: list[Alert]


def by_module(scalars: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Return the MODULE_STATISTICS among some scalars."""
    modules: dict[str, dict[str, float]] = {}
    for name, value in scalars.items():
        statistic, _, module = name.partition("/")
        if statistic in MODULE_STATISTICS:
            modules.setdefault(module, {})[statistic] = value
    return modules


@dataclass(frozen=True)
class MonitorResults(Result):
    """All watched layers at the last step. ``results[name]`` gives one.

    Attributes:
        step: None before the first.
        health: The worst of the layers', the loss's and the activations'.
        layers: By name, without frozen parameters.
        notes: The steps that could not be written to the log.
        scalars: What is known of the whole step, such as ``"loss"`` and ``"global_norm"``, and
            the latest statistics of each module's activations.
        conditions: The kinds that hold for the loss and for modules, by their names.
        stories: The events of the run in words, the worst first.
    """

    step: int | None
    health: str
    layers: dict[str, LayerHealth]
    notes: tuple[str, ...] = ()
    scalars: dict[str, float] = field(default_factory=dict)
    conditions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    stories: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"scalars": {}, "conditions": {}} | state)  # for pickles that lack them

    @property
    def ok(self) -> bool:
        """Whether all is healthy at this step."""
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
        lines = [f"step {self.step}: {self.health}"]
        lines += [f"Worst event: {story}" for story in self.stories[:1]]
        if self.conditions:
            lines.append(printable(f"Not healthy, beside the layers: {', '.join(self.conditions)}"))
        lines += text_table(rows, left_aligned=3)
        if len(worst_first) > len(shown):
            lines.append(f"... and {len(worst_first) - len(shown)} more")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
