"""The saved form of the rules' state. It is read by name, and what it lacks starts afresh."""
# ruff: noqa: SIM905

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkeel._errors import reading_saved_data
from gradkeel._formats import Migration, migrate
from gradkeel.monitor._arrays import Floats
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Settings
from gradkeel.monitor.rules.conditions import NO_CAUSE, TRACKS
from gradkeel.monitor.rules.engine import RuleEngine

_MIGRATIONS: list[Migration] = []

# What the rows of the conditions' arrays and the numbers in "conditions.cause" stand for. A state
# lists them only if they differ from the first release's.
_LABELS = {"tracks": list(TRACKS), "causes": [cause.name for cause in Cause]}
_FIRST_LABELS = {
    "tracks": """nonfinite no_flow exploding vanishing oscillating dead_units not_optimized
        slow_exploding slow_vanishing""".split(),
    "causes": """NONFINITE NO_GRADIENT ZERO_GRADIENT GROWTH SPIKE LONE_SPIKE TOO_LARGE DROP DECAY
        STARVED TOO_SMALL ALTERNATION ZIGZAG DEAD_UNITS NOT_OPTIMIZED DEAD_RELUS""".split(),
}
# Every release has saved these arrays, so a state that lacks one is not old but damaged.
_FIRST_ARRAYS = """clock is_watched idle_steps last_norm last_velocity windows dead_share
    conditions.cause conditions.steps_away rules.lower rules.upper rules.samples rules.low_streak
    rules.marks rules.mark_range rules.starves rules.alternates fields.norm fields.velocity
    fields.acceleration fields.mean fields.std fields.min fields.max fields.zero_fraction
    fields.entropy fields.vanishing_threshold fields.exploding_threshold fields.z_score
    fields.anomaly_score fields.stability_score fields.trend""".split()


def save_engine(engine: RuleEngine) -> dict[str, Any]:
    # torch.distributed.checkpoint refuses a checkpoint that lacks a key of the state that it loads
    # into. So a newer column has no key until it has a value.
    arrays = {
        key: array
        for key, array in engine.arrays().items()
        if key in _FIRST_ARRAYS or not (key.startswith("fields.") and np.isnan(array).all())
    }
    return {
        "format_version": len(_MIGRATIONS) + 1,
        "names": list(engine.names),
        "rules": engine.settings.rules,
        "history_window_size": int(engine.settings.history_window_size),
        "arrays": save_arrays(arrays),
        **{key: list(labels) for key, labels in _LABELS.items() if labels != _FIRST_LABELS[key]},
    }


def save_arrays(arrays: Mapping[str, Floats]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(array.copy()) for key, array in arrays.items()}


@reading_saved_data(is_unchecked=True)
def upgraded(state: Any) -> dict[str, Any]:
    """Return a state in the current version, after checking that it is one and has layers."""
    if not (isinstance(state, Mapping) and "format_version" in state):
        raise ValueError("this is not a monitor's state: pass what state_dict() returned")
    current = migrate(dict(state), state["format_version"], _MIGRATIONS, "state")
    for key in ("names", "rules", "history_window_size", "arrays"):
        if key not in current:
            raise ValueError(f"the state is damaged: it has no {key!r}")
    names = current["names"]
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not (is_list and 0 < len(names) == len(set(names))):
        raise ValueError("the state is damaged: its names are not a list of different layers")
    return current


@reading_saved_data(is_unchecked=True)
def load_engine(state: dict[str, Any], names: tuple[str, ...], settings: Settings) -> RuleEngine:
    """Return the engine that an upgraded state holds, with its layers spelled as in ``names``."""
    for key in ("rules", "history_window_size"):
        if state[key] != getattr(settings, key):
            raise ValueError(f"the state was made with {key}={state[key]!r}: pass the same")
    engine = RuleEngine(names, settings)
    tracks, causes = (list(state.get(key, _FIRST_LABELS[key])) for key in ("tracks", "causes"))
    fresh = engine.arrays()
    by_track = [key for key in fresh if key.startswith("conditions.")]
    as_saved = dict.fromkeys(by_track, np.zeros((len(tracks), len(names))))
    arrays = load_arrays(state["arrays"], fresh | as_saved)

    saved_causes = arrays["conditions.cause"]
    are_causes = np.isin(saved_causes, range(NO_CAUSE, len(causes))).all()
    if not (are_causes and -1 <= arrays["clock"][0] < 2**53):
        raise ValueError("the state is damaged: its step or its conditions are out of range")
    numbers = {name: number for number, name in enumerate(_LABELS["causes"])}
    renumbered = np.array([*(numbers.get(name, NO_CAUSE) for name in causes), NO_CAUSE])
    arrays["conditions.cause"] = renumbered[saved_causes.astype(int)]
    for key in by_track:
        rows = dict(zip(tracks, arrays[key], strict=True))
        arrays[key] = np.array(list(map(rows.get, TRACKS, fresh[key])))
    engine.restore(arrays)
    return engine


def load_arrays(saved: Any, fresh: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the saved version of each array in ``fresh``, or raise ValueError."""
    arrays, saved = dict(fresh), saved if isinstance(saved, Mapping) else {}
    for key, like in fresh.items():
        if isinstance(tensor := saved.get(key), Tensor) and tensor.shape == like.shape:
            arrays[key] = tensor.detach().to("cpu", torch.float64).numpy()
        elif key in saved or key in _FIRST_ARRAYS:
            raise ValueError(f"the state is damaged: {key!r} is not a tensor of shape {like.shape}")
    return arrays
