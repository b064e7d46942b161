"""What a report keeps of a long run."""

import math

import numpy as np
import pytest

from gradkeel import Alert
from gradkeel.monitor import RunSummary
from gradkeel.monitor._results import FIELDS
from gradkeel.monitor.summary.bins import Bins
from gradkeel.monitor.summary.overview import Overview
from gradkeel.monitor.summary.panels import packed
from tests.report.runs import data_of, noisy_summary, unpacked


def values(*norms, health=0):
    result = np.full((len(FIELDS), len(norms)), np.nan, np.float32)
    result[0], result[FIELDS.index("health")] = norms, health
    return result


@pytest.mark.parametrize("widens_at", [0, 700, 1001])
def test_each_bin_has_the_extremes_of_its_steps_also_when_columns_are_added(widens_at):
    rows = np.random.default_rng(0).random((1500, 3), np.float32)
    rows[:widens_at, 1:] = np.nan
    bins = Bins((1,), cells=1001, max_bins=2000)
    for step, row in enumerate(rows):
        if step == widens_at:
            bins.widen(3)
        bins.add(10 * step, row[: 1 if step < widens_at else 3])
    ranges, low, high = bins.binned()
    assert 333 // 2 <= len(ranges) <= 333
    starts = ranges[:, 0] // 10
    assert ranges[:, 1].tolist() == [*(ranges[1:, 0] - 10), 14_990]
    np.testing.assert_array_equal(low, np.fmin.reduceat(rows, starts))
    np.testing.assert_array_equal(high, np.fmax.reduceat(rows, starts))


def test_packing_keeps_three_digits_and_what_is_special():
    special = np.array([0, np.inf, -np.inf, np.nan, -np.nan], np.float32)
    np.testing.assert_array_equal(unpacked(packed(special, 10)), special)
    numbers = np.array([1e-30, -0.3, 1234.5, 2e38, 1], np.float32)
    np.testing.assert_allclose(unpacked(packed(numbers, 10)), numbers, rtol=5e-4)
    assert np.isfinite(unpacked(packed(np.array([np.finfo(np.float32).max]), 7))).all()


def test_close_ups_are_of_the_largest_jumps_and_spikes_do_not_crowd_out_a_nan():
    run, spikes = Overview(("a",)), {100 * count: 10.0 * count for count in range(1, 13)}
    for step in range(1400):
        norm = math.nan if step == 1300 else spikes.get(step, 1)
        run.add(step, values(norm, health=0 if norm == 1 else 2), {"loss": step})
    found = run.close_ups()
    assert [norms.ranges[32, 0] for norms, _ in found] == [*range(500, 1400, 100)]
    norms, totals = found[-1]
    assert norms.high[:, 0].tolist() == [*[1] * 32, math.inf, *[1] * 32]
    assert totals.high[:, 0].tolist() == [*range(1268, 1333)]


def test_too_many_alerts_make_way_for_the_worst(tmp_path):
    def alert(kind, step):
        return Alert(kind, "a", step, 1, None, ("a",), "evidence " * 100, "advice")

    alerts = [*(alert("exploding", 100 * x) for x in range(2000)), alert("vanishing", 1_000_000)]
    alerts.append(alert("nonfinite", 2_000_000))
    noisy_summary(("a",), 1, {}, alerts).save_report(tmp_path / "page.html")
    kinds = [x["kind"] for x in data_of(tmp_path / "page.html")["alerts"]]
    assert (kinds[0], kinds[-1]) == ("nonfinite", "vanishing")
    assert f"{len(alerts) - len(kinds):,}\n    others are left out" in (
        tmp_path / "page.html"
    ).read_text("utf-8")
    verdict, _ = RunSummary(Overview(("a",)), alerts, []).judged()
    assert [x.worst.kind for x in verdict.told] == ["nonfinite", *["exploding"] * 3, "vanishing"]
