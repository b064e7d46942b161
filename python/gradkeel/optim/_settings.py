"""Reading and checking the hyperparameters of parameter groups."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkeel._backends.rule import Rule

Group = dict[str, Any]

MAX_HISTORY_SIZE = 1_000_000


class Policy(NamedTuple):
    """The settings that hold for the whole optimizer. Every group carries a copy."""

    max_grad_norm: float | None
    nonfinite: str
    max_consecutive_skips: int | None
    backend: str

    @property
    def skips_whole_step(self) -> bool:
        """Whether one bad gradient stops all updates. Clipping has no norm to go by then."""
        return self.nonfinite != "skip_tensor" or self.max_grad_norm is not None


def read_rule(group: Mapping[str, Any]) -> Rule:
    """Return a group's settings as they are now: schedulers change them between steps."""
    beta1, beta2 = _betas(group["betas"])
    return Rule(
        _nonnegative(group, "lr"),
        beta1,
        beta2,
        _nonnegative(group, "eps"),
        _nonnegative(group, "weight_decay"),
        _nonnegative(group, "entropy_scaling"),
        _nonnegative(group, "beta1_adaptation"),
        _nonnegative(group, "beta2_adaptation"),
        _nonnegative(group, "min_entropy"),
        _choice(group, "entropy_mode", ("centered", "absolute")) == "centered",
        _flag(group, "bias_correction"),
        _flag(group, "entropy_weighting"),
        _flag(group, "adaptive_parameters"),
        _flag(group, "maximize"),
        _count(group, "max_entropy_history", 0, MAX_HISTORY_SIZE),
    )


def read_rules(groups: Sequence[Group]) -> list[Rule]:
    """Return every group's settings, with errors that say which group is at fault."""
    rules = []
    for index, group in enumerate(groups):
        try:
            rules.append(read_rule(group))
        except ValueError as error:
            raise ValueError(f"parameter group {index}: {error}") from None
    return rules


def read_policy(groups: Sequence[Group]) -> Policy:
    """Return the optimizer-wide settings, on which all groups must agree."""
    first = groups[0]
    for index, group in enumerate(groups[1:], 1):
        for name in Policy._fields:
            if group[name] != first[name]:
                raise ValueError(
                    f"{name} holds for the whole optimizer, but is {first[name]!r} in parameter "
                    f"group 0 and {group[name]!r} in group {index}: pass it to BGEAdam itself, "
                    "or set it in every group"
                )
    max_norm = first["max_grad_norm"]
    if max_norm is not None and not _to_float(max_norm) > 0:
        raise ValueError(f"max_grad_norm must be above 0, or None not to clip; got {max_norm!r}")
    has_skip_limit = first["max_consecutive_skips"] is not None
    return Policy(
        None if max_norm is None else float(max_norm),
        _choice(first, "nonfinite", ("skip_tensor", "skip_step", "raise")),
        _count(first, "max_consecutive_skips", 1, math.inf) if has_skip_limit else None,
        _choice(first, "backend", ("auto", "native", "torch")),
    )


def without_numpy(value: Any) -> Any:
    """Return a setting with numpy's numbers as Python's: ``weights_only=True`` refuses them."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (tuple, list):
        return type(value)(without_numpy(item) for item in value)
    return value


def _to_float(value: Any) -> float:
    """Return a number or one-element tensor as a float, and anything else as NaN."""
    if type(value) is float:
        return value
    if isinstance(value, str | bytes):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def _nonnegative(group: Mapping[str, Any], name: str) -> float:
    value = _to_float(group[name])
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more; got {group[name]!r}")
    return value


def _betas(betas: Any) -> tuple[float, float]:
    try:
        beta1, beta2 = map(_to_float, betas)
    except (TypeError, ValueError):
        beta1 = beta2 = math.nan
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1; got {betas!r}")
    return beta1, beta2


def _flag(group: Mapping[str, Any], name: str) -> bool:
    if group[name] not in (True, False):
        raise ValueError(f"{name} must be True or False; got {group[name]!r}")
    return bool(group[name])


def _choice(group: Mapping[str, Any], name: str, choices: tuple[str, ...]) -> str:
    value: str = group[name]
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def _count(group: Mapping[str, Any], name: str, low: int, high: float) -> int:
    value = group[name]
    if not (isinstance(value, int | numbers.Integral) and low <= int(value) <= high):
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be a whole number, {bounds}; got {value!r}")
    return int(value)
