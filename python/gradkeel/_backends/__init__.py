"""The back ends: CPU kernels, CUDA kernels and torch operations, behind one protocol."""

from gradkeel._backends.choice import (
    announce_fallback,
    check_gpus_of,
    why_no_kernel,
    why_no_kernels_on,
)
from gradkeel._backends.cpu import (
    CpuBatch,
    Windows,
    available_instruction_sets,
    check_isa,
    instruction_set,
    thread_count,
    using_instruction_set,
    why_isa_is_unusable,
)
from gradkeel._backends.cuda import CudaBatch, describe_cuda_build, has_cuda_kernels
from gradkeel._backends.download import Download, is_capturing
from gradkeel._backends.measuring import measure, measure_in_place
from gradkeel._backends.protocol import COLUMNS, Batch, GradSummary, LocalParam, State, Table
from gradkeel._backends.rule import HISTORY_START, Rule
from gradkeel._backends.state import (
    ELEMENT_KEYS,
    EXTRA_KEYS,
    MOMENTS,
    SCALE_KEYS,
    STATE,
    blocks_of,
    device_of_scalars,
    keys_of,
    new_entry,
    seed_for,
)
from gradkeel._backends.torch_ops import (
    LARGEST_NARROW_MOMENT,
    TorchBatch,
    decode_moment,
    encode_moment,
    exact_weights,
    in_slices,
    measure_with_torch,
    moment_values,
)

__all__ = [
    "COLUMNS",
    "ELEMENT_KEYS",
    "EXTRA_KEYS",
    "HISTORY_START",
    "LARGEST_NARROW_MOMENT",
    "MOMENTS",
    "SCALE_KEYS",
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
    "Windows",
    "announce_fallback",
    "available_instruction_sets",
    "blocks_of",
    "check_gpus_of",
    "check_isa",
    "decode_moment",
    "describe_cuda_build",
    "device_of_scalars",
    "encode_moment",
    "exact_weights",
    "has_cuda_kernels",
    "in_slices",
    "instruction_set",
    "is_capturing",
    "keys_of",
    "measure",
    "measure_in_place",
    "measure_with_torch",
    "moment_values",
    "new_entry",
    "seed_for",
    "thread_count",
    "using_instruction_set",
    "why_isa_is_unusable",
    "why_no_kernel",
    "why_no_kernels_on",
]
