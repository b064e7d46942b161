"""Steps in CUDA graphs. A replay runs no Python, so steps and skips are counted on the GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends import Download, State
from gradkeel._distributed import local
from gradkeel._errors import UnusableError
from gradkeel._tensors import is_on_gpu
from gradkeel.optim._driver import FIRST_L1, INVALID, NONFINITE, NORM, StepResult
from gradkeel.optim._parameters import describe
from gradkeel.optim._settings import Group, Policy, read_rule
from gradkeel.optim._skips import Outcome, culprits_among
from gradkeel.optim._state import misfits

# The fields of a tally, whose counts restart whenever it is collected. After the header comes each
# gradient's L1 norm from the last replay that skipped. _CAPTURE says which capture that replay ran.
_STEPS, _SKIPS, _LAST_SKIPS, _INVALID, _NORM, _CAPTURE, _HEADER_SIZE = range(7)

_WARM_UP = "call step() once before the capture, as part of the warm-up"


class Tallies:
    """The device memory in which replays count, and what is needed to read it."""

    def __init__(self) -> None:
        self._spare: Tensor | None = None
        # Graphs write to these for as long as they live.
        self._in_use: list[Tensor] = []
        self._captures: list[tuple[list[Tensor], Policy]] = []

    @property
    def has_captured(self) -> bool:
        return bool(self._captures)

    def make_room(self, device: torch.device, groups: Sequence[Group]) -> None:
        """Allocate a tally before a capture. If the capture zeroed it, so would every replay."""
        if not self.has_room(device, groups):
            with torch.inference_mode(False):
                self._spare = torch.zeros(_size_for(groups), dtype=torch.float64, device=device)

    def has_room(self, device: torch.device, groups: Sequence[Group]) -> bool:
        spare = self._spare
        return spare is not None and spare.device == device and len(spare) >= _size_for(groups)

    def capture(self, result: StepResult, policy: Policy) -> None:
        """Add the counting of a step to the graph that is being captured."""
        tally, (values, params) = self._spare, result.report()
        assert tally is not None
        if not any(tally is used for used in self._in_use):
            self._in_use.append(tally)
        skipped = values[NONFINITE].clamp_max(1)
        tally[_STEPS].add_(1)
        tally[_SKIPS].add_(skipped)
        tally[_LAST_SKIPS].add_(1).mul_(skipped)
        tally[_INVALID].add_(values[INVALID])
        tally[_NORM].copy_(values[NORM])
        l1 = values[FIRST_L1:]
        blame = torch.cat([l1.new_full((1,), len(self._captures)), l1])
        kept = tally[_CAPTURE : _CAPTURE + len(blame)]
        torch.where(skipped > 0, blame, kept, out=kept)
        self._captures.append((params, policy))

    def collect(self) -> Iterator[tuple[Policy, Download, Callable[..., Outcome]]]:
        """Queue a copy of each tally to the host, and then reset its counts."""
        for tally in self._in_use:
            yield self._captures[-1][1], Download(tally), self._read
            tally[:_NORM].zero_()

    def _read(self, tally: NDArray[np.float64]) -> Outcome:
        params, _ = self._captures[int(tally[_CAPTURE])]
        steps, skips, last_skips, invalid = map(int, tally[:_NORM])
        culprits = culprits_among(params, tally[_HEADER_SIZE:]) if skips else []
        return Outcome(float(tally[_NORM]), steps, skips, last_skips, culprits, invalid > 0)


def check_capturable(
    groups: Sequence[Group], state: Mapping[Tensor, State], policy: Policy, tallies: Tallies
) -> None:
    """Raise RuntimeError if a replay of this step would not do what step() does."""
    if obstacle := _find_obstacle(groups, state, policy, tallies):
        raise UnusableError(f"cannot capture step() in a CUDA graph: {obstacle}")


def _find_obstacle(
    groups: Sequence[Group], state: Mapping[Tensor, State], policy: Policy, tallies: Tallies
) -> str | None:
    if not all(group.get("capturable") for group in groups):
        return "pass capturable=True to BGEAdam"
    if policy.nonfinite == "raise":
        return "nonfinite='raise' synchronizes with the GPU. Pass nonfinite='skip_step' instead"
    gpu = torch.device("cuda", torch.cuda.current_device())
    for index, group in enumerate(groups):
        if any(isinstance(x, Tensor) and x.device != gpu for x in (group["lr"], *group["betas"])):
            return (
                f"lr or betas of parameter group {index} is a tensor on another device, so replays "
                f"would not see it change. Move it to {gpu}"
            )
        rule = read_rule(group, index, wait=False)
        for param in group["params"]:
            if param.grad is None:
                continue
            if not all(is_on_gpu(x) and x.device == gpu for x in map(local, (param, param.grad))):
                return f"{describe(groups, param)} is not a plain tensor on {gpu}"
            if misfits(param, state.get(param, {}), rule):
                return (
                    f"the optimizer state of {describe(groups, param)} is missing or out of date, "
                    f"and every replay would create it again: {_WARM_UP}"
                )
    return None if tallies.has_room(gpu, groups) else _WARM_UP


def _size_for(groups: Sequence[Group]) -> int:
    return _HEADER_SIZE + sum(len(group["params"]) for group in groups)
