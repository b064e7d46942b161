"""The figures of tensor_stats in plain torch operations."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkeel._backends.rule import Magnitudes
from gradkeel._tensors import arithmetic_dtype

# In the order of Figures in csrc/core/summary.h.
FIGURES = ("norm", "l1", "mean", "std", "min", "max", "entropy", "zeros", "nonfinite")


def unit_scale(bound: float, dtype: torch.dtype) -> float:
    """Return a power of two that brings values up to ``bound`` near 1, itself safe in ``dtype``."""
    limit = 126 if dtype == torch.float32 else 1022
    return math.ldexp(1.0, min(max(-math.frexp(bound)[1], -limit), limit))


def measure(tensor: Tensor) -> Magnitudes:
    """Return the tensor's magnitudes, with sums that cannot overflow on the way."""
    magnitude = tensor.to(arithmetic_dtype(tensor.dtype)).abs()
    peak = float(magnitude.max()) if tensor.numel() else 0.0
    if peak == 0:
        return Magnitudes()
    if not math.isfinite(peak):
        return Magnitudes(peak, peak, math.nan)
    scale = unit_scale(peak, magnitude.dtype)
    magnitude.mul_(scale)
    l1 = float(magnitude.sum())
    squares = float(magnitude.square().sum())
    logs = magnitude.clamp_min(torch.finfo(magnitude.dtype).tiny).log_()
    mean_log = float(logs.mul_(magnitude).sum()) / l1 - math.log(scale)
    return Magnitudes(l1 / scale, math.sqrt(squares) / scale, mean_log)


@torch.no_grad()
def summarize_plain(tensor: Tensor) -> NDArray[np.float64]:
    """Return the figures of a tensor from torch operations."""
    if tensor.numel() == 0:
        return np.array([0, 0, math.nan, math.nan, math.nan, math.nan, 0, 0, 0])
    values = tensor.to(arithmetic_dtype(tensor.dtype))
    magnitudes = measure(values)
    scale = unit_scale(magnitudes.norm, values.dtype)
    scaled = values * scale
    pivot = scaled.mean()
    # The mean is rounded to the values' type: what it missed shows in the deviations.
    deviations = scaled - pivot
    offset = float(deviations.mean()) if math.isfinite(magnitudes.norm) else 0.0
    variance = max(float(deviations.square().mean()) - offset**2, 0.0)
    return np.array(
        [
            magnitudes.norm,
            magnitudes.l1,
            (float(pivot) + offset) / scale,
            math.sqrt(variance) / scale,
            float(values.min()),
            float(values.max()),
            magnitudes.entropy(values.numel()),
            float((values == 0).sum()),
            float((~values.isfinite()).sum()),
        ]
    )
