"""What BGEAdam tells about itself."""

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
    """Gradient entropy in nats, over the recent steps of all tensors. None before any step."""

    min: float | None
    max: float | None
    mean: float | None


@dataclass(frozen=True)
class MemoryUsage(Result):
    """The optimizer's state.

    Attributes:
        tensors: Parameter tensors that have state.
        parameters: Their elements.
        moment_bytes: The size of ``exp_avg`` and ``exp_avg_sq``, with any scales of theirs.
        total_bytes: That, with step counts, entropy histories and the residuals of 16-bit weights.
    """

    tensors: int
    parameters: int
    moment_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class PerformanceStats(Result):
    """What the optimizer has done since it was made or reset, and on what.

    Attributes:
        steps: Calls of ``step()``, skipped ones included.
        skips: Those that met a NaN or inf gradient.
        backend: ``"native"``, ``"torch"`` or ``"mixed"``: what the last step ran on, or before
            one, what the parameters call for.
        instruction_set: That of the native kernels, or ``"cuda"`` if all parameters are on GPUs;
            None if they are not in use.
        threads: How many a large step uses.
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
