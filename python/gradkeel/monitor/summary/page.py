"""A run's summary, and the values for its HTML template."""

import itertools
import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import numpy as np

from gradkeel.monitor._causes import KINDS_WITHOUT_LAYERS
from gradkeel.monitor._results import FIELDS, MODULE_STATISTICS, TITLES, Alert, by_module
from gradkeel.monitor._stories import Story
from gradkeel.monitor.summary.overview import TOTALS, Overview
from gradkeel.monitor.summary.panels import packed, panels_of
from gradkeel.monitor.summary.verdict import Verdict, events, judge
from gradkeel.report import Reportable, Section

_ALERT_BYTES = 1_000_000
_LINES_IN_A_CHART = 6
_DRAWN_MODULES_WITH_ALERTS = 32


@dataclass
class RunSummary(Reportable):
    """Everything that a report shows of a run. ``is_complete`` means that no data was lost."""

    overview: Overview
    alerts: list[Alert]
    notes: list[str]
    is_complete: bool = True

    def judged(self) -> tuple[Verdict, list[Alert]]:
        """Return the verdict and the alerts. Alerts of one kind at one step are merged."""
        alerts = events(self.alerts)
        return judge(self.overview, alerts, self.is_complete), alerts

    def _section(self) -> Section:
        run, (verdict, alerts) = self.overview, self.judged()
        listed = _alert_data(run, verdict)
        values = {
            "verdict": verdict,
            "title": str(Story([verdict.stories[0].worst])) if verdict.stories else None,
            "link_to": _link_to,
            "notes": self.notes,
            "kinds": Counter(alert["kind"] for alert in listed["alerts"]).most_common(),
            "unlisted_alerts": len(alerts) - len(listed["alerts"]),
            "titles": TITLES,
            "data": {"names": run.names, **listed},
            "chart_data": _chart_data(run, verdict) if run.step_count else None,
            "totals": [name for name in TOTALS if name in run.last_scalars],
            "has_modules": bool(by_module(run.last_scalars)),
        }
        return Section("Run health", "monitor/summary/templates/run.html", values)


def _link_to(alert: Alert) -> str:
    layer = {} if alert.kind in KINDS_WITHOUT_LAYERS else {"layer": alert.layer}
    return f"#{urlencode(layer | {'step': alert.step, 'kind': alert.kind})}"


def _alert_data(run: Overview, verdict: Verdict) -> dict[str, Any]:
    """Return the alerts of the worst events, as many as there is room for, and their advice."""
    places = {name: index for index, name in enumerate(run.names)}
    linked = [alert for story in verdict.told for alert in (story.worst, story.origin)]
    worst_first = [alert for story in verdict.stories for alert in story.alerts]
    advice: dict[str, int] = {}
    records: dict[tuple[int, str], dict[str, Any]] = {}
    size = 0
    for alert in linked + worst_first:
        if (alert.step, alert.kind) in records:
            continue
        has_layers = alert.kind not in KINDS_WITHOUT_LAYERS
        size += 0 if alert.advice in advice else len(alert.advice)
        records[alert.step, alert.kind] = record = {
            "step": alert.step,
            "since": alert.since,
            "kind": alert.kind,
            "severity": alert.severity,
            "isNonfinite": alert.kind == "nonfinite" or not math.isfinite(alert.value),
            "size": alert.size if alert.size is not None and math.isfinite(alert.size) else None,
            "name": alert.layer,
            "spans": _spans([places[name] for name in alert.layers]) if has_layers else [],
            "subjects": () if has_layers else alert.layers,
            "message": alert.message,
            "advice": advice.setdefault(alert.advice, len(advice)),
        }
        if (size := size + len(json.dumps(record))) > _ALERT_BYTES:
            break
    in_order = (records.get((alert.step, alert.kind)) for alert in worst_first)
    return {"alerts": list(filter(None, in_order)), "advice": list(advice)}


def _spans(places: list[int]) -> list[list[int]]:
    """Return [first, last] for each stretch of consecutive indices, which keeps the page small."""
    spans: list[list[int]] = []
    for place in sorted(places):
        if spans and spans[-1][1] == place - 1:
            spans[-1][1] = place
        else:
            spans.append([place, place])
    return spans


def _chart_data(run: Overview, verdict: Verdict) -> dict[str, Any]:
    alerts = [alert for story in verdict.stories for alert in story.alerts]
    bins = run.scalar_bins()
    peaks = {name: np.fmax.reduce(x.high, initial=-np.inf) for name, x in bins.items()}
    highest_first = sorted(peaks, key=peaks.__getitem__, reverse=True)
    lines = {
        kind: [name for name in highest_first if name.startswith(f"{kind}/")][:_LINES_IN_A_CHART]
        for kind in ("loss", "activation_rms", "attention_logit")
    }
    # An alert's link opens its module, whether or not that is among the highest.
    alerted = list(dict.fromkeys(x.layer for x in alerts if x.kind == "activation"))
    del alerted[_DRAWN_MODULES_WITH_ALERTS:]
    of_alerts = [f"{statistic}/{name}" for name in alerted for statistic in MODULE_STATISTICS]
    counts = Counter(name for alert in alerts for name in alert.layers)
    last = {name: run.last_values[FIELDS.index(name)] for name in ("health", *TITLES)}
    modules = by_module(run.last_scalars)
    return {
        "panels": panels_of(run, alerts, itertools.chain(TOTALS, *lines.values(), of_alerts)),
        "stepCount": run.step_count,
        "lines": lines,
        "last": [[name, packed(values)] for name, values in last.items()],
        "frozen": _spans(np.flatnonzero(~run.ever_trainable()).tolist()),
        "alertCounts": [counts[name] for name in run.names],
        "modules": [
            [name, *(f"{found[x]:.3g}" if x in found else "" for x in MODULE_STATISTICS)]
            for name, found in modules.items()
        ],
    }
