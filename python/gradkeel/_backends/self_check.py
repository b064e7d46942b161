"""Comparing a GPU's kernels with plain torch on the CPU, on tensors made for the purpose."""

import math

import numpy as np
import torch
from torch import Tensor

from gradkeel._backends import cuda
from gradkeel._backends.gpu_report import NORM
from gradkeel._backends.plain import PlainBatch
from gradkeel._backends.residuals import exact_weights
from gradkeel._backends.rule import UNMEASURED, Part, Rule, clip_factor
from gradkeel._backends.summary import summarize_plain
from gradkeel._tensors import KERNEL_DTYPES, arithmetic_dtype

_RULE = Rule(0.1, 0.9, 0.999, 1e-8, 0.01, 0.1, 0.05, 0.05, 1e-6, True, True, True, True, False, 1)
# Less than a pack, a ragged tail, and several blocks.
_SIZES = (3, 1001, 20_011)
_MAX_NORM = 1.0


def find_fault(device: torch.device) -> str | None:
    """Return what the kernels get wrong on this GPU, or None. It waits for the GPU."""
    generator = torch.Generator().manual_seed(0)
    for dtype in KERNEL_DTYPES:
        tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        for name, actual, expected in _comparisons(device, dtype, generator):
            error = np.abs(actual - expected).max() / np.abs(expected).max()
            if not error <= tolerance:
                return f"{name} in {dtype} is off by {error:.2g}"
    return None


def _comparisons(
    device: torch.device, dtype: torch.dtype, generator: torch.Generator
) -> list[tuple[str, np.ndarray, np.ndarray]]:
    def random(size: int) -> Tensor:
        return torch.randn(size, dtype=dtype, device="cpu", generator=generator)

    weights = [random(size) for size in _SIZES]
    figures, _ = cuda.summarize(device, tuple(weight.to(device) for weight in weights))
    expected = np.stack([summarize_plain(weight) for weight in weights], axis=1)
    pairs = zip(figures.cpu().numpy()[:-1], expected[:-1], strict=True)
    comparisons = [("tensor_stats", 1 + ours, 1 + theirs) for ours, theirs in pairs]

    ours = [_new_part(weight.to(device)) for weight in weights]
    theirs = [_new_part(weight) for weight in weights]
    # The first step skips one tensor, and the second is clipped.
    for max_norm in (None, _MAX_NORM):
        kernels, plain = cuda.CudaBatch(device), PlainBatch()
        for index, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            padded = random(len(their.values) + 1)
            if max_norm is None and index == 1:
                padded[-2] = math.nan
            aligned_or_not = slice(1, None) if max_norm else slice(-1)
            kernels.add(our._replace(grad=padded.to(device)[aligned_or_not]))
            plain.add(their._replace(grad=padded[aligned_or_not]))
        report = kernels.step(max_norm)
        norm, _, _ = plain.measure()
        plain.update(clip_factor(norm, max_norm) if max_norm else 1.0)

    comparisons.append(("the norm", report[NORM].cpu().numpy(), np.array(norm)))
    for our, their in zip(ours, theirs, strict=True):
        actual = _results(our)
        comparisons += [(name, actual[name], value) for name, value in _results(their).items()]
    return comparisons


def _new_part(values: Tensor) -> Part:
    moment = torch.zeros_like(values, dtype=arithmetic_dtype(values.dtype))
    scalars = torch.tensor([0, UNMEASURED, 1, 1, UNMEASURED], dtype=torch.float64, device="cpu")
    scalars = scalars.to(values.device)
    state = {
        "step": scalars[0],
        "entropy_state": scalars[1:],
        "exp_avg": moment,
        "exp_avg_sq": moment.clone(),
    }
    if values.itemsize == 2:
        state["residual"] = torch.zeros_like(values, dtype=torch.int16)
    return Part(_RULE, values, values, values, state)


def _results(part: Part) -> dict[str, np.ndarray]:
    results = {key: value.cpu() for key, value in part.state.items()}
    values, residual = part.values.cpu(), results.pop("residual", None)
    results["a weight"] = values if residual is None else exact_weights(values, residual)
    return {name: value.double().numpy() for name, value in results.items()}
