"""The saved form of a tracker's arrays, and the checks on the way back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradkeel._errors import reading_saved_data
from gradkeel.monitor._conditions import are_causes
from gradkeel.monitor._names import describe_misfit, match_names
from gradkeel.monitor._settings import Settings
from gradkeel.monitor._windows import Floats

FORMAT_VERSION = 1


def pack(names: Sequence[str], settings: Settings, arrays: Mapping[str, Floats]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "names": list(names),
        "rules": settings.rules,
        "history_window_size": int(settings.history_window_size),
        "arrays": {key: torch.from_numpy(array.copy()) for key, array in arrays.items()},
    }


@reading_saved_data(is_unchecked=True)
def read_names(state: Any) -> list[str]:
    """Return the layers of a state, after checking that it is one of a known version."""
    keys = "format_version", "names", "rules", "history_window_size", "arrays"
    if not (isinstance(state, Mapping) and "format_version" in state):
        raise ValueError("this is not a monitor's state: pass what state_dict() returned")
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"the state has format version {state['format_version']!r}, and this gradkeel reads "
            f"version {FORMAT_VERSION}: upgrade gradkeel to load it"
        )
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"the state is damaged: it has no {missing[0]!r}")
    names = state["names"]
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not (is_list and 0 < len(names) == len(set(names))):
        raise ValueError("the state is damaged: its names are not a list of different layers")
    return list(names)


def unpack(
    state: Any, names: Sequence[str], settings: Settings, current: Mapping[str, Floats]
) -> dict[str, Floats]:
    """Return the saved arrays, which have the shapes of ``current``, or raise ValueError."""
    saved = match_names(read_names(state), names)
    if saved != list(names):
        difference = describe_misfit(saved, names, ()) or "they are in another order"
        raise ValueError(f"the state is for other layers: {difference}")
    for key in ("rules", "history_window_size"):
        if state[key] != getattr(settings, key):
            raise ValueError(f"the state was made with {key}={state[key]!r}: pass the same")
    arrays = {key: read_array(state["arrays"], key, like) for key, like in current.items()}
    if not (are_causes(arrays["conditions.cause"]) and -1 <= arrays["clock"][0] < 2**53):
        raise ValueError("the state is damaged: its step or its conditions are out of range")
    return arrays


def read_array(saved: Any, key: str, like: Floats) -> Floats:
    tensor = saved.get(key) if isinstance(saved, Mapping) else None
    if not (isinstance(tensor, torch.Tensor) and tensor.shape == like.shape):
        raise ValueError(f"the state is damaged: {key!r} is not a tensor of shape {like.shape}")
    return tensor.detach().to("cpu", torch.float64).numpy()
