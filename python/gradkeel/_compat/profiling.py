"""Torch's peak allocation, the internal buffers of its kernels, and its FLOP formulas."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.autograd.profiler import profile


def measure_peak(run: Callable[[], object]) -> int | None:
    """Return the most bytes that ``run`` holds at once, or None if a profiler is already on."""
    if _profiler_enabled():
        return None
    with profile(profile_memory=True, use_kineto=True) as profiler:
        run()
    assert profiler.kineto_results
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def uses_onednn_convolution(arguments: Mapping[str, Any]) -> bool:
    """Whether a CPU convolution, or its backward pass, runs in oneDNN with these arguments."""
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    operands = arguments["input"], arguments["weight"], None
    backend = torch._C._select_conv_backend(*operands, *(arguments[name] for name in names))
    return "Mkldnn" in str(backend)


class LstmBuffers(NamedTuple):
    """The bytes of oneDNN's buffers for one layer and direction of an LSTM.

    Attributes:
        gates: The gates of all time steps.
        states: The hidden and cell states, as inference keeps them.
        saved: The workspace that training keeps for the backward pass.
    """

    gates: int
    states: int
    saved: int

    @staticmethod
    def of(sequence: Tensor, input_weight: Tensor, hidden_weight: Tensor) -> "LstmBuffers":
        def padded(width: int) -> int:
            """Rows start at cache lines, and keep off multiples of 256 elements."""
            whole = -(width // -(line := 64 // sequence.itemsize)) * line
            return (whole + line * (whole % 256 == 0)) * sequence.itemsize

        steps, batch, _ = sequence.shape
        hidden = hidden_weight.size(1)
        widest, cells = padded(max(input_weight.size(1), hidden)), hidden * sequence.itemsize
        gates, rows = steps * batch * padded(4 * hidden), 2 * (steps + 1) * batch
        saved = gates + steps * batch * padded(hidden) + rows * (3 * widest + 2 * cells)
        return LstmBuffers(gates, rows * (widest + cells), saved)


def registered_flop_formula(operator: Any) -> Any:
    """Return a function of the operator's arguments and ``out_val``, or None."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(getattr(operator, "overloadpacket", None))
