"""The back end on the SIMD kernels: the only user of their extension module."""

import contextlib
import os
from collections.abc import Iterator

from torch import Tensor

from gradkeel._backends import _cpu
from gradkeel._backends._cpu import Windows as Windows
from gradkeel._backends._cpu import available_instruction_sets as available_instruction_sets
from gradkeel._backends._cpu import instruction_set as instruction_set
from gradkeel._backends._cpu import measure as measure
from gradkeel._backends._cpu import thread_count as thread_count
from gradkeel._backends.kernels import KernelBatch
from gradkeel._backends.protocol import CHANGE_COLUMNS, GradSummary, Table


class CpuBatch(KernelBatch[_cpu.Batch]):
    """The parameters that the CPU kernels step.

    Called again after an interrupt, its methods finish the step and update nothing twice. Muon's
    stages must not be interrupted.
    """

    __slots__ = ()

    def __init__(self) -> None:
        self._batch = _cpu.Batch()
        self._write_backs = {}

    def is_updated(self) -> bool:
        return self._batch.is_updated()

    def measure(self, with_stats: bool, allows_single_pass: bool = False) -> GradSummary:
        return tuple.__new__(GradSummary, self._batch.measure(with_stats, allows_single_pass))

    def update(self, table: Table, factors: float | Tensor) -> Table | None:
        each: Table | float = factors
        if not isinstance(factors, float):
            # An empty batch must not wait for a GPU's factor.
            each = factors.cpu().expand(len(self)).numpy() if len(self) else 1.0
        applied = self._batch.update(table, each)
        self._write_back()
        return applied

    def measure_and_update(self) -> GradSummary:
        fields = self._batch.measure_and_update()
        if self._write_backs:
            self._write_back()
        return tuple.__new__(GradSummary, fields)

    def write_directions(self, rows: list[int], directions: list[Tensor]) -> None:
        self._batch.write_directions(rows, directions)

    def follow_directions(
        self, rows: list[int], directions: list[Tensor], applied: Table | None
    ) -> None:
        changes = self._batch.follow_directions(rows, directions)
        if applied is not None:
            applied[rows, -len(CHANGE_COLUMNS) :] = changes
        self._write_back(rows)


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
