"""Statistics of many tensors from one pass over their memory."""

from gradkeel.stats._tensor_stats import TensorStats, tensor_stats

__all__ = ["TensorStats", "tensor_stats"]
