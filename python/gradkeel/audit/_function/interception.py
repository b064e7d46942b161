"""What happens inside a function, seen by running it again under a mode."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradkeel._tracing import Call, intercepting, is_readable, noticing_functions, tensors_in

_DETACHERS = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


def casts_made_by(run: Callable[[], object]) -> set[torch.dtype]:
    """Return the floating-point types, of 16 bits or more, that it converts others to."""
    found = set()

    def handle(call: Call) -> Any:
        result = call.run()
        if call.operator.name == "to_copy" and call.inputs[0].is_floating_point():
            found.add(result.dtype)
        return result

    with contextlib.suppress(Exception), intercepting(handle):
        run()
    return {dtype for dtype in found if dtype.is_floating_point and dtype.itemsize > 1}


def silently_untracked(run: Callable[[], list[Tensor]]) -> list[int]:
    """Return the outputs that an operation took out of the graph, without anyone's saying so.

    ``detach``, ``no_grad`` and ``mark_non_differentiable`` say so, and so does an operation whose
    other results are tracked.
    """
    dropped: dict[int, Tensor] = {}

    def notice(function: Any, args: tuple[Any, ...], result: Any) -> None:
        results = tensors_in(result)
        has_source = any(x.requires_grad or id(x) in dropped for x in tensors_in(args))
        is_silent = torch.is_grad_enabled() and function not in _DETACHERS
        if has_source and is_silent and not any(x.requires_grad for x in results):
            dropped.update({id(x): x for x in results})

    with noticing_functions(notice):
        outputs = run()
    return [index for index, output in enumerate(outputs) if id(output) in dropped]


@contextlib.contextmanager
def rounding_to(eps: float, generator: torch.Generator) -> Iterator[None]:
    """Round every operator's results at random to this precision, but keep their range."""
    units = 2.0 ** (1 - round(math.log2(eps)))

    def handle(call: Call) -> Any:
        result = call.run()
        for tensor in () if call.operator.is_view else call.results(result):
            is_dense = tensor.layout == torch.strided and is_readable(tensor)
            if is_dense and tensor.is_floating_point():
                mantissa, exponent = torch.frexp(tensor)
                chance = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
                rounded = torch.ldexp((mantissa * units + chance).floor() / units, exponent)
                tensor.data.copy_(rounded.where(rounded.isfinite(), tensor))
        return result

    with intercepting(handle):
        yield
