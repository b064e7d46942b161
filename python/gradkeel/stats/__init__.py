"""Statistics of many tensors from one read."""

from gradkeel.stats._tensor_stats import TensorStats, tensor_stats

__all__ = ["TensorStats", "tensor_stats"]
