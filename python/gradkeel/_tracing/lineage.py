"""Which parameters a value was computed from, and where autograd lost sight of them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from gradkeel._tracing.calls import Call, tensors_in
from gradkeel._tracing.sites import Site, is_differentiated
from gradkeel._tracing.storages import StorageNotes


class Cut(NamedTuple):
    """Where a gradient stops, and a phrase for what stops it."""

    site: Site
    cause: str


@dataclasses.dataclass
class _Descent:
    parameters: int = 0  # One bit for each.
    cut: Cut | None = None  # The first on the way here.
    detached: Cut | None = None  # Autograd detaches what it saves, so this alone means nothing.


class Lineage:
    """Follows the trainable parameters through a forward pass, by value and not by autograd."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._names = list(parameters)
        self._descents = StorageNotes[_Descent]()
        self._bits = {id(param): 1 << index for index, param in enumerate(parameters.values())}
        self._host_reads: list[tuple[complex, _Descent]] = []
        self._first_uses: dict[int, Cut] = {}

    def follow(self, call: Call, site: Site, result: object) -> None:
        name = call.operator.name
        if call.operator.uses_shape_only:
            return
        descents = [self._descent(tensor, site) for tensor in call.inputs]
        parameters = 0
        for descent in descents:
            parameters |= descent.parameters
        if not parameters:
            return
        if name == "detach" and call.inputs[0].requires_grad:
            known = self._descents.get(call.inputs[0]) or descents[0]
            detached = Cut(site, "detach() or .data")
            self._descents[call.inputs[0]] = dataclasses.replace(known, detached=detached)
            return
        cut = next((descent.cut for descent in descents if descent.cut), None)
        if isinstance(result, float | int | complex):
            self._host_reads.append((result, _Descent(parameters, cut or Cut(site, "item()"))))
        if call.operator.is_view:  # It shares the notes on its memory, which a parameter lacks.
            if id(call.inputs[0]) in self._bits:
                self._descents[call.inputs[0]] = _Descent(parameters)
            return
        for tensor in tensors_in(result) + call.written:
            self._descents[tensor] = _Descent(parameters, cut or _cut_by(call, site, tensor))
        if untracked := _untracked(call, site):
            for tensor in call.inputs:
                if id(tensor) in self._bits or id(tensor._base) in self._bits:
                    self._first_uses.setdefault(self._descent(tensor, site).parameters, untracked)

    def of(self, value: Tensor | float) -> tuple[tuple[str, ...], Cut | None]:
        """Return the parameters that a scalar without a gradient came from, and the cut."""
        descent = self._descents.get(value) if isinstance(value, Tensor) else None
        if descent is None:
            descent = self._read_as(value.item() if isinstance(value, Tensor) else value)
        if descent is None:
            return (), None
        return self._names_in(descent.parameters), descent.cut or descent.detached

    def untracked_uses(self) -> dict[str, Cut]:
        """Return where parameters were first computed with while autograd was off."""
        return {
            name: cut for bits, cut in self._first_uses.items() for name in self._names_in(bits)
        }

    def _descent(self, tensor: Tensor, user: Site) -> _Descent:
        descent = self._descents.get(tensor) or _Descent()
        if bit := self._bits.get(id(tensor)):
            return _Descent(bit)
        if descent.parameters and not descent.cut and tensor.is_leaf:
            cut = descent.detached or Cut(user, "a new tensor made of an old one")
            return _Descent(descent.parameters, cut)
        return descent

    def _read_as(self, number: float) -> _Descent | None:
        """Python's arithmetic cannot be followed, so look for the read that gave this number."""
        reads = [descent for value, descent in self._host_reads if value == number]
        reads = reads or [descent for value, descent in self._host_reads if type(value) is float]
        return reads[-1] if reads and number else None

    def _names_in(self, bits: int) -> tuple[str, ...]:
        return tuple(name for index, name in enumerate(self._names) if bits >> index & 1)


def _untracked(call: Call, site: Site) -> Cut | None:
    if is_differentiated(call):
        return None
    return Cut(site, "a reentrant checkpoint" if site.in_checkpoint else "no_grad()")


def _cut_by(call: Call, site: Site, output: Tensor) -> Cut | None:
    if not (output.is_floating_point() or output.is_complex()):
        return Cut(site, f"{site.op}, whose result is {output.dtype}")
    return _untracked(call, site)
