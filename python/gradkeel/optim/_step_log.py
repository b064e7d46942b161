"""The results of the steps so far. A GPU's results are recorded once they reach the host."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import Download
from gradkeel._errors import UnusableError, warn
from gradkeel._interrupts import STOP_SIGNALS, deferring_interrupts
from gradkeel.optim._capture import Tallies
from gradkeel.optim._driver import FIRST_L1, INVALID, NONFINITE, NORM, StepResult
from gradkeel.optim._settings import Group, Policy
from gradkeel.optim._skips import Outcome, SkipLog, culprits_among

_INVALID_ON_GPU = (
    "a step on the GPU did not update some parameters, because a value was out of range: either lr "
    "or betas, given as a tensor, or 'step' or 'entropy_state' in the optimizer state. This may "
    "refer to an earlier step, because step() does not synchronize. Correct lr and betas, or load "
    "an earlier checkpoint"
)


# Ranks receive their GPUs' results at different times, but must raise together. So they all raise
# this many steps late, and no rank queues more steps than this ahead of its GPU.
_DISTRIBUTED_DELAY = 16


class _Pending(NamedTuple):
    policy: Policy
    download: Download | None
    read: Callable[..., Outcome]
    due: float  # the call of record() that must read this result and raise its error, or inf


class StepLog:
    """The counts and the norm, as of the last step whose results have reached the host."""

    def __init__(self) -> None:
        self.steps = 0
        self.grad_norm: float | None = None
        self.backend: str | None = None
        self.skips = SkipLog()
        self.tallies = Tallies()
        self.calls = 0  # of record()
        self._pending: deque[_Pending] = deque()
        self._error: RuntimeError | None = None
        self._error_due = math.inf

    def record(self, result: StepResult, groups: Sequence[Group], policy: Policy) -> None:
        """Record a step, safely under Ctrl-C. It may raise for this step or an earlier step."""
        self.backend = result.backend or self.backend
        if type(result.norm) is float and not (result.nonfinite or self._pending or self._error):
            self.grad_norm, self.skips.consecutive = result.norm, 0
            self.steps, self.calls = self.steps + 1, self.calls + 1
            return
        with deferring_interrupts(STOP_SIGNALS):
            self._record_slowly(result, groups, policy)

    def _record_slowly(self, result: StepResult, groups: Sequence[Group], policy: Policy) -> None:
        self.calls += 1
        culprits = [
            param
            for batch, summary in zip(result.batches, result.summaries, strict=True)
            if not isinstance(summary.table, Tensor)
            for param in culprits_among(batch.params(), summary.table[:, 0])
        ]
        if isinstance(result.norm, Tensor):
            values, params = result.report()
            due = self.calls if policy.nonfinite == "raise" else self.calls + _delay()
            self._collect_replays(due)
            read = partial(_read_report, params, culprits)
            self._pending.append(_Pending(policy, Download(values), read, due))
            if any(group.get("capturable") for group in groups):
                self.tallies.make_room(values.device, groups)
        else:
            totals = np.array([result.norm, result.nonfinite, result.invalid], dtype=np.float64)
            read = partial(_read_report, [], culprits, totals)
            self._pending.append(_Pending(policy, None, read, self.calls))

        self._take_in(groups, wait=policy.nonfinite == "raise")
        if self._error and (self.calls >= self._error_due or math.isinf(self._error_due)):
            # The steps still under way have the same cause, and must not raise again later.
            self._take_in(groups, wait=True)
            self._raise()

    def catch_up(self, groups: Sequence[Group], *, may_raise: bool = True) -> None:
        """Wait for all steps to finish, and record their results.

        An error is left for step() to raise, unless step() has been captured in a CUDA graph and so
        may never be called again.
        """
        had_error = self._error is not None
        self._collect_replays(math.inf)
        self._take_in(groups, wait=True)
        if self._error and may_raise and self.tallies.has_captured:
            self._raise()
        if self._error and not had_error:
            warn(f"a later call of step() will raise this error: {self._error}")

    def leave_state_behind(self, groups: Sequence[Group]) -> None:
        """Drop any pending error, because the state that caused it is being replaced."""
        self._collect_replays(math.inf)
        self._take_in(groups, wait=True)
        self._error = None
        if self.tallies.has_captured:
            warn(
                "the optimizer state was replaced, but CUDA graphs that captured step() still use "
                "the old state: capture again"
            )

    def _raise(self) -> None:
        error, self._error = self._error, None
        assert error
        raise error

    def _collect_replays(self, due: float) -> None:
        self._pending.extend(_Pending(*replays, due) for replays in self.tallies.collect())

    def _take_in(self, groups: Sequence[Group], *, wait: bool) -> None:
        while self._pending:
            policy, download, read, due = self._pending[0]
            if download and not (wait or due <= self.calls or download.has_arrived()):
                return
            outcome = read(download.wait()) if download else read()
            self._pending.popleft()
            if not outcome.steps:
                continue
            self.steps += outcome.steps
            self.grad_norm = outcome.norm
            error = self.skips.record(outcome, groups, policy)
            if not self._error and (error or outcome.is_invalid):
                self._error, self._error_due = error or UnusableError(_INVALID_ON_GPU), due


def _delay() -> float:
    """Return how many steps late an error comes, or inf to raise once the result arrives."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return _DISTRIBUTED_DELAY if is_distributed else math.inf


def _read_report(
    params: list[Tensor], host_culprits: list[Tensor], values: NDArray[np.float64]
) -> Outcome:
    skips = int(values[NONFINITE] > 0)
    culprits = culprits_among(params, values[FIRST_L1:]) + host_culprits if skips else []
    return Outcome(float(values[NORM]), 1, skips, skips, culprits, bool(values[INVALID]))
