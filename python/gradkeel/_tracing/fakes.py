"""Running a model on tensors that have shapes and no memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)

NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)


@contextlib.contextmanager
def faking(model: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """Swap the model's tensors for fake ones on the CPU, and yield the function that makes them.

    On the meta device, torch would choose other attention kernels.
    """
    made: dict[int, tuple[Tensor, Tensor]] = {}

    def fake(real: Tensor) -> Tensor:
        if real.layout != torch.strided or real.is_nested:
            raise ValueError("fake=True takes dense tensors only: capture with fake=False")
        if id(real) not in made:
            twin = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cpu")
            if isinstance(real, nn.Parameter):
                twin = nn.Parameter(twin, real.requires_grad)
            made[id(real)] = real, twin.requires_grad_(real.requires_grad)
        return made[id(real)][1]

    tables: list[Any] = [
        table for x in model.modules() for table in (x._parameters, x._buffers, vars(x))
    ]
    swaps = [
        (table, key, x) for table in tables for key, x in table.items() if isinstance(x, Tensor)
    ]
    with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
        try:
            with torch.inference_mode(False):
                for table, key, real in swaps:
                    table[key] = fake(real)
            yield fake
        finally:
            for table, key, real in swaps:
                table[key] = real
