"""The demo's second part: the time and the state of ``step()`` on tensors too large for a cache."""

import statistics
import time

import torch
from torch.optim import Optimizer

from gradkeel.optim import BGEAdam

# The weight matrices of four of GPT-2's blocks.
SHAPES = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 4
ROUNDS = 15


def race_on_large_tensors() -> dict[str, dict[str, float]]:
    """Return each optimizer's median step time and bytes of state. Fused AdamW comes first."""
    params = [torch.randn(shape) for shape in SHAPES]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizers: dict[str, Optimizer] = {"fused AdamW": torch.optim.AdamW(params, fused=True)}
    for bits in (16, 8):
        name = f"BGEAdam(single_pass=True, state_bits={bits})"
        optimizers[name] = BGEAdam(params, single_pass=True, state_bits=bits)

    seconds: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(ROUNDS + 1):
        for name, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.step()
            seconds[name].append(time.perf_counter() - start)
    # The first step allocates the state, so it is left out.
    return {
        name: {"step_seconds": statistics.median(seconds[name][1:]), "state_bytes": _state_bytes(x)}
        for name, x in optimizers.items()
    }


def _state_bytes(optimizer: Optimizer) -> int:
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
