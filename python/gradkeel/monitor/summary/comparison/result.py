"""Compares each run with the first, and gives the findings as plain data and as a page."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np
from numpy.typing import NDArray

from gradkeel._results import Convertible
from gradkeel._text import some_of
from gradkeel.monitor._names import match_names
from gradkeel.monitor._results import Step
from gradkeel.monitor.summary.comparison import wording
from gradkeel.monitor.summary.comparison.differences import Matcher
from gradkeel.monitor.summary.comparison.parting import CLEAR_GAP, Parting, find_partings
from gradkeel.monitor.summary.overview import TOTALS
from gradkeel.monitor.summary.page import RunSummary
from gradkeel.monitor.summary.panels import panels_of
from gradkeel.monitor.summary.verdict import counted
from gradkeel.report import Reportable, Section


class ComparedRun(NamedTuple):
    """A run, whose ``play`` yields its steps afresh at each call."""

    label: str
    summary: RunSummary
    steps: NDArray[np.int64]
    play: Callable[[], Iterable[Step]]


class Pairing:
    """The comparison of one run with the first run.

    Attributes:
        first: The first step at which the runs differ at all.
        clear: The first step at which they differ by more than CLEAR_GAP.
        notes: What could not be compared.
    """

    def __init__(self, base: ComparedRun, other: ComparedRun) -> None:
        self.labels = base.label, other.label
        matcher = Matcher(base.summary.overview.names, other.summary.overview.names)
        self.shared_layers = len(matcher.names)
        ours, theirs = (run.summary.overview.ever_trainable() for run in (base, other))
        self._shared_trainable = int((ours[matcher.places[0]] & theirs[matcher.places[1]]).sum())
        self.shared_steps = len(np.intersect1d(base.steps, other.steps, assume_unique=True))
        self.first, self.clear = find_partings(base.play(), other.play(), matcher)
        self.notes = []
        for run, places in zip((base, other), matcher.places.tolist(), strict=True):
            shared, names = set(places), run.summary.overview.names
            if own := [name for place, name in enumerate(names) if place not in shared]:
                self.notes.append(f"Only {run.label} has {some_of(own, 3)}.")
            if self.shared_steps and (count := len(run.steps) - self.shared_steps):
                self.notes.append(f"{run.label} has {counted(count, 'step')} that the other lacks.")
        scalars = [run.summary.overview.last_scalars for run in (base, other)]
        has_loss = ["loss" in own for own in scalars]
        if has_loss[0] != has_loss[1]:
            self.notes.append(f"Only {self.labels[has_loss[1]]} has a recorded loss.")
        self.is_comparable = bool(self.shared_steps and (self.shared_layers or all(has_loss)))

    @property
    def headline(self) -> str:
        base, other = self.labels
        if self.first:
            place = wording.place_of(self.first.differences[0])
            return f"{other} first differs from {base} at step {self.first.step:,}, in {place}"
        if not self.is_comparable:
            lacking = "parameter" if self.shared_steps else "step"
            return f"{other} and {base} have no {lacking} in common"
        steps = counted(self.shared_steps, "step")
        tensors = counted(self._shared_trainable, "trainable parameter tensor")
        return f"{other} is identical to {base} in the {steps} and {tensors} that both have"

    def explanation(self) -> list[str]:
        """Return what there is to say beneath the headline, in paragraphs."""
        if not (first := self.first):
            return []
        found = first.differences[0]
        paragraphs = [f"{wording.evidence_of(found, self.labels)} {_what_came_before(first)}"]
        of_layer = next((x for x in first.differences if x.layer), found)
        if of_layer is not found:
            paragraphs.append(
                f"The difference also shows in {wording.place_of(of_layer)}. "
                f"{wording.evidence_of(of_layer, self.labels)}"
            )
        paragraphs.append(wording.advice_on(first.differences))
        if not self.clear:
            paragraphs.append(f"The runs stay within {CLEAR_GAP:.0%} of each other.")
        elif found.relative <= CLEAR_GAP:
            later = self.clear.differences[0]
            paragraphs.append(
                f"The runs are first more than {CLEAR_GAP:.0%} apart at step {self.clear.step:,}, "
                f"in {wording.place_of(later)}. {wording.evidence_of(later, self.labels)}"
            )
        return paragraphs

    def rows(self) -> list[tuple[str, ...]]:
        """Return a table of the statistics that differ at the first such step, causes first."""
        rows: list[tuple[str, ...]] = [("Statistic", "Where", *self.labels, "Differs in")]
        for found in self.first.differences if self.first else ():
            extent = wording.extent_of(found) if found.layer else ""
            title = wording.title_of(found) + " (before this step)" * (found.stage == "weights")
            rows.append((title, found.layer or "", *wording.values_of(found), extent))
        return rows

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": self.labels,
            "headline": self.headline,
            "identical": self.is_comparable and not self.first,
            "shared_steps": self.shared_steps,
            "shared_layers": self.shared_layers,
            "first_difference": _as_plain(self.first),
            "first_clear_difference": _as_plain(self.clear),
            "notes": self.notes,
        }


class RunComparison(Convertible, Reportable):
    """Two or more runs, each compared with the first."""

    def __init__(self, runs: Sequence[ComparedRun]) -> None:
        self.runs = runs
        self.pairings = [Pairing(runs[0], other) for other in runs[1:]]
        self.verdicts = [run.summary.judged() for run in runs]

    def facts(self) -> list[dict[str, Any]]:
        """Return the main figures of each run."""
        facts = []
        for run, (verdict, alerts) in zip(self.runs, self.verdicts, strict=True):
            overview = run.summary.overview
            losses = overview.scalar_bins().get("loss")
            lowest = float(np.fmin.reduce(losses.low)) if losses else math.inf
            facts.append(
                {
                    "run": run.label,
                    "health": verdict.health,
                    "verdict": verdict.headline,
                    "worst_event": str(verdict.stories[0]) if verdict.stories else None,
                    "steps": overview.step_count,
                    "last_step": int(run.steps[-1]) if len(run.steps) else None,
                    "layers": len(overview.names),
                    "alerts": len(alerts),
                    "last_loss": overview.last_scalars.get("loss"),
                    "lowest_loss": lowest if math.isfinite(lowest) else None,
                    "last_global_norm": overview.last_scalars.get("global_norm"),
                    "notes": run.summary.notes,
                }
            )
        return facts

    def rows(self) -> list[tuple[str, ...]]:
        """Return a table with a column for each run."""
        facts = self.facts()
        rows: list[tuple[str, ...]] = []
        for key in facts[0]:
            if key == "layers":
                rows += self._parameter_rows()
            elif key not in ("verdict", "worst_event", "notes"):
                rows.append((key.replace("_", " ").capitalize(), *(_shown(x[key]) for x in facts)))
        return rows

    def _parameter_rows(self) -> list[tuple[str, ...]]:
        overviews = [run.summary.overview for run in self.runs]
        masks = [x.ever_trainable() if x.step_count else None for x in overviews]
        return [
            (title, *(_shown(None if x is None else int((x == wanted).sum())) for x in masks))
            for title, wanted in (
                ("Trainable parameter tensors", True),
                ("Frozen parameter tensors", False),
            )
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"runs": self.facts(), "comparisons": [x.to_dict() for x in self.pairings]}

    def _section(self) -> Section:
        values = {
            "pairings": self.pairings,
            "rows": self.rows(),
            "facts": self.facts(),
            "link_to": _link_to,
            "chart_data": self._chart_data(),
        }
        return Section("Comparison of runs", "monitor/summary/templates/comparison.html", values)

    def _chart_data(self) -> dict[str, Any] | None:
        places: dict[str, int] = {}
        runs, fields, share = [], ("norm", "update_ratio"), 1 / len(self.runs)
        for run, (_, alerts) in zip(self.runs, self.verdicts, strict=True):
            if (overview := run.summary.overview).step_count:
                spelled = match_names(overview.names, places)
                runs.append(
                    {
                        "label": run.label,
                        "layers": [places.setdefault(name, len(places)) for name in spelled],
                        "stepCount": overview.step_count,
                        "panels": panels_of(overview, alerts, TOTALS, fields, share),
                    }
                )
        partings = [
            {
                "step": x.first.step,
                "text": f"{x.labels[1]} first differs",
                "layer": _layer_of(x.first),
            }
            for x in self.pairings
            if x.first
        ]
        return {"names": list(places), "runs": runs, "partings": partings} if runs else None


def _what_came_before(parting: Parting) -> str:
    if parting.previous_step is None:
        return "This is the first step that both runs logged."
    text = f"The runs are identical through step {parting.previous_step:,}"
    if parting.previous_step + 1 < parting.step:
        text += ", and the cause may lie in the steps between, which at least one run did not log"
    return f"{text}."


def _layer_of(parting: Parting) -> str | None:
    return next((x.layer for x in parting.differences if x.layer and x.stage != "forward"), None)


def _link_to(parting: Parting) -> str:
    layer = _layer_of(parting)
    return f"#{urlencode(({'layer': layer} if layer else {}) | {'step': parting.step})}"


def _as_plain(parting: Parting | None) -> dict[str, Any] | None:
    if not parting:
        return None
    differences = [found._asdict() for found in parting.differences]
    return parting._asdict() | {"differences": differences}


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}".replace("nan", "NaN")
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
