"""The SIMD kernels: the only user of their extension module."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from gradkeel._backends import _cpu
from gradkeel._backends._cpu import (
    Windows,
    available_instruction_sets,
    instruction_set,
    summarize,
    thread_count,
)
from gradkeel._backends.kernel_batch import KernelBatch
from gradkeel._backends.rule import Magnitudes, Reading

__all__ = [
    "NativeBatch",
    "Windows",
    "available_instruction_sets",
    "instruction_set",
    "summarize",
    "thread_count",
    "using_instruction_set",
]


class NativeBatch(KernelBatch[_cpu.Batch]):
    """The parameters that the CPU kernels take in one step."""

    __slots__ = ()

    def __init__(self) -> None:
        self._batch = _cpu.Batch()
        self._write_backs = []

    def observe(self) -> None:
        self._batch.observe()

    def observations(self) -> Tensor:
        return torch.from_numpy(self._batch.observations().T)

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
            if self._write_backs:
                self._write_back()


@contextlib.contextmanager
def using_instruction_set(name: str) -> Iterator[None]:
    """Run the kernels of one instruction set, in all threads, for the length of the block."""
    previous = instruction_set()
    _cpu.select_instruction_set(name)
    try:
        yield
    finally:
        _cpu.select_instruction_set(previous)


def why_isa_is_unusable() -> str | None:
    """Return what is wrong with the value that GRADKEEL_ISA had at import, or None."""
    return _isa_error


def check_isa() -> None:
    """Raise ValueError if GRADKEEL_ISA asks for kernels that this machine cannot run."""
    if _isa_error:
        raise ValueError(_isa_error)


# The error is kept for later, so that a command can import gradkeel and then explain it.
_isa_error: str | None = None
if _requested := os.environ.get("GRADKEEL_ISA", "").strip().lower():
    try:
        _cpu.select_instruction_set(_requested)
    except ValueError as error:
        _isa_error = f"GRADKEEL_ISA: {error}, or unset it"
