"""measure_growth."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkeel._results import Result
from gradkeel._tracing import module_behind
from gradkeel.graph._capture.capture import capture_graph, lacks_values
from gradkeel.graph._sums import known_sum, timeline_of


@dataclass(frozen=True)
class PowerLaw(Result):
    """A fit of ``coefficient * size ** exponent``, by least squares on a log-log scale.

    Call it with a size to get the predicted amount.

    Attributes:
        exponent: The power of the size: 1 for linear growth, and 2 for quadratic growth.
        coefficient: The predicted amount at size 1.
        error: The largest relative difference between a measured amount and the fit.
        points: The measured amount at each size.
    """

    exponent: float
    coefficient: float
    error: float
    points: dict[float, float]

    def __call__(self, size: float) -> float:
        return float(self.coefficient * size**self.exponent)


@dataclass(frozen=True)
class Growth(Result):
    """How a model's costs grow with the size of its input.

    A field is None if the amount is unknown or 0 at any of the sizes.

    Attributes:
        flops: The fit of the total FLOPs.
        memory: The fit of the peak memory in bytes, without what was allocated before the pass.
        time: The fit of the sum of the nodes' times, in seconds.
    """

    flops: PowerLaw | None
    memory: PowerLaw | None
    time: PowerLaw | None

    def __str__(self) -> str:
        fits = ((name, fit) for name, fit in vars(self).items() if fit)
        return "\n".join(
            f"{name} grows as size^{fit.exponent:.2f} (largest error of the fit: {fit.error:.0%})"
            for name, fit in fits
        )


def measure_growth(
    model: Callable[..., Any], inputs: Mapping[float, Any], **options: Any
) -> Growth:
    """Capture a model at several input sizes, and fit how its FLOPs, memory and time grow.

    Args:
        model: A module or a function, as for :func:`~gradkeel.capture_graph`.
        inputs: A dict from a size, such as a sequence length, to the model's ``args`` at that size.
            It needs at least two sizes.
        **options: Keyword arguments for ``capture_graph``. ``profile`` defaults to True unless the
            model runs on fake tensors.

    Returns:
        A power law each for the FLOPs, the memory and the time.
    """
    sizes = list(inputs) if isinstance(inputs, Mapping) else []
    are_positive = all(isinstance(x, numbers.Real) and 0 < float(x) < np.inf for x in sizes)
    if len(sizes) < 2 or not are_positive:
        got = f"the sizes {sizes}" if isinstance(inputs, Mapping) else type(inputs).__name__
        raise ValueError(
            "inputs must be a dict that maps two or more positive sizes to the model's arguments, "
            f"such as {{64: x64, 128: x128}}; got {got}"
        )
    is_fake = options.get("fake") or lacks_values(module_behind(model), inputs)
    options.setdefault("profile", not is_fake)
    amounts = []
    for args in inputs.values():
        graph = capture_graph(model, args, **options)
        made = (value for value in graph.values if value.birth is not None)
        peak = max(timeline_of(made, len(graph)), default=0)
        amounts.append((known_sum(x.flops for x in graph), peak, known_sum(x.time for x in graph)))
    return Growth(*(_fit(sizes, column) for column in zip(*amounts, strict=True)))


def _fit(sizes: list[float], amounts: tuple[Any, ...]) -> PowerLaw | None:
    if not all(amounts):
        return None
    x, y = np.log(np.array([sizes, amounts], dtype=float))
    exponent, offset = np.polyfit(x, y, 1)
    error = np.abs(np.expm1(y - exponent * x - offset)).max()
    points = dict(zip(sizes, amounts, strict=True))
    return PowerLaw(float(exponent), float(np.exp(offset)), float(error), points)
