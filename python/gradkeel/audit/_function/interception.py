"""Observes or perturbs the operators inside a function, by running it under a torch mode."""

import contextlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkeel._tracing import (
    Call,
    intercepting,
    is_readable,
    noticing_functions,
    noticing_host_reads,
    tensors_in,
)

_DETACHERS = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_ELEMENTS_PER_OPERATOR, _LOOP_STEPS_PER_OPERATOR = 1000, 10


def casts_made_by(run: Callable[[], object]) -> set[torch.dtype]:
    """Return the floating-point dtypes, of 16 bits or more, that ``run`` casts other floats to."""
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
    """Return the indices of the outputs that an operation dropped from the graph unasked.

    ``detach``, ``no_grad`` and ``mark_non_differentiable`` are deliberate, and do not count. Nor
    does an operation whose other results require a gradient.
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


def clamps_out_of_sight(run: Callable[[], object], *, has_custom_backward: bool) -> bool:
    """Whether ``run`` clamps under ``no_grad``, so that the gradient ignores it on purpose.

    The whole forward pass of an autograd Function runs under ``no_grad``. So with a custom backward
    pass, only a clamp that writes to a tensor that requires a gradient counts.
    """
    found: list[bool] = []

    def handle(call: Call) -> Any:
        if call.operator.name.startswith("clamp") and not torch.is_grad_enabled():
            found.append(not has_custom_backward or any(x.requires_grad for x in call.written))
        return call.run()

    with contextlib.suppress(Exception), intercepting(handle):
        run()
    return any(found)


class Work(NamedTuple):
    """What a call costs, in units of one small operator, and the size of its largest result."""

    for_operators: float
    for_elements: float
    largest: int


def work_done_by(run: Callable[[], object]) -> Work:
    operators, sizes = 1, [1]

    def handle(call: Call) -> Any:
        nonlocal operators
        result = call.run()
        operators += 1
        if not call.operator.is_view:
            sizes.extend(x.numel() for x in tensors_in(result))
        return result

    def notice(method: str, tensor: Tensor) -> None:
        nonlocal operators
        if method == "tolist":  # A loop in Python follows, which calls no operator.
            operators += tensor.numel() // _LOOP_STEPS_PER_OPERATOR

    with intercepting(handle), noticing_host_reads(notice):
        run()
    return Work(operators, sum(sizes) / _ELEMENTS_PER_OPERATOR, max(sizes))


def rounding_to(eps: float, generator: torch.Generator) -> AbstractContextManager[None]:
    """Round every operator's results at random to this precision, but keep their range."""
    units = 2.0 ** (1 - round(math.log2(eps)))

    def rounded(_: Call, tensor: Tensor) -> Tensor:
        mantissa, exponent = torch.frexp(tensor)
        chance = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
        moved = torch.ldexp((mantissa * units + chance).floor() / units, exponent)
        return moved.where(moved.isfinite(), tensor)

    return _changing_results(rounded)


def with_rounding_errors(generator: torch.Generator) -> AbstractContextManager[None]:
    """Move every operator's results by their last digit, even those that came out exact."""

    def moved(_: Call, tensor: Tensor) -> Tensor:
        signs = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor)
        return tensor * (1 + torch.finfo(tensor.dtype).eps * signs)

    return _changing_results(moved)


def filling_empty_tensors(value: float) -> AbstractContextManager[None]:
    """Fill the results of ``empty``, since unwritten memory may look right by chance."""
    return _changing_results(
        lambda call, x: torch.full_like(x, value) if "empty" in call.operator.name else x
    )


def _changing_results(change: Callable[[Call, Tensor], Tensor]) -> AbstractContextManager[None]:
    def handle(call: Call) -> Any:
        result = call.run()
        for tensor in () if call.operator.is_view else call.results(result):
            is_dense = tensor.layout == torch.strided and is_readable(tensor)
            if is_dense and tensor.is_floating_point():
                tensor.data.copy_(change(call, tensor))
        return result

    return intercepting(handle)
