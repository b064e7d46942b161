"""The saved form of the rules' state. It is read by name, and what it lacks starts afresh.

torch.distributed.checkpoint refuses a checkpoint that lacks a key of the state that it loads into,
or has another shape there. So a new monitor's state has the first release's keys and shapes, and
whatever came later has a key of its own only once it has a value.
"""
# ruff: noqa: SIM905

import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from gradkeel._errors import reading_saved_data
from gradkeel._formats import Migration, migrate
from gradkeel.monitor._arrays import Floats
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Settings
from gradkeel.monitor.rules.conditions import NO_CAUSE, TRACKS
from gradkeel.monitor.rules.engine import RuleEngine, SubjectRules
from gradkeel.monitor.rules.registry import SUBJECT_RULES

_MIGRATIONS: list[Migration] = []

# The rows of the first release's conditions, and its causes by their codes.
_FIRST_TRACKS = """nonfinite no_flow exploding vanishing oscillating dead_units not_optimized
    slow_exploding slow_vanishing""".split()
_FIRST_CAUSES = """NONFINITE NO_GRADIENT ZERO_GRADIENT GROWTH SPIKE LONE_SPIKE TOO_LARGE DROP DECAY
    STARVED TOO_SMALL ALTERNATION ZIGZAG DEAD_UNITS NOT_OPTIMIZED DEAD_RELUS""".split()
# Every release has saved these arrays, so a state that lacks one is not old but damaged.
_FIRST_ARRAYS = """clock is_watched idle_steps last_norm last_velocity windows dead_share
    conditions.cause conditions.steps_away rules.lower rules.upper rules.samples rules.low_streak
    rules.marks rules.mark_range rules.starves rules.alternates fields.norm fields.velocity
    fields.acceleration fields.mean fields.std fields.min fields.max fields.zero_fraction
    fields.entropy fields.vanishing_threshold fields.exploding_threshold fields.z_score
    fields.anomaly_score fields.stability_score fields.trend""".split()
_BY_TRACK = "conditions.cause", "conditions.steps_away"
# The code of a later cause is this plus the CRC-32 of its name.
_LATER_CODES = 2**32
_CODES = [
    _FIRST_CAUSES.index(x) if x in _FIRST_CAUSES else _LATER_CODES + zlib.crc32(x.encode())
    for x in Cause.__members__
]


def save_engine(engine: RuleEngine) -> dict[str, Any]:
    fresh = RuleEngine(engine.names, engine.settings)
    subjects = {
        kind: {"names": list(x.names), "arrays": _save(x, SubjectRules(kind, x.names))}
        for kind, x in engine.subjects.items()
    }
    scalars = {name: float(value) for name, value in engine.scalars.items()}  # not numpy's floats
    later = {"scalars": scalars, "subjects": subjects}
    return {
        "format_version": len(_MIGRATIONS) + 1,
        "names": list(engine.names),
        "rules": engine.settings.rules,
        "history_window_size": int(engine.settings.history_window_size),
        "arrays": _save(engine, fresh),
        **{key: value for key, value in later.items() if value},
    }


def _save(rules: RuleEngine | SubjectRules, fresh: RuleEngine | SubjectRules) -> dict[str, Tensor]:
    return save_arrays(_to_saved(rules.arrays()), _to_saved(fresh.arrays()))


def save_arrays(arrays: Mapping[str, Floats], fresh: Mapping[str, Floats]) -> dict[str, Tensor]:
    return {
        key: torch.from_numpy(array.copy())
        for key, array in arrays.items()
        if key in _FIRST_ARRAYS or not np.array_equal(array, fresh[key], equal_nan=True)
    }


def _to_saved(arrays: dict[str, Floats]) -> dict[str, Floats]:
    """Give the causes their lasting codes, and each later track its own arrays."""
    codes = np.array([*_CODES, NO_CAUSE], dtype=float)
    saved = arrays | {"conditions.cause": codes[arrays["conditions.cause"].astype(int)]}
    for key in _BY_TRACK:
        rows = dict(zip(TRACKS, saved[key], strict=True))
        saved[key] = np.array([rows.pop(track) for track in _FIRST_TRACKS])
        saved |= {f"{key}.{track}": row for track, row in rows.items()}
    return saved


def _from_saved(saved: Any, fresh: dict[str, Floats]) -> dict[str, Floats]:
    arrays = load_arrays(saved, _to_saved(fresh))
    for key in _BY_TRACK:
        rows = dict(zip(_FIRST_TRACKS, arrays[key], strict=True))
        arrays[key] = np.array([rows[x] if x in rows else arrays[f"{key}.{x}"] for x in TRACKS])
    codes = arrays["conditions.cause"]
    if not (np.isin(codes, range(NO_CAUSE, len(_FIRST_CAUSES))) | (codes >= _LATER_CODES)).all():
        raise ValueError("the state is damaged: its conditions are out of range")
    # A cause that only a later release knows is passed over.
    arrays["conditions.cause"] = np.select(
        [codes == x for x in _CODES], range(len(_CODES)), NO_CAUSE
    )
    return arrays


@reading_saved_data(is_unchecked=True)
def upgraded(state: Any) -> dict[str, Any]:
    """Return a state in the current version, after checking that it is one and has layers."""
    if not (isinstance(state, Mapping) and "format_version" in state):
        raise ValueError("this is not a monitor's state dict: pass what state_dict() returned")
    current = migrate(dict(state), state["format_version"], _MIGRATIONS, "state")
    for key in ("names", "rules", "history_window_size", "arrays"):
        if key not in current:
            raise ValueError(f"the state is damaged: it has no {key!r}")
    names = current["names"]
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not (is_list and 0 < len(names) == len(set(names))):
        raise ValueError("the state is damaged: its names are not a list of unique strings")
    return current


class _Subject(msgspec.Struct):
    names: tuple[str, ...]
    arrays: dict[str, Any]


class _Later(msgspec.Struct):
    scalars: dict[str, float] = {}
    subjects: dict[str, _Subject] = {}


@reading_saved_data(is_unchecked=True)
def load_engine(state: dict[str, Any], names: tuple[str, ...], settings: Settings) -> RuleEngine:
    """Return the engine that an upgraded state holds, with its layers spelled as in ``names``."""
    for key in ("rules", "history_window_size"):
        if state[key] != getattr(settings, key):
            raise ValueError(
                f"the state dict was saved with {key}={state[key]!r}, but is being loaded with "
                f"{key}={getattr(settings, key)!r}: pass the saved value to the constructor"
            )
    engine = RuleEngine(names, settings)
    arrays = _from_saved(state["arrays"], engine.arrays())
    if not -1 <= arrays["clock"][0] < 2**53:
        raise ValueError("the state is damaged: its step is out of range")
    engine.restore(arrays)
    try:
        later = msgspec.convert(state, _Later)
    except msgspec.ValidationError as error:
        raise ValueError(f"the state is damaged: {error}") from None
    engine.scalars = later.scalars
    for kind, saved in later.subjects.items():
        if kind in SUBJECT_RULES and saved.names:
            engine.subjects[kind] = subject = SubjectRules(kind, saved.names)
            arrays = _from_saved(saved.arrays, subject.arrays())
            for key, array in subject.arrays().items():
                array[...] = arrays[key]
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
