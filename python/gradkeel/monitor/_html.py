"""A run, for its HTML template."""

import base64
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._log_format import FIELDS
from gradkeel.monitor._overview import DRAWN_FIELDS, Overview
from gradkeel.monitor._results import HEALTHS, Alert
from gradkeel.monitor._verdict import events, judge

_MAX_LISTED_ALERTS = 400


def run_values(run: Overview) -> dict[str, Any]:
    alerts = events(run)
    verdict = judge(run, alerts)
    places = {name: index for index, name in enumerate(run.names)}
    half = _MAX_LISTED_ALERTS // 2
    listed = alerts if len(alerts) <= 2 * half else alerts[:half] + alerts[-half:]
    return {
        "verdict": verdict,
        "notes": run.notes,
        "alerts": listed,
        "unlisted_alerts": len(alerts) - len(listed),
        "places": places,
        "layers": _layer_rows(run, alerts),
        "chart_data": _chart_data(run, alerts, places) if run.step_count else None,
        "first_layer": places[verdict.first.layer] if verdict.first else 0,
    }


def _layer_rows(run: Overview, alerts: list[Alert]) -> list[dict[str, Any]]:
    """Return each layer at the last step, the worst first."""
    counts = Counter(name for alert in alerts for name in alert.layers)
    rows = []
    for index, (name, values) in enumerate(zip(run.names, run.last_values.T.tolist(), strict=True)):
        fields = dict(zip(FIELDS, values, strict=True))
        rank = int(fields["health"]) if fields["health"] in (0, 1, 2) else -1
        health = HEALTHS[rank] if rank >= 0 else "unwatched"
        rows.append(
            fields
            | {"index": index, "name": name, "health": health, "rank": rank, "alerts": counts[name]}
        )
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
    }
    # However many alerts there are, a bin needs one mark for each kind and set of layers.
    bins = np.searchsorted(ranges[:, 1], [alert.step for alert in alerts]).tolist()
    marks: dict[tuple[int, int, str], int] = {}
    for index, alert in zip(bins, alerts, strict=True):
        if index < len(ranges) and alert.step >= ranges[0, 0]:
            for name in alert.layers:
                marks.setdefault((index, places[name], alert.kind), alert.step)
    return {
        "names": run.names,
        "ranges": ranges.tolist(),
        "series": {name: _packed(x) for name, x in series.items() if not np.isnan(x).all()},
        "marks": [[*mark, step] for mark, step in marks.items()],
    }


def _packed(values: NDArray[np.floating[Any]]) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()
