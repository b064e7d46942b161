"""Comparing a GPU's kernels with plain torch on the CPU, on tensors made for the purpose."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradkeel._backends import cuda, torch_ops
from gradkeel._backends.protocol import Batch, LocalParam
from gradkeel._backends.rule import Rule
from gradkeel._backends.state import new_state
from gradkeel._tensors import KERNEL_DTYPES

_RULE = Rule(lr=0.1, max_entropy_history=1)
_OTHER_RULES = (
    *(("a single pass", _RULE._replace(single_pass=True, state_bits=bits)) for bits in (16, 8)),
    *(("Muon", _RULE._replace(lr=1.0, update="muon", state_bits=x).for_muon()) for x in (32, 8)),
)
# Less than a pack, a ragged tail, and several blocks.
_SIZES = (3, 1001, 20_011)


def find_fault(device: torch.device) -> str | None:
    """Return what the kernels get wrong on this GPU, or None. It waits for the GPU."""
    for dtype in KERNEL_DTYPES:
        tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        pairs = zip(_results(device, dtype), _results(torch.device("cpu"), dtype), strict=True)
        for (name, actual), (_, expected) in pairs:
            error = (actual.cpu().double() - expected).abs().max() / expected.abs().max()
            if not error <= tolerance:
                return f"{name} in {dtype} is off by {error:.2g}"
    for (name, rule), dtype in itertools.product(_OTHER_RULES, (torch.float32, torch.bfloat16)):
        actual, expected = (_three_steps(x, dtype, rule) for x in (device, torch.device("cpu")))
        # Both draw the same random bits, but a last bit can tip the rounding of a few elements.
        if not (error := (actual - expected).abs().mean()) <= 1e-4:
            return f"{name} with {rule.state_bits}-bit state in {dtype} is off by {error:.2g}"
    return None


def _three_steps(device: torch.device, dtype: torch.dtype, rule: Rule) -> Tensor:
    """Return the weights after three steps.

    With ``single_pass``, only the first step measures the gradient before updating. Muon's
    directions are not orthogonalized, because torch does that and not our kernels.
    """
    generator = torch.Generator().manual_seed(0)
    weights, *grads = (
        torch.randn(8300, dtype=dtype, device="cpu", generator=generator).to(device)
        for _ in range(4)
    )
    state = new_state(weights, rule)
    for grad in grads:
        batch = _batch_on(device)
        batch.add(LocalParam(rule, weights, weights, grad, state))
        batch.measure_and_update()
        if rule.is_muon:
            directions = [torch.empty_like(weights, dtype=torch.bfloat16)]
            batch.write_directions([0], directions)
            batch.follow_directions([0], directions, None)
    return weights.cpu().double()


def _batch_on(device: torch.device) -> Batch:
    return cuda.CudaBatch(device) if device.type == "cuda" else torch_ops.TorchBatch()


def _results(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield named results: the kernels' on a GPU, and those of torch operations on the CPU."""
    generator, is_gpu = torch.Generator().manual_seed(0), device.type == "cuda"

    def random(size: int) -> Tensor:
        return torch.randn(size, dtype=dtype, device="cpu", generator=generator).to(device)

    weights = tuple(map(random, _SIZES))
    table = (
        cuda.measure(device, weights)[0]
        if is_gpu
        else torch_ops.measure_with_torch(weights, True, False)
    )
    yield from (("tensor_stats", 1 + column) for column in _as_tensor(table).T)

    params = [LocalParam(_RULE, x, x, x, new_state(x, _RULE)) for x in weights]
    # The first step skips one tensor. The second is scaled, and has gradients that are misaligned.
    for is_first in True, False:
        batch = _batch_on(device)
        for index, local in enumerate(params):
            padded = random(len(local.values) + 1)
            if is_first and index == 1:
                padded[-2].fill_(math.nan)
            batch.add(local._replace(grad=padded[:-1] if is_first else padded[1:]))
        if is_first:
            batch.measure_and_update()
        else:
            summary = batch.measure(with_stats=False)
            batch.update(summary.table, 0.01)

    yield "the norm", _as_tensor(summary.norm)
    for _, _, values, _, state, _ in params:
        residual = state.pop("residual", None)
        yield from state.items()
        yield "a weight", values if residual is None else torch_ops.exact_weights(values, residual)


def _as_tensor(values: object) -> Tensor:
    return (
        values
        if isinstance(values, Tensor)
        else torch.tensor(values, dtype=torch.float64, device="cpu")
    )
