"""The native rolling statistics against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradkeel.monitor.rules.windows import Windows


def expected_stats(x):
    recent, wave, ordered = x[-10:], x[-50:] - x[-50:].mean(), np.sort(x)
    third, steps = min(2, (len(x) - 1) // 2), np.diff(recent)
    return {
        "size": len(x),
        "median": np.median(x),
        "mad": np.median(np.abs(x - np.median(x))),
        "low": ordered[third],
        "high": ordered[-1 - third],
        "mean": x.mean(),
        "std": x.std(),
        "autocorrelation": wave[1:] @ wave[:-1] / (wave @ wave) if np.ptp(wave) else 0,
        "z_score": (x[-1] - recent.mean()) / recent.std() if np.ptp(recent) else 0,
        "mean_square": np.mean((recent - x[-1]) ** 2),
        "sign_changes": np.sum(steps[1:] * steps[:-1] < 0),
        "slope": np.polyfit(np.arange(len(recent)), recent, 1)[0] if len(x) > 1 else 0,
    }


@given(seed=st.integers(0, 1000), size=st.integers(1, 70), steps=st.integers(1, 150))
def test_every_statistic(seed, size, steps):
    generator = np.random.default_rng(seed)
    noise = generator.normal(size=(steps, 4))
    gaps = np.where(noise[:, 3] > 0.5, generator.choice([np.nan, np.inf], steps), noise[:, 3])
    gaps[0] = 1
    rows = np.stack([noise[:, 0], noise[:, 1].round(), np.full(steps, 0.1), gaps], axis=1)
    windows = Windows(4, size, detailed=4)
    for row in rows:
        stats = windows.push(row)
    for series, column in enumerate(rows.T):
        actual = {name: values[series] for name, values in stats._asdict().items()}
        assert actual == pytest.approx(
            expected_stats(column[np.isfinite(column)][-size:]), abs=1e-9
        )

    copy = Windows(4, size, detailed=4)
    copy.restore(windows.values())
    np.testing.assert_array_equal(copy.stats, stats)


def test_empty_windows_and_rows_of_the_wrong_length():
    windows = Windows(2, 5, detailed=2)
    assert windows.stats.size.tolist() == [0, 0]
    assert np.isnan(windows.stats.median).all()
    with pytest.raises(ValueError, match="one value for each"):
        windows.push(np.ones(3))
