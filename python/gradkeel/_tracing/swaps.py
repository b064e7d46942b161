"""Running a module on other tensors than its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn


@contextlib.contextmanager
def swapping_tensors(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace the parameters, buffers and tensor attributes of a model inside the block.

    Unlike with ``functional_call``, the block can take in the backward pass, in which a checkpoint
    reads them again.
    """
    tables: list[Any] = [
        table for x in model.modules() for table in (x._parameters, x._buffers, vars(x))
    ]
    swaps = [
        (table, key, x) for table in tables for key, x in table.items() if isinstance(x, Tensor)
    ]
    try:
        for table, key, own in swaps:
            table[key] = replace(own)
        yield
    finally:
        for table, key, own in swaps:
            table[key] = own
