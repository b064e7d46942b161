"""The back end in torch operations, for any device and any kind of tensor."""

from gradkeel._backends.torch_ops.batch import TorchBatch
from gradkeel._backends.torch_ops.blocks import in_slices, workspace_of_torch_backend
from gradkeel._backends.torch_ops.measure import measure_with_torch
from gradkeel._backends.torch_ops.moments import (
    LARGEST_NARROW_MOMENT,
    decode_moment,
    encode_moment,
    moment_values,
)
from gradkeel._backends.torch_ops.residuals import exact_weights

__all__ = [
    "LARGEST_NARROW_MOMENT",
    "TorchBatch",
    "decode_moment",
    "encode_moment",
    "exact_weights",
    "in_slices",
    "measure_with_torch",
    "moment_values",
    "workspace_of_torch_backend",
]
