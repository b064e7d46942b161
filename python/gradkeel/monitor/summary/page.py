"""A run's summary, and the values for its HTML template."""

import base64
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._causes import KINDS_WITHOUT_LAYERS
from gradkeel.monitor._results import (
    DRAWN_FIELDS,
    FIELDS,
    HEALTHS,
    MODULE_STATISTICS,
    TITLES,
    Alert,
    by_module,
)
from gradkeel.monitor.summary.overview import Overview
from gradkeel.monitor.summary.verdict import TOLD_STORIES, Verdict, events, judge
from gradkeel.report import Reportable, Section

_MAX_LISTED_ALERTS = 400


@dataclass
class RunSummary(Reportable):
    """All that a report says of a run. It ``is_complete`` if nothing is missing or damaged."""

    overview: Overview
    alerts: list[Alert]
    notes: list[str]
    is_complete: bool = True

    def judged(self) -> tuple[Verdict, list[Alert]]:
        """Return the verdict, and the alerts with those of one kind at one step as one."""
        alerts = events(self.alerts)
        return judge(self.overview, alerts, self.is_complete), alerts

    def _section(self) -> Section:
        run, (verdict, alerts) = self.overview, self.judged()
        places = {name: index for index, name in enumerate(run.names)}
        half = _MAX_LISTED_ALERTS // 2
        listed = alerts if len(alerts) <= 2 * half else alerts[:half] + alerts[-half:]
        values = {
            "verdict": verdict,
            "told_stories": TOLD_STORIES,
            "notes": self.notes,
            "alerts": listed,
            "unlisted_alerts": len(alerts) - len(listed),
            "places": places,
            "titles": TITLES,
            "layers": _layer_rows(run, alerts),
            "chart_data": _chart_data(run, alerts, places) if run.step_count else None,
            "first_layer": places.get(verdict.first.layer, 0) if verdict.first else 0,
            "modules": by_module(run.last_scalars),
            "statistics": MODULE_STATISTICS,
            "has_loss": "loss" in run.last_scalars,
        }
        return Section("Run health", "monitor/summary/templates/run.html", values)


def _layer_rows(run: Overview, alerts: list[Alert]) -> list[dict[str, Any]]:
    """Return each layer at the last step, the worst first."""
    counts = Counter(name for alert in alerts for name in alert.layers)
    rows = []
    for name, values in zip(run.names, run.last_values.T.tolist(), strict=True):
        fields = dict(zip(FIELDS, values, strict=True))
        rank = int(fields["health"]) if fields["health"] in (0, 1, 2) else -1
        health = HEALTHS[rank] if rank >= 0 else "unwatched"
        rows.append(fields | {"name": name, "health": health, "rank": rank, "alerts": counts[name]})
    return sorted(rows, key=lambda row: (-row["rank"], -row["alerts"]))


def _chart_data(run: Overview, alerts: list[Alert], places: dict[str, int]) -> dict[str, Any]:
    ranges, low, high = run.bins()
    lows, highs = (dict(zip(DRAWN_FIELDS, x.transpose(1, 2, 0), strict=True)) for x in (low, high))
    series = {
        "low": lows["norm"],
        "high": highs["norm"],
        "vanishing": lows["vanishing_threshold"],
        "exploding": highs["exploding_threshold"],
        **{name: (lows[name] + highs[name]) / 2 for name in ("entropy", "beta1", "beta2")},
        "update_ratio": highs["update_ratio"],
    }
    # However many alerts there are, a bin needs one mark for each kind and set of layers.
    bins = np.searchsorted(ranges[:, 1], [alert.step for alert in alerts]).tolist()
    marks: dict[tuple[int, int, str], int] = {}
    other_marks: dict[tuple[int, str], int] = {}
    for index, alert in zip(bins, alerts, strict=True):
        if index < len(ranges) and alert.step >= ranges[0, 0]:
            if alert.kind in KINDS_WITHOUT_LAYERS:
                other_marks.setdefault((index, alert.kind), alert.step)
                continue
            for name in alert.layers:
                marks.setdefault((index, places[name], alert.kind), alert.step)
    return {
        "names": run.names,
        "ranges": ranges.tolist(),
        "series": {name: _packed(x) for name, x in series.items() if not np.isnan(x).all()},
        "marks": [[*mark, step] for mark, step in marks.items()],
        "scalars": {name: _packed(x.T) for name, x in run.scalar_bins().items()},
        "otherMarks": [[kind, step] for (_, kind), step in other_marks.items()],
    }


@np.errstate(over="ignore")
def _packed(values: NDArray[np.floating[Any]]) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()
