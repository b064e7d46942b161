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
    """``coefficient * size ** exponent``, fitted to the logarithms. Call it with a size.

    Attributes:
        error: The largest relative distance of a point from the fit.
        points: The measured value at each size.
    """

    exponent: float
    coefficient: float
    error: float
    points: dict[float, float]

    def __call__(self, size: float) -> float:
        return float(self.coefficient * size**self.exponent)


@dataclass(frozen=True)
class Growth(Result):
    """A fit for each quantity, or None where it is not known or is 0 at some size.

    Attributes:
        flops: The total.
        memory: The peak, without what is there before the pass.
        time: The sum over the nodes.
    """

    flops: PowerLaw | None
    memory: PowerLaw | None
    time: PowerLaw | None

    def __str__(self) -> str:
        fits = ((name, fit) for name, fit in vars(self).items() if fit)
        return "\n".join(
            f"{name} grows as size^{fit.exponent:.2f}, within {fit.error:.0%}" for name, fit in fits
        )


def measure_growth(
    model: Callable[..., Any], inputs: Mapping[float, Any], **options: Any
) -> Growth:
    """Capture a model at several sizes, and fit how its FLOPs, memory and time grow.

    Args:
        model: As for :func:`~gradkeel.capture_graph`.
        inputs: The ``args`` for each size, such as a sequence's length. It takes two or more.
        **options: Those of ``capture_graph``. ``profile`` is on unless ``fake`` is.
    """
    sizes = list(inputs) if isinstance(inputs, Mapping) else []
    are_positive = all(isinstance(x, numbers.Real) and 0 < float(x) < np.inf for x in sizes)
    if len(sizes) < 2 or not are_positive:
        raise ValueError("inputs must be a dict from two or more positive sizes to their arguments")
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
