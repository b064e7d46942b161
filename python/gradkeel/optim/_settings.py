"""Reading and checking the settings of parameter groups, as Rule and Policy describe them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

from torch import Tensor

from gradkeel._arguments import check_choice, check_count, check_nonnegative, to_float
from gradkeel._backends import Rule
from gradkeel._tensors import KERNEL_DTYPES, is_on_gpu

Group = dict[str, Any]

_T = TypeVar("_T")
_IMMUTABLE = frozenset((float, int, bool, str, type(None)))


def _check_max_norm(name: str, value: object) -> float | None:
    if value is not None and not to_float(value) > 0:
        raise ValueError(f"{name} must be above 0, or None for no clipping; got {value!r}")
    return None if value is None else to_float(value)


def _check_skip_limit(name: str, value: object) -> int | None:
    return None if value is None else check_count(name, value, 1)


def _one_of(*choices: str) -> Callable[[str, str], str]:
    return functools.partial(check_choice, choices=choices)


class Policy(NamedTuple):
    """The settings that hold for the whole optimizer, with their checks. Every group has a copy."""

    max_grad_norm: Annotated[float | None, _check_max_norm] = None
    nonfinite: Annotated[str, _one_of("skip_tensor", "skip_step", "raise")] = "skip_tensor"
    max_consecutive_skips: Annotated[int | None, _check_skip_limit] = 100
    backend: Annotated[str, _one_of("auto", "native", "torch")] = "auto"

    @property
    def skips_whole_step(self) -> bool:
        """Whether one bad gradient skips all updates, as it must if the total norm is needed."""
        return self.max_grad_norm is not None or self.nonfinite != "skip_tensor"


def _checks_of(kind: type) -> dict[str, Callable[[str, Any], Any]]:
    hints = get_type_hints(kind, include_extras=True).items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}


DEFAULTS = {
    name: kind._field_defaults[name] for kind in (Rule, Policy) for name in _checks_of(kind)
}
SETTINGS = ("lr", "betas", *DEFAULTS)


def _reader(kind: type, make: Callable[[Any], _T]) -> Callable[[Mapping[str, Any]], _T]:
    """Return a function that checks a group's values for ``kind``, and passes them to ``make``."""
    checks = _checks_of(kind)
    defaults = [DEFAULTS[name] for name in checks]

    def check(*values: Any) -> _T:
        return make(checks[name](name, value) for name, value in zip(checks, values, strict=True))

    # The checks would take longer than the update of a small model.
    @functools.lru_cache(maxsize=256, typed=True)
    def check_once(*values: Any) -> _T | None:
        """Return None for values, such as tensors, that can change in place."""
        return check(*values) if _IMMUTABLE.issuperset(map(type, values)) else None

    def read(group: Mapping[str, Any]) -> _T:
        try:
            checked = check_once(*map(group.get, checks, defaults))
        except TypeError:  # A list or an array is not hashable.
            checked = None
        return checked or check(*map(group.get, checks, defaults))

    return read


_read_steady, _read_policy = _reader(Rule, tuple), _reader(Policy, Policy._make)


def read_rule(group: Mapping[str, Any], index: int | None = None, wait: bool = True) -> Rule:
    """Return a group's settings as they are now: schedulers change them between steps.

    Args:
        group: The parameter group.
        index: The group's index, for error messages.
        wait: Whether to read ``lr`` and betas that are tensors on a GPU, which synchronizes.
    """
    try:
        rule = tuple.__new__(
            Rule, _read_scheduled(group["lr"], group["betas"], wait) + _read_steady(group)
        )
        return rule.for_muon() if rule.update == "muon" else rule
    except ValueError as error:
        raise (
            error if index is None else ValueError(f"parameter group {index}: {error}")
        ) from None


def _read_scheduled(lr: Any, betas: Any, wait: bool) -> tuple[Any, ...]:
    """Return the fields of Rule up to ``has_tensors``."""
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        beta1 = beta2 = math.nan
    are_floats = type(lr) is type(beta1) is type(beta2) is float
    if are_floats and 0 <= lr < math.inf and 0 <= beta1 < 1 and 0 <= beta2 < 1:
        return lr, beta1, beta2, False
    unread = [not wait and _gpu_can_read(value) for value in (lr, beta1, beta2)]
    lr = lr if unread[0] else check_nonnegative("lr", lr)
    pair = [
        x if stays else to_float(x) for x, stays in zip((beta1, beta2), unread[1:], strict=True)
    ]
    if not all(isinstance(beta, Tensor) or 0 <= beta < 1 for beta in pair):
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1; got {betas!r}")
    return lr, *pair, any(unread)


def _gpu_can_read(value: Any) -> bool:
    is_scalar = isinstance(value, Tensor) and value.numel() == 1
    return is_scalar and is_on_gpu(value) and value.dtype in KERNEL_DTYPES


def read_policy(groups: Sequence[Group]) -> Policy:
    """Return the optimizer-wide settings, on which all groups must agree."""
    first = groups[0]
    for index in range(1, len(groups)):
        for name, default in Policy._field_defaults.items():
            expected, value = first.get(name, default), groups[index].get(name, default)
            if value != expected:
                raise ValueError(
                    f"{name} applies to the whole optimizer, but is {expected!r} in parameter "
                    f"group 0 and {value!r} in group {index}: pass it to the BGEAdam constructor, "
                    "or set the same value in every group"
                )
    return _read_policy(first)
