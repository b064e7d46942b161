"""The monitor's result types. LayerHealth's fields also define the columns of the log."""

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
    """A problem that has just started in one parameter, or in many at once.

    Attributes:
        kind: The type of problem, such as ``"exploding"``, ``"nonfinite"`` or ``"stalled"``.
            docs/alerts.md lists all kinds.
        layer: The name of the parameter to inspect first, on which ``value`` was measured. It is a
            module's name for ``"activation"`` alerts, and ``"loss"`` for ``"loss"`` alerts.
        step: The step of the alert, counted from 0.
        value: The measured value. For an exploding or vanishing gradient, this is its norm.
        threshold: The limit that ``value`` crossed, or None if the rule has no such limit.
        layers: The names of all affected parameters or modules, including ``layer``.
        message: What was observed, in words.
        advice: What to inspect or change.
        timestamp: When the step was taken, in seconds since the epoch.
        severity: ``"critical"`` or ``"warning"``.
        size: ``value`` divided by its usual value, or None if there is no usual value.
        since: For a gradual change, the step at which it began. Otherwise None.
        headline: A short clause that describes the alert in ``MonitorResults.stories``.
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
        noun = "modules" if self.kind == "activation" else "parameter tensors"
        others = f"{len(self.layers):,} {noun}, such as " if len(self.layers) > 1 else ""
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
        raise ValueError("an alert names an unknown parameter")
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
    """The statistics of one parameter's gradient and update at the last step.

    An unknown value is NaN. For example, a NormTracker is given only norms, so its ``mean`` is NaN.
    docs/alerts.md gives the formulas of the thresholds and scores.

    Attributes:
        health: ``"healthy"``, ``"warning"`` or ``"critical"``.
        conditions: The kinds of alert that are active for this parameter.
        advice: What to inspect or change. It is empty for a healthy parameter.
        timestamp: When the step was taken, in seconds since the epoch.
        norm: The L2 norm of the gradient.
        mean: The mean of the gradient's elements.
        std: Their population standard deviation.
        min: The smallest element.
        max: The largest element.
        zero_fraction: The fraction of the gradient's elements that are zero.
        entropy: The entropy of the gradient's normalized magnitudes, in nats.
        velocity (float): The change in ``norm`` since the previous step.
        acceleration: The change in ``velocity`` since the previous step.
        trend: The slope of the last 10 norms. The robust rules use log norms.
        vanishing_threshold: The norm below which the gradient counts as vanishing at this step.
        exploding_threshold: The norm above which the gradient counts as exploding at this step.
        z_score: How many standard deviations the norm is from its usual value.
        anomaly_score: How unusual the norm is, from 0 to 1.
        stability_score: How steady the last 10 norms are, from 0 to 1.
        is_stable: Whether ``stability_score`` is above ``stability_threshold``.
        is_oscillating: Whether ``conditions`` includes ``"oscillating"``.
        clip_factor: The factor by which BGEAdam's clipping multiplied the gradient.
        weight_norm: The norm of the parameter after the step.
        update_norm: The norm of the step's change to the parameter.
        update_ratio: ``update_norm / weight_norm``.
        unchanged_fraction: The fraction of the parameter's elements that the step did not change.
        lr: The learning rate of the parameter's group.
    """

    health: str
    conditions: tuple[str, ...]
    advice: str
    timestamp: float
    # Each number below is the column of its name. Its default serves pickles that predate it.
    norm: float = _measured("Gradient norm", tensorboard="gradient_norm")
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
    unchanged_fraction: float = _measured("Unchanged fraction", tensorboard="unchanged_fraction")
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
    """The state of a run at its last step. ``results[name]`` gives one parameter's LayerHealth.

    Attributes:
        step: The number of the last step, or None if the monitor has not seen a step.
        health: The worst health among the parameters, the loss and the activations: ``"healthy"``,
            ``"warning"`` or ``"critical"``.
        layers: The :class:`LayerHealth` of each trainable parameter, by name.
        notes: Messages about steps that could not be written to the log.
        scalars: Values for the whole step, such as ``"loss"`` and ``"global_norm"``, and the latest
            activation statistics of each module.
        conditions: The kinds of alert that are active for the loss (under ``"loss"``) and for
            modules (under their names).
        stories: A sentence for each event of the run, the worst first. An event is a group of
            related alerts.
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
        """Whether ``health`` is ``"healthy"``."""
        return self.health == "healthy"

    def __getitem__(self, name: str) -> LayerHealth:
        if name not in self.layers:  # It may have a wrapper's prefix, as in named_parameters().
            (name,) = match_names([name], self.layers)
        return self.layers[name]

    def __str__(self) -> str:
        if self.step is None:
            return "the monitor has not seen a step yet"
        worst_first = sorted(self.layers.items(), key=lambda item: -HEALTHS.index(item[1].health))
        shown = worst_first[:_MAX_PRINTED_ROWS]
        rows = [(name, x.health, ", ".join(x.conditions), f"{x.norm:.3g}") for name, x in shown]
        lines = [f"step {self.step}: {self.health}"]
        lines += [f"Worst event: {story}" for story in self.stories[:1]]
        if self.conditions:
            lines.append(printable(f"Unhealthy loss or modules: {', '.join(self.conditions)}"))
        lines += text_table(rows, left_aligned=3)
        if len(worst_first) > len(shown):
            lines.append(f"... and {len(worst_first) - len(shown)} more parameter tensors")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
