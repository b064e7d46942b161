"""What BGEAdam tells about itself."""

from dataclasses import dataclass

from gradkeel._results import Result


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
