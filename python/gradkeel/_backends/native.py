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
from gradkeel._backends.rule import Reading, Rule, State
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

    def add(self, rule: Rule, param: Tensor, grad: Tensor, state: State) -> None:
        """Take a checked parameter, through copies where its layout or its gradient's differs."""
        values = _laid_out_like(state["exp_avg"], param)
        grad = _laid_out_like(state["exp_avg"], grad)
        if not self._batch.add(rule, param, values, grad, state):
            raise RuntimeError("the kernels cannot read a tensor's memory: pass backend='torch'")
        if values is not param:
            self._write_backs.append((param, values))

    def measure(self) -> Reading:
        return self._batch.measure()

    def update(self, clip: float) -> Reading:
        try:
            return self._batch.update(clip)
        finally:  # Ctrl-C arrives after the kernels, whose moments these copies must catch up with.
            for param, values in self._write_backs:
                param.detach().copy_(values)


def _laid_out_like(model: Tensor, tensor: Tensor) -> Tensor:
    # Autograd can give a gradient of zeros that has no memory.
    is_real = tensor.data_ptr() != 0 and not tensor.is_neg()
    if is_real and tensor.dtype == model.dtype and same_order(tensor, model):
        return tensor
    return copy_values(torch.empty_like(model), tensor)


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
