"""A run's series as a page holds them, in a bounded number of bytes. panels.js reads them.

A panel is some series that share their bins. Each series has a row for each layer, or just one.
"""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkeel.monitor._results import DRAWN_FIELDS, Alert
from gradkeel.monitor.summary.bins import Binned, Values
from gradkeel.monitor.summary.overview import TOTALS, Overview

Panel = dict[str, Any]

# With Plotly's 4.8 MB, the names and the alerts, these keep a page of 10,000 layers under 15 MB.
_NORM_BYTES, _OTHER_FIELD_BYTES, _SMALL_PANEL_BYTES = 3_400_000, 2_000_000, 350_000
_MANY_LAYERS, _FAVOURED_LAYERS, _CLOSE_UP_LAYERS = 500, 32, 256
# How many bits of a mantissa are kept. Ten give three digits.
_BITS = {"vanishing_threshold": 7, "exploding_threshold": 7, "beta1": 14, "beta2": 18}
_LAYER_BITS, _SCALAR_BITS = 10, 16
_LARGEST = 3e38  # It stays finite when it is rounded.


def panels_of(
    run: Overview,
    alerts: Sequence[Alert],
    scalars: Iterable[str],
    fields: Iterable[str] = DRAWN_FIELDS,
    share: float = 1,
) -> list[Panel]:
    """Return the whole run's panels and then its close-ups, in this share of a page's bytes.

    The first alerts count most.
    """
    layers, known = run.bins(), run.scalar_bins()
    others = {name: layers.select(DRAWN_FIELDS.index(name)) for name in fields}
    norms = {"norm": others.pop("norm")}
    drawn = {name: known[name] for name in scalars if name in known}
    totals = {name: drawn.pop(name) for name in TOTALS if name in drawn}
    others = {name: x for name, x in others.items() if not np.isnan(x.high).all()}
    groups = (
        (norms, _NORM_BYTES, _LAYER_BITS),
        (others, _OTHER_FIELD_BYTES, _LAYER_BITS),
        (totals, _SMALL_PANEL_BYTES, _SCALAR_BITS),
        (drawn, _SMALL_PANEL_BYTES, _SCALAR_BITS),
    )
    panels = [_fitted(series, share * size, bits) for series, size, bits in groups if series]
    # Among many layers, each has few bins. Those that the alerts' links open get more.
    rows = _rows_of(run, (alert.layer for alert in alerts))[:_FAVOURED_LAYERS]
    if rows and len(run.names) > _MANY_LAYERS:
        favoured = {name: x.select(rows) for name, x in (norms | others).items()}
        panels.append(_fitted(favoured, share * _SMALL_PANEL_BYTES, _LAYER_BITS) | {"rows": rows})
    if len(panels[0]["steps"]) < 2 * run.step_count:
        panels += _close_ups(run, alerts, int(share * _CLOSE_UP_LAYERS))
    return panels


def packed(values: Values, bits: int = _SCALAR_BITS) -> dict[str, Any]:
    """Return the values in order, with mantissas of so many bits. Zero, inf and NaN are exact.

    Neighbours are alike, so their differences are small numbers, whose upper bytes deflate well.
    """
    flat = np.array(values, np.float32, order="C").reshape(-1)
    np.clip(flat, -_LARGEST, _LARGEST, out=flat, where=np.isfinite(flat))
    flat[np.isnan(flat)] = np.nan  # A NaN with other bits might be rounded to a number.
    shift = 23 - bits
    codes = (flat.view(np.int32) + (1 << (shift - 1))) >> shift
    changes = np.diff(codes, prepend=np.int32(0))
    unsigned = ((changes << 1) ^ (changes >> 31)).astype("<i4")
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    data = deflater.compress(unsigned.view(np.uint8).reshape(-1, 4).T.tobytes()) + deflater.flush()
    return {"shift": shift, "data": base64.b64encode(data).decode()}


def _panel(series: Mapping[str, Binned], bits: int) -> Panel:
    ranges = next(iter(series.values())).ranges
    return {
        "steps": np.diff(ranges.reshape(-1), prepend=0).tolist(),
        "series": [
            [name, [packed(values.T, _BITS.get(name, bits)) for values in _drawn(name, x)]]
            for name, x in series.items()
        ],
    }


def _drawn(name: str, x: Binned) -> list[Values]:
    """Return a series' lows and highs, or the one value for each bin that its chart needs."""
    if name == "vanishing_threshold" or np.array_equal(x.low, x.high, equal_nan=True):
        return [x.low]
    if name in ("exploding_threshold", "update_ratio"):
        return [x.high]
    return [x.low / 2 + x.high / 2] if name in ("entropy", "beta1", "beta2") else [x.low, x.high]


def _rows_of(run: Overview, wanted: Iterable[str]) -> list[int]:
    places = {name: index for index, name in enumerate(run.names)}
    return [places[name] for name in dict.fromkeys(wanted) if name in places]


def _fitted(series: Mapping[str, Binned], size: float, bits: int) -> Panel:
    """Return the panel with the finest bins that fit into this many bytes."""
    while True:
        is_coarsest = all(len(x.ranges) == 1 for x in series.values())
        # Packing takes time, and real values seldom fit at more than two to a byte.
        if is_coarsest or sum(x.high.size for x in series.values()) <= 2 * size:
            panel = _panel(series, bits)
            used = sum(len(x["data"]) for _, extremes in panel["series"] for x in extremes)
            if is_coarsest or used <= size:
                return panel
        series = {name: x.halved() for name, x in series.items()}


def _close_ups(run: Overview, alerts: Sequence[Alert], layer_count: int) -> list[Panel]:
    panels = []
    for norms, totals in run.close_ups():
        first, last = norms.ranges[0, 0], norms.ranges[-1, 1]
        if not (near := [alert for alert in alerts if first <= alert.step <= last]):
            continue
        # The layers that the alerts' links open come first.
        wanted = [*(x.layer for x in near), *(name for x in near for name in x.layers), *run.names]
        rows = _rows_of(run, wanted)[:layer_count]
        of_layers = _panel({"norm": norms.select(rows)}, _LAYER_BITS) | {"rows": rows}
        of_run = _panel({name: totals.select(x) for x, name in enumerate(TOTALS)}, _SCALAR_BITS)
        panels += [panel | {"isCloseUp": True} for panel in (of_layers, of_run)]
    return panels
