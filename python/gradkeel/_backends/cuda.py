"""The back end on the CUDA kernels: the only importer of their module, which a build may lack."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from gradkeel._backends import _cpu
from gradkeel._backends.download import is_capturing
from gradkeel._backends.kernels import KernelBatch
from gradkeel._backends.protocol import APPLIED_COLUMNS, COLUMNS, SUM_COLUMNS, GradSummary, Table

try:
    import gradkeel._backends._cuda as _cuda
except ModuleNotFoundError:
    _note = Path(_cpu.__file__).with_name("no_cuda.txt")
    _cause = f" ({_note.read_text('utf-8')})" if _note.exists() else ""
    WHY_ABSENT: str | None = f"gradkeel was built without its CUDA kernels{_cause}"
except ImportError as error:
    WHY_ABSENT = f"gradkeel's CUDA module does not load ({error})"
else:
    WHY_ABSENT = None


def has_cuda_kernels() -> bool:
    return WHY_ABSENT is None


def describe_cuda_build() -> str:
    """Return what the kernels were built for, or why there are none."""
    return WHY_ABSENT or _cuda.build_description()


class CudaBatch(KernelBatch["_cuda.Batch"]):
    """The parameters that the kernels step on one GPU."""

    __slots__ = ("_device", "_layout", "_scratch")

    def __init__(self, device: torch.device) -> None:
        self._batch = _cuda.Batch(device.index)
        self._write_backs = {}
        self._device = device

    def measure(self, with_stats: bool, allows_single_pass: bool = False) -> GradSummary:
        with torch.cuda.device(self._device):
            queue = self._start()
            if allows_single_pass and self._layout.wants_single_pass:
                table = _doubles(
                    self._device, len(self), len(COLUMNS if with_stats else SUM_COLUMNS)
                )
                self._layout.single_pass(queue, table.data_ptr(), with_stats)
            elif with_stats:
                table = _measure_stats(self._batch.lay_out_gradients(), len(self), self._device)
            else:
                table = _doubles(self._device, len(self), len(SUM_COLUMNS))
                self._layout.measure(queue, table.data_ptr())
            return self._conclude(queue, table)

    def update(self, table: Table, factors: float | Tensor) -> Table | None:
        assert isinstance(table, Tensor)
        with torch.cuda.device(self._device):
            table = table.contiguous()
            has_stats = table.size(1) > len(SUM_COLUMNS)
            applied = _doubles(self._device, len(self), len(APPLIED_COLUMNS)) if has_stats else None
            if not isinstance(factors, Tensor):
                factors = table.new_full((), factors)
            factors = factors.to(self._device).expand(len(self))
            address = 0 if applied is None else applied.data_ptr()
            self._layout.update(_queue(self._scratch), _rows(table), _rows(factors), address)
            self._finish_writing()
        return applied

    def measure_and_update(self) -> GradSummary:
        with torch.cuda.device(self._device):
            queue, table = self._start(), _doubles(self._device, len(self), len(SUM_COLUMNS))
            self._layout.measure_and_update(queue, table.data_ptr())
            self._finish_writing()
            return self._conclude(queue, table)

    def write_directions(self, rows: list[int], directions: list[Tensor]) -> None:
        with torch.cuda.device(self._device):
            self._batch.write_directions(self._layout, _queue(self._scratch), rows, directions)

    def follow_directions(
        self, rows: list[int], directions: list[Tensor], applied: Table | None
    ) -> None:
        address = applied.data_ptr() if isinstance(applied, Tensor) else 0
        with torch.cuda.device(self._device):
            queue = _queue(self._scratch)
            self._batch.follow_directions(self._layout, queue, rows, directions, address)
            self._write_back(rows)

    def _start(self) -> _cuda.Queue:
        self._layout = self._batch.lay_out()
        self._scratch = _upload(self._layout, self._device)
        return _queue(self._scratch)

    def _conclude(self, queue: _cuda.Queue, table: Tensor) -> GradSummary:
        totals = _doubles(self._device, 3)
        self._layout.conclude(queue, _rows(table), totals.data_ptr())
        return GradSummary(table, *totals.unbind())

    def _finish_writing(self) -> None:
        self._batch.mark_all_written()
        self._write_back()


def measure(device: torch.device, tensors: tuple[Tensor, ...]) -> tuple[Tensor, list[int]]:
    """As ``cpu.measure``, for one or more tensors on a GPU, where the table stays."""
    layout, declined = _cuda.lay_out_summary(device.index, tensors)
    with torch.cuda.device(device):
        return _measure_stats(layout, len(tensors), device), declined


def _measure_stats(layout: _cuda.SummaryLayout, rows: int, device: torch.device) -> Tensor:
    scratch, table = _upload(layout, device), _doubles(device, rows, len(COLUMNS))
    layout.measure(_queue(scratch), table.data_ptr())
    return table


def _doubles(device: torch.device, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64, device=device)


def _rows(table: Tensor) -> tuple[int, int]:
    return table.data_ptr(), table.stride(0)


def _queue(scratch: Tensor) -> _cuda.Queue:
    stream = torch.cuda.current_stream(scratch.device).cuda_stream
    return _cuda.Queue(scratch.device.index, stream, scratch.data_ptr())


def _upload(layout: _cuda.Layout, device: torch.device) -> Tensor:
    """Return scratch memory that starts with the layout's table.

    Torch's allocators reuse memory in stream order, so it may be dropped while kernels use it.
    """
    scratch = torch.empty(layout.scratch_bytes, dtype=torch.uint8, device=device)
    # A graph would repeat a copy from host memory that has long been reused.
    if layout.table_bytes <= _cuda.LAUNCH_ARGS_BYTES or is_capturing():
        layout.upload(_queue(scratch))
    else:
        table = torch.empty(layout.table_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        layout.copy_table(table.data_ptr())
        scratch[: layout.table_bytes].copy_(table, non_blocking=True)
    return scratch
