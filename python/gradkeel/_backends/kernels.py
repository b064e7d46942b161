"""Handing parameters to the kernels of either extension module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor

from gradkeel._backends.protocol import LocalParam, MuonParam, State
from gradkeel._backends.rule import Rule
from gradkeel._errors import UnusableError
from gradkeel._tensors import arithmetic_dtype, copy_values, same_order

if TYPE_CHECKING:
    from gradkeel._backends import _cpu, _cuda

_Slots = TypeVar("_Slots", "_cpu.Batch", "_cuda.Batch")


class KernelBatch(Generic[_Slots]):
    """The parameters that one device's kernels take in one step."""

    __slots__ = ("_batch", "_write_backs")

    backend = "native"

    _batch: _Slots
    _write_backs: dict[int, tuple[Tensor, Tensor]]

    def __len__(self) -> int:
        return len(self._batch)

    def params(self) -> list[Tensor]:
        return self._batch.params()

    def muon_params(self) -> list[MuonParam]:
        return list(map(MuonParam._make, self._batch.muon_params()))

    def add_group(
        self, rule: Rule, params: list[Tensor], state: Mapping[Tensor, State]
    ) -> list[Tensor]:
        """Take the parameters that need no preparing. Return the others that have a gradient."""
        return self._batch.add_group(rule, tuple(params), state)

    def add_as_it_is(self, local: LocalParam) -> bool:
        """Take a parameter, checked or not, if it needs no preparing. Return whether it did."""
        rule, param, values, grad, state, first_element = local
        return self._batch.add(rule, param, param.numel(), values, grad, state, first_element)

    def add(self, local: LocalParam) -> None:
        """Take a checked parameter, through copies where its layout or its gradient's differs."""
        if self.add_as_it_is(local):
            return
        home, grad, state = local.values, local.grad, local.state
        grad_dtype = home.dtype if grad.dtype == home.dtype else arithmetic_dtype(home.dtype)
        values = _laid_out_like(state["exp_avg"], home, home.dtype)
        grad = _laid_out_like(state["exp_avg"], grad, grad_dtype)
        if not self.add_as_it_is(local._replace(values=values, grad=grad)):
            raise UnusableError(
                "the native kernels cannot read the memory of a parameter, its gradient or its "
                "optimizer state: pass backend='torch' to BGEAdam"
            )
        if values is not home:
            self._write_backs[len(self) - 1] = home, values

    def _write_back(self, rows: Iterable[int] | None = None) -> None:
        for row in filter(self._write_backs.__contains__, rows or self._write_backs):
            home, values = self._write_backs[row]
            home.detach().copy_(values)


def _laid_out_like(model: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Autograd can give a gradient of zeros that has no memory.
    is_real = tensor.data_ptr() != 0 and not tensor.is_neg()
    if is_real and tensor.dtype == dtype and same_order(tensor, model):
        return tensor
    return copy_values(torch.empty_like(model, dtype=dtype), tensor)
