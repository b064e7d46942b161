"""The back end in torch operations, for any device and any kind of tensor."""

from gradkeel._backends.torch_ops.batch import TorchBatch
from gradkeel._backends.torch_ops.measure import measure_with_torch
from gradkeel._backends.torch_ops.residuals import exact_weights

__all__ = ["TorchBatch", "exact_weights", "measure_with_torch"]
