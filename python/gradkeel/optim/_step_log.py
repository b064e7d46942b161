"""What the steps so far have found. News from a GPU is taken in when it has arrived."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends.gpu_report import (
    HEADER_SIZE,
    NONFINITE,
    NORM,
    REFUSED,
    ROW_SIZE,
    Download,
    Report,
)
from gradkeel._backends.rule import Reading, found_nonfinite
from gradkeel._errors import UnusableError, warn
from gradkeel.optim._capture import Tallies
from gradkeel.optim._settings import Group, Policy
from gradkeel.optim._skips import Outcome, SkipLog, culprits_among

_REFUSAL = (
    "a GPU left parameters alone, because lr or betas, given as tensors, or the step or "
    "entropy_state of their state were out of range. Correct the settings, or load an earlier "
    "checkpoint"
)


# Ranks hear from their GPUs at different times, but must raise together. So they all raise this
# many steps late, and none works further ahead of its GPU than that.
_DISTRIBUTED_DELAY = 16


class _Pending(NamedTuple):
    policy: Policy
    download: Download | None
    read: Callable[..., Outcome]
    due: float  # the call of record() that must have taken it in, and raises for it; or inf


class StepLog:
    """The counts and the norm, as of the last step that the host has heard of."""

    def __init__(self) -> None:
        self.steps = 0
        self.grad_norm: float | None = None
        self.backend: str | None = None
        self.skips = SkipLog()
        self.tallies = Tallies()
        self._calls = 0
        self._pending: deque[_Pending] = deque()
        self._error: RuntimeError | None = None
        self._error_due = math.inf

    def record(self, result: Reading | Report, groups: Sequence[Group], policy: Policy) -> None:
        """Note a step. Raises for it or for an earlier one."""
        self._calls += 1
        if isinstance(result, Report):
            self.backend = result.backend
            due = self._calls if policy.nonfinite == "raise" else self._calls + _delay()
            self._collect_replays(due)
            self._pending.append(_Pending(policy, Download(result.values), _reader(result), due))
            if any(group.get("capturable") for group in groups):
                self.tallies.make_room(result.values.device, groups)
        else:
            norm, culprits, backend = result
            self.backend = backend or self.backend
            is_skip = found_nonfinite(result)
            if not (is_skip or self._pending or self._error):
                self.steps += 1
                self.grad_norm, self.skips.consecutive = norm, 0
                return
            outcome = partial(Outcome.of_one_step, norm, is_skip, culprits)
            self._pending.append(_Pending(policy, None, outcome, self._calls))

        self._take_in(groups, wait=policy.nonfinite == "raise")
        if self._error and (self._calls >= self._error_due or math.isinf(self._error_due)):
            # The steps still under way have the same cause, and must not raise again later.
            self._take_in(groups, wait=True)
            self._raise()

    def catch_up(self, groups: Sequence[Group], *, may_raise: bool = True) -> None:
        """Wait for all steps. An error is left for step() to raise, unless a graph replaces it."""
        had_error = self._error is not None
        self._collect_replays(math.inf)
        self._take_in(groups, wait=True)
        if self._error and may_raise and self.tallies.has_captured:
            self._raise()
        if self._error and not had_error:
            warn(f"step() is about to raise: {self._error}")

    def leave_state_behind(self, groups: Sequence[Group]) -> None:
        """Note that the state is being replaced. What went wrong with the old one is void."""
        self._collect_replays(math.inf)
        self._take_in(groups, wait=True)
        self._error = None
        if self.tallies.has_captured:
            warn("CUDA graphs of step() still use the state that was just replaced: capture again")

    def _raise(self) -> None:
        error, self._error = self._error, None
        assert error
        raise error

    def _collect_replays(self, due: float) -> None:
        self._pending.extend(_Pending(*replays, due) for replays in self.tallies.collect())

    def _take_in(self, groups: Sequence[Group], *, wait: bool) -> None:
        while self._pending:
            policy, download, read, due = self._pending[0]
            if download and not (wait or due <= self._calls or download.has_arrived()):
                return
            outcome = read(download.wait()) if download else read()
            self._pending.popleft()
            if not outcome.steps:
                continue
            self.steps += outcome.steps
            self.grad_norm = outcome.norm
            error = self.skips.record(outcome, groups, policy)
            if not self._error and (error or outcome.is_refused):
                self._error, self._error_due = error or UnusableError(_REFUSAL), due


def _delay() -> float:
    """Return how many steps late an error comes, or inf for whenever the news has arrived."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return _DISTRIBUTED_DELAY if is_distributed else math.inf


def _reader(report: Report) -> Callable[[NDArray[np.float64]], Outcome]:
    params, other_culprits = report.params, report.other_culprits

    def read(values: NDArray[np.float64]) -> Outcome:
        culprits: list[Tensor] = []
        if values[NONFINITE]:
            culprits = [*culprits_among(params, values[HEADER_SIZE::ROW_SIZE]), *other_culprits]
        outcome = Outcome.of_one_step(float(values[NORM]), bool(values[NONFINITE]), culprits)
        return outcome._replace(is_refused=bool(values[REFUSED]))

    return read
