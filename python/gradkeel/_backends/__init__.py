"""The back ends: CPU kernels, CUDA kernels and torch operations, behind one protocol."""

from gradkeel._backends import cpu, cuda, torch_ops
from gradkeel._backends.choice import (
    announce_fallback,
    check_gpus_of,
    why_no_kernel,
    why_no_kernels_on,
)
from gradkeel._backends.cpu import CpuBatch
from gradkeel._backends.cuda import CudaBatch
from gradkeel._backends.download import Download, is_capturing
from gradkeel._backends.measuring import measure, measure_in_place
from gradkeel._backends.protocol import COLUMNS, Batch, GradSummary, LocalParam, State, Table
from gradkeel._backends.rule import HISTORY_START, Rule
from gradkeel._backends.state import (
    ELEMENT_KEYS,
    EXTRA_KEYS,
    MOMENTS,
    STATE,
    device_of_scalars,
    new_entry,
)
from gradkeel._backends.torch_ops import TorchBatch, exact_weights

__all__ = [
    "COLUMNS",
    "ELEMENT_KEYS",
    "EXTRA_KEYS",
    "HISTORY_START",
    "MOMENTS",
    "STATE",
    "Batch",
    "CpuBatch",
    "CudaBatch",
    "Download",
    "GradSummary",
    "LocalParam",
    "Rule",
    "State",
    "Table",
    "TorchBatch",
    "announce_fallback",
    "check_gpus_of",
    "cpu",
    "cuda",
    "device_of_scalars",
    "exact_weights",
    "is_capturing",
    "measure",
    "measure_in_place",
    "new_entry",
    "torch_ops",
    "why_no_kernel",
    "why_no_kernels_on",
]
