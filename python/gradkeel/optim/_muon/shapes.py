"""Which matrices a parameter consists of."""

from torch import Tensor

from gradkeel._backends import Rule


def looks_like_stack(param: Tensor) -> bool:
    """Tell stacked experts from the filters of a Conv1d, which are many and short."""
    return param.ndim == 3 and param.size(-1) >= param.size(0)


def is_stack(param: Tensor, rule: Rule) -> bool:
    """Whether each index of the first dimension has a matrix of its own."""
    return looks_like_stack(param) if rule.stacked is None else rule.stacked and param.ndim > 2


def matrix_shape(param: Tensor, is_stack: bool) -> tuple[int, int]:
    """Return the rows and columns of each matrix. A filter is flattened into a row."""
    shape = param.shape[1:] if is_stack else param.shape
    return shape[0], shape[1:].numel()
