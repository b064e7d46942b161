"""The statistics that BGEAdam reports about itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradkeel._backends import HISTORY_START, MOMENTS, SCALE_KEYS
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import local
from gradkeel._results import Result
from gradkeel.optim._state import PIECES_KEY


@dataclass(frozen=True)
class EntropyStats(Result):
    """The entropy of the gradients, in nats, over the recent steps of all parameters.

    Every field is None before the first step.

    Attributes:
        min: The lowest entropy of any parameter's gradient in those steps.
        max: The highest entropy.
        mean: The mean over all parameters and those steps.
    """

    min: float | None
    max: float | None
    mean: float | None


@dataclass(frozen=True)
class MemoryUsage(Result):
    """The size of the optimizer state on this rank.

    Attributes:
        tensors: The number of parameter tensors that have optimizer state.
        parameters: The total number of elements in those tensors.
        moment_bytes: The size of ``exp_avg`` and ``exp_avg_sq``, including the scales of 8-bit
            moments.
        total_bytes: The size of all state: the moments, step counts, entropy histories and the
            rounding residuals of 16-bit weights.
    """

    tensors: int
    parameters: int
    moment_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class PerformanceStats(Result):
    """Step counts since the optimizer was created or reset, and the back end that it uses.

    Attributes:
        steps: The number of optimizer steps, including skipped steps.
        skips: The number of steps that found NaN or inf in a gradient.
        backend: The back end of the last step: ``"native"``, ``"torch"`` or ``"mixed"``. Before the
            first step, it is the back end that the parameters are expected to use.
        instruction_set: The instruction set of the native CPU kernels, such as ``"avx2"``. It is
            ``"cuda"`` if all parameters are on GPUs, and None if no native kernel is in use.
        threads: The number of CPU threads that a step on a large model uses.
    """

    steps: int
    skips: int
    backend: str
    instruction_set: str | None
    threads: int


def entropy_in(states: Mapping[Tensor, Any]) -> EntropyStats:
    scalars = [value for key, value in _tensors_in(states) if key == "entropy_state"]
    rings = [each[HISTORY_START:].cpu() for each in scalars if has_values(each)]
    entropies = [value for ring in rings for value in ring.tolist() if value >= 0]
    if not entropies:
        return EntropyStats(None, None, None)
    return EntropyStats(min(entropies), max(entropies), sum(entropies) / len(entropies))


def memory_of(states: Mapping[Tensor, Any]) -> MemoryUsage:
    params = [param for param, state in states.items() if state]
    sizes = [(key, local(value).nbytes) for key, value in _tensors_in(states)]
    moment_keys = {*MOMENTS, *SCALE_KEYS.values()}
    return MemoryUsage(
        tensors=len(params),
        parameters=sum(local(param).numel() for param in params),
        moment_bytes=sum(size for key, size in sizes if key in moment_keys),
        total_bytes=sum(size for _, size in sizes),
    )


def _tensors_in(states: Mapping[Tensor, Any]) -> Iterator[tuple[str, Tensor]]:
    for state in states.values():
        for part in (state, *state.get(PIECES_KEY, ())):
            yield from ((key, value) for key, value in part.items() if isinstance(value, Tensor))
