"""The SIMD kernels: the only importer of the extension module."""

import contextlib
import os
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gradkeel._backends import _cpu
from gradkeel._backends._cpu import (
    available_instruction_sets,
    instruction_set,
    summarize,
    thread_count,
)
from gradkeel._backends.rule import Magnitudes, Part, Reading, Rule, State
from gradkeel._backends.tensors import copy_values, same_order

__all__ = [
    "NativeBatch",
    "available_instruction_sets",
    "instruction_set",
    "summarize",
    "thread_count",
    "using_instruction_set",
]


class NativeBatch:
    """The parameters that the kernels take in one step."""

    __slots__ = ("_batch", "_write_backs")

    def __init__(self) -> None:
        self._batch = _cpu.Batch()
        self._write_backs: list[tuple[Tensor, Tensor]] = []

    def add_group(
        self, rule: Rule, params: list[Tensor], state: Mapping[Tensor, State]
    ) -> list[Tensor]:
        """Take the parameters that need no preparing. Return the others that have a gradient."""
        return self._batch.add_group(rule, tuple(params), state)

    def add(self, part: Part) -> None:
        """Take a checked parameter, through copies where its layout or its gradient's differs."""
        rule, param, home, grad, state = part
        model = state["exp_avg"]
        values = _laid_out_like(model, home, home.dtype)
        grad = _laid_out_like(model, grad, home.dtype if grad.dtype == home.dtype else model.dtype)
        if not self._batch.add(rule, param, param.numel(), values, grad, state):
            raise RuntimeError("the kernels cannot read a tensor's memory: pass backend='torch'")
        if values is not home:
            self._write_backs.append((home, values))

    def magnitudes(self) -> list[Magnitudes]:
        """Return what measure() found, in the order that the parameters were added."""
        return list(map(Magnitudes._make, self._batch.magnitudes()))

    def set_magnitudes(self, magnitudes: list[Magnitudes]) -> Reading:
        """Replace what measure() found."""
        self._batch.set_magnitudes(magnitudes)
        return self._batch.measure()

    def measure(self) -> Reading:
        return self._batch.measure()

    def update(self, clip: float) -> Reading:
        try:
            return self._batch.update(clip)
        finally:  # Ctrl-C arrives after the kernels, whose moments these copies must catch up with.
            for home, values in self._write_backs:
                home.detach().copy_(values)


def _laid_out_like(model: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Autograd can give a gradient of zeros that has no memory.
    is_real = tensor.data_ptr() != 0 and not tensor.is_neg()
    if is_real and tensor.dtype == dtype and same_order(tensor, model):
        return tensor
    return copy_values(torch.empty_like(model, dtype=dtype), tensor)


@contextlib.contextmanager
def using_instruction_set(name: str) -> Iterator[None]:
    """Run the kernels of one instruction set, in all threads, for the length of the block."""
    previous = instruction_set()
    _cpu.select_instruction_set(name)
    try:
        yield
    finally:
        _cpu.select_instruction_set(previous)


if _requested := os.environ.get("GRADKEEL_ISA", "").strip().lower():
    try:
        _cpu.select_instruction_set(_requested)
    except ValueError as error:
        raise ValueError(f"GRADKEEL_ISA: {error}, or unset it") from None
