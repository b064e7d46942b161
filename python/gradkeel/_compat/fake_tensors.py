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
from torch.utils._python_dispatch import TorchDispatchMode

from gradkeel._compat.dispatch import Call
from gradkeel._compat.modules import swapping_tensors
from gradkeel._compat.profiling import LstmBuffers

NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)


class _CpuFallbacks(TorchDispatchMode):
    """Handles operators that work on real CPU tensors, but fail or differ on fake ones."""

    supports_higher_order_operators = True

    def __init__(self, fake: Callable[[Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake = fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", "") == "prim":
            return func(*args, **kwargs or {})
        call = Call(func, args, kwargs or {})
        if any(type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta for tensor in call.inputs):
            call = call.replacing(lambda x: self._fake(x) if x.is_meta else x)
        # The fake kernel accepts only bfloat16, as the GPU kernel does.
        if call.operator.name == "grouped_mm":
            left, right, *offsets = call.inputs
            shape = [left.size(-2), right.size(-1)]
            if left.dim() == right.dim():
                shape.insert(0, len(offsets[0] if left.dim() == 2 else left))
            return left.new_empty(shape)
        if call.operator.name == "mkldnn_rnn_layer":  # The fake kernel returns an empty workspace.
            *results, workspace = call.run()
            size = LstmBuffers.of(*call.inputs[:3]).saved if torch.is_grad_enabled() else 0
            return *results, workspace.new_empty(size)
        return call.run()


@contextlib.contextmanager
def faking(model: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """Swap the model's tensors for fake ones on the CPU, and yield the function that makes them.

    On the meta device, torch would choose other attention kernels.
    """
    made: dict[int, tuple[Tensor, Tensor]] = {}

    def fake(real: Tensor) -> Tensor:
        if real.layout != torch.strided or real.is_nested:
            raise ValueError(
                "fake=True supports only dense tensors, but the model or its inputs have a "
                f"{'nested' if real.is_nested else real.layout} tensor. Capture with fake=False"
            )
        if id(real) not in made:
            result = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cpu")
            if isinstance(real, nn.Parameter):
                result = nn.Parameter(result, real.requires_grad)
            made[id(real)] = real, result.requires_grad_(real.requires_grad)
        return made[id(real)][1]

    is_on_meta = torch.get_default_device().type == "meta"
    with (
        torch.device("cpu") if is_on_meta else contextlib.nullcontext(),
        FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        _CpuFallbacks(fake),
        swapping_tensors(model, torch.inference_mode(False)(fake)),
    ):
        yield fake
