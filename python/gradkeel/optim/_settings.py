"""Reading and checking the hyperparameters of parameter groups."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from gradkeel._arguments import check_count
from gradkeel._backends.choice import is_on_gpu
from gradkeel._backends.rule import LIVE_SETTINGS, Rule
from gradkeel._tensors import KERNEL_DTYPES

Group = dict[str, Any]

_T = TypeVar("_T")
_Reader = Callable[[Mapping[str, Any]], _T]

MAX_HISTORY_SIZE = 1_000_000
_IMMUTABLE = frozenset((float, int, bool, str, type(None)))
# What a group holds for its Rule besides lr and betas.
_STEADY_SETTINGS = (
    "eps",
    "weight_decay",
    "entropy_scaling",
    "beta1_adaptation",
    "beta2_adaptation",
    "min_entropy",
    "entropy_mode",
    "bias_correction",
    "entropy_weighting",
    "adaptive_parameters",
    "maximize",
    "max_entropy_history",
)


class Policy(NamedTuple):
    """The settings that hold for the whole optimizer. Every group carries a copy."""

    max_grad_norm: float | None
    nonfinite: str
    max_consecutive_skips: int | None
    backend: str

    @property
    def skips_whole_step(self) -> bool:
        """Whether one bad gradient stops all updates. Clipping has no norm to go by then."""
        return self.max_norm is not None

    @property
    def max_norm(self) -> float | None:
        """The norm to clip to, which may be inf, if one bad gradient stops all updates."""
        return self.max_grad_norm or (None if self.nonfinite == "skip_tensor" else math.inf)


SETTINGS = ("lr", "betas", *_STEADY_SETTINGS, *Policy._fields)


def _remembering(names: Sequence[str]) -> Callable[[_Reader[_T]], _Reader[_T]]:
    """Spare a reader its checks while ``names`` hold values that it has accepted before.

    The checks would take longer than the update of a small model.
    """
    get_values = operator.itemgetter(*names)

    def decorate(read: _Reader[_T]) -> _Reader[_T]:
        @functools.lru_cache(maxsize=256, typed=True)
        def read_values(*values: Any) -> _T:
            return read(dict(zip(names, values, strict=True)))

        @functools.wraps(read)
        def reader(group: Mapping[str, Any]) -> _T:
            values = get_values(group)
            # A tensor can change in place.
            return read_values(*values) if _IMMUTABLE.issuperset(map(type, values)) else read(group)

        return reader

    return decorate


def read_rule(group: Mapping[str, Any]) -> Rule:
    """Return a group's settings as they are now: schedulers change them between steps."""
    lr, betas = _nonnegative(group, "lr"), _betas(group["betas"])
    return Rule._make((lr, *betas, *_read_steady(group), None))


def _read_rule_without_waiting(group: Mapping[str, Any]) -> Rule:
    try:
        lr, (beta1, beta2) = group["lr"], group["betas"]
    except (TypeError, ValueError):
        return read_rule(group)  # which says what is wrong
    if type(lr) is type(beta1) is type(beta2) is float:
        return read_rule(group)
    given = dict(zip(LIVE_SETTINGS, (lr, beta1, beta2), strict=True))
    live = {name: value for name, value in given.items() if _is_live(value)}
    lr, *betas = (given | dict.fromkeys(live, 0.0)).values()
    return read_rule({**group, "lr": lr, "betas": tuple(betas)})._replace(live=live or None)


def _is_live(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and is_on_gpu(value)
        and value.numel() == 1
        and value.dtype in KERNEL_DTYPES
    )


@_remembering(_STEADY_SETTINGS)
def _read_steady(group: Mapping[str, Any]) -> tuple[float, ...]:
    return (
        _nonnegative(group, "eps"),
        _nonnegative(group, "weight_decay"),
        _nonnegative(group, "entropy_scaling"),
        _nonnegative(group, "beta1_adaptation"),
        _nonnegative(group, "beta2_adaptation"),
        _nonnegative(group, "min_entropy"),
        _choice(group, "entropy_mode", ("centered", "absolute")) == "centered",
        read_flag(group, "bias_correction"),
        read_flag(group, "entropy_weighting"),
        read_flag(group, "adaptive_parameters"),
        read_flag(group, "maximize"),
        _count(group, "max_entropy_history", 0, MAX_HISTORY_SIZE),
    )


def read_rule_of(index: int, group: Mapping[str, Any], *, wait: bool = True) -> Rule:
    """As ``read_rule``, with errors that say which group is at fault.

    Without ``wait``, settings that are tensors on a GPU are left unread, in the rule's ``live``.
    """
    try:
        return read_rule(group) if wait else _read_rule_without_waiting(group)
    except ValueError as error:
        raise ValueError(f"parameter group {index}: {error}") from None


def read_policy(groups: Sequence[Group]) -> Policy:
    """Return the optimizer-wide settings, on which all groups must agree."""
    first = groups[0]
    for index in range(1, len(groups)):
        group = groups[index]
        for name in Policy._fields:
            if group[name] != first[name]:
                raise ValueError(
                    f"{name} holds for the whole optimizer, but is {first[name]!r} in parameter "
                    f"group 0 and {group[name]!r} in group {index}: pass it to BGEAdam itself, "
                    "or set it in every group"
                )
    return _read_policy(first)


@_remembering(Policy._fields)
def _read_policy(group: Mapping[str, Any]) -> Policy:
    max_norm = group["max_grad_norm"]
    if max_norm is not None and not _to_float(max_norm) > 0:
        raise ValueError(f"max_grad_norm must be above 0, or None not to clip; got {max_norm!r}")
    has_skip_limit = group["max_consecutive_skips"] is not None
    return Policy(
        None if max_norm is None else float(max_norm),
        _choice(group, "nonfinite", ("skip_tensor", "skip_step", "raise")),
        _count(group, "max_consecutive_skips", 1, math.inf) if has_skip_limit else None,
        _choice(group, "backend", ("auto", "native", "torch")),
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


def read_flag(group: Mapping[str, Any], name: str) -> bool:
    if _to_float(group[name]) not in (0, 1):
        raise ValueError(f"{name} must be True or False; got {group[name]!r}")
    return bool(group[name])


def _choice(group: Mapping[str, Any], name: str, choices: tuple[str, ...]) -> str:
    value: str = group[name]
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def _count(group: Mapping[str, Any], name: str, low: int, high: float) -> int:
    check_count(name, group[name], low, high)
    return int(group[name])
