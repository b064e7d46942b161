"""Follows each NaN and infinity from where it first appears, through both passes."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradkeel._distributed import local
from gradkeel._tracing import (
    Call,
    Locator,
    Shards,
    Site,
    StorageNotes,
    innermost,
    named_tensors,
    only_filled_by,
    only_waits,
    ranks_in,
    received_by,
    tensors_in,
)
from gradkeel.losses._debugger.batch import BatchRows, Rows
from gradkeel.losses._debugger.blame import (
    DATA,
    OTHER_RANK,
    Blame,
    BlamedElements,
    BlameMap,
    Origin,
    Phase,
    describe_values,
    nonfinite_mask,
    real_values,
)
from gradkeel.losses._debugger.operands import NonFiniteOperands
from gradkeel.losses._debugger.ranks.transfers import Transfers

# More origins than one rank can find between two collectives.
_ORDERS_PER_ROUND = 1 << 40


@dataclass
class _NonFiniteResult:
    """One non-finite result of a call."""

    call: Call
    site: Site
    tensor: Tensor
    floats: Tensor
    has_literal: bool


class NonFiniteTracer:
    """Keeps a blame for every non-finite element that the operations given to it touch."""

    def __init__(self, model: nn.Module, locator: Locator, shards: Shards) -> None:
        self._locator, self._lockstep = locator, shards.lockstep
        self._transfers = shards.lockstep and Transfers(shards.lockstep)
        self._blame_map = BlameMap()
        self._orders = itertools.count()
        self._owners = StorageNotes[str]()
        self._weights = StorageNotes[bool]()
        for name, tensor in named_tensors(model, buffers=True).items():
            self._owners[local(tensor)] = f"the buffer {name}"
        self._pieces = StorageNotes[dict[int, Tensor]]()
        params = named_tensors(model)
        for name, param in (*params.items(), *shards.twins(params).items()):
            tensor = local(param)
            self._owners[tensor], self._weights[tensor] = f"the parameter {name}", True
            self._pieces[tensor] = shards.pieces(param)
        self._given = StorageNotes[dict[bool, Origin]]()
        self._forward_origins: dict[Site, BlamedElements] = {}
        self._opaque_forward: dict[Site, list[Blame]] = {}
        self._seen: set[Origin] = set()
        self._layers: set[Site | None] = set()
        self.batch = BatchRows(locator, self._owners)

    def run(self, call: Call, site: Site, run: Callable[[Call], Any]) -> Any:
        operator = call.operator
        self._label_rows(self.batch.find_inputs(site), site)
        if call.is_distributed or only_waits(call):
            return run(call)
        if operator.is_collective:
            return self._run_collective(call, site, run)
        # A view of a sparse tensor may copy its values.
        is_view = operator.is_view and call.inputs[0].layout == torch.strided
        moves_values = not (is_view or operator.changes_layout)
        operands = self._operands(call, site) if call.written and moves_values else None
        result = run(call)
        if not site.is_backward:
            self.batch.follow(call, site, result)
            mixes_values = moves_values and not operator.is_pointwise
            if mixes_values and any(map(self._weights.get, call.inputs)):
                self._layers.add(site.maker or site)

        if "empty" in operator.name or operator.name == "lift_fresh":
            self._expect_outside_writes(call, site, result)
        elif moves_values:
            if operator.name == "to_copy" and self._weights.get(call.inputs[0]):
                self._weights[result] = True
            for index, tensor in enumerate(call.results(result)):
                floats = real_values(tensor)
                if floats is not None and (mask := nonfinite_mask(floats)) is not None:
                    operands = operands or self._operands(call, site)
                    output = _NonFiniteResult(call, site, tensor, floats, operands.has_literal)
                    explained = operands.explain(index, mask)
                    parts = [part for each in explained for part in self._propagate(output, *each)]
                    self._blame_map.write(floats, parts)
        return result

    def blames_in(self, tensor: Tensor) -> list[Blame]:
        return [blame for blame, _ in self._parts(local(tensor), Site("", node=-1))]

    def _run_collective(self, call: Call, site: Site, run: Callable[[Call], Any]) -> Any:
        """Run a collective. It may be asynchronous, so assign blame without reading its results."""
        parts: Mapping[int, list[BlamedElements]] = {}
        if self._transfers and (ranks := ranks_in(call)):
            unsent = set(map(id, only_filled_by(call)))
            sent = {id(x): [] if id(x) in unsent else self._parts(x, site) for x in call.inputs}
            first, parts = self._transfers.announce(call, ranks, sent)
            # If all that was sent is finite, only the sum can overflow.
            first = first or Blame(self._origin(site, _phase_of(site), "inf"))
        else:
            first = self._first_unintended(call.inputs, site)
            first = first or Blame(self._origin(site, "input", source=OTHER_RANK))
        result = run(call)
        if not site.is_backward:
            self.batch.follow(call, site, result)
        for index, tensor in enumerate(map(innermost, received_by(call, result))):
            if (floats := real_values(tensor)) is not None:
                everywhere = torch.ones((), dtype=torch.bool, device=floats.device)
                self._blame_map.write(floats, [(first, everywhere), *parts.get(index, ())])
        return result

    def _label_rows(self, inputs: list[Tensor], site: Site) -> None:
        """Note the bad rows of a model's inputs, before its first layer can mix them."""
        for tensor in inputs:
            floats, parts = real_values(tensor), self._parts(tensor, replace(site, op=""))
            if floats is not None and parts and len(tensor) == self.batch.size:
                with_rows = [(replace(x, rows=self.batch.rows_in(mask)), mask) for x, mask in parts]
                self._blame_map.write(floats, with_rows)

    def _operands(self, call: Call, site: Site) -> NonFiniteOperands:
        return NonFiniteOperands(
            call, {id(tensor): self._parts(tensor, site) for tensor in call.inputs}
        )

    def _parts(self, tensor: Tensor, user: Site) -> list[BlamedElements]:
        floats = real_values(tensor)
        if floats is None or (mask := nonfinite_mask(floats)) is None:
            return []
        parts = []
        for blame, own in self._blame_map.read(floats, mask):
            if blame is None:
                parts += self._input_parts(tensor, floats, own, user)
            elif blame.is_intended and blame.node not in (None, user.node):
                # The infinity has left its autograd node, so it is now part of a gradient.
                parts.append((replace(blame, is_intended=False, node=None), own))
            else:
                parts.append((blame, own))
        self._seen.update(blame.origin for blame, _ in parts)
        return parts

    def _input_parts(
        self, tensor: Tensor, floats: Tensor, mask: Tensor, user: Site
    ) -> list[BlamedElements]:
        origins = self._given.get(floats) or {}
        self._given[floats] = origins
        nans = mask & floats.isnan()
        parts = []
        for is_infinite, own in ((False, nans), (True, mask & ~nans)):
            if own.any():
                if is_infinite not in origins:
                    source = self._owners.get(tensor) or DATA
                    site = user.maker if user.is_backward and user.maker else user
                    origins[is_infinite] = self._origin(
                        site, "input", describe_values(floats, own), source
                    )
                    origins[is_infinite].rank = self._other_holder(tensor, is_infinite)
                rows = self.batch.rows_in(own) if self.batch.has_rows(tensor) else None
                parts.append((Blame(origins[is_infinite], rows, is_infinite), own))
        return parts

    def _other_holder(self, tensor: Tensor, is_infinite: bool) -> int | None:
        """Return the rank whose shard brought these values into a parameter, if not this one's."""
        test = torch.isinf if is_infinite else torch.isnan
        holders = [rank for rank, x in (self._pieces.get(tensor) or {}).items() if test(x).any()]
        is_foreign = holders and self._lockstep and self._lockstep.rank not in holders
        return holders[0] if is_foreign else None

    def _propagate(
        self, output: _NonFiniteResult, blame: Blame | None, mask: Tensor
    ) -> list[BlamedElements]:
        nans = mask & output.floats.isnan()
        if blame is None:
            if not output.has_literal or output.site.is_backward:
                return [self._new_origin(output, mask)]
            blame = Blame(self._origin(output.site, "forward", "inf"), is_intended=True)
            if (mask & ~nans).any():
                blame.origin.value = describe_values(output.floats, mask & ~nans)
            elif nans.any():
                return [self._new_origin(output, nans)]

        if blame.is_intended and not self._is_bad_input(output, blame, bool(nans.any())):
            if output.site.is_backward and output.site.maker in self._forward_origins:
                return [self._new_origin(output, mask, blame)]
            parts = [self._new_origin(output, nans, blame)] if nans.any() else []
            if (rest := mask & ~nans).any():
                intended = replace(blame, node=output.site.node)
                parts.append((self._with_rows(output, intended, rest), rest))
            return parts
        turns = blame.origin.value != "NaN" and not blame.became_nan and bool(nans.any())
        became_nan = output.site if turns else blame.became_nan
        blame = Blame(blame.origin, blame.rows, became_nan=became_nan)
        return [(self._with_rows(output, blame, mask), mask)]

    def _is_bad_input(self, output: _NonFiniteResult, blame: Blame, makes_nan: bool) -> bool:
        """Whether an infinite input is bad data, and not a mask or a bound.

        It is bad data if it enters a layer, or if it becomes NaN where no gradient is tracked.
        """
        site = output.site
        if blame.origin.phase != "input":
            return False
        has_gradient = site.is_backward or any(x.requires_grad for x in output.call.inputs)
        return (makes_nan and not has_gradient) or (site.maker or site) in self._layers

    def _new_origin(
        self, output: _NonFiniteResult, mask: Tensor, intended: Blame | None = None
    ) -> BlamedElements:
        site, rows = output.site, intended.rows if intended else None
        if self.batch.is_row_shaped(output.tensor, site):
            rows = self.batch.rows_in(mask)
        # Where the value is not finite, as log(0), neither is the slope: that is one fault.
        if site.is_backward and site.maker and (earlier := self._forward_origins.get(site.maker)):
            blame, forward_mask = earlier
            if forward_mask.shape != mask.shape or (forward_mask & mask).any():
                return Blame(blame.origin, rows or blame.rows), mask
        origin = self._origin(site, _phase_of(site), describe_values(output.floats, mask))
        origin.cause = intended.origin if intended else None
        origin.dtype, origin.has_literal = output.tensor.dtype, output.has_literal
        origin.has_empty_input = any(tensor.numel() == 0 for tensor in output.call.inputs)
        part = Blame(origin, rows), mask
        if site.maker and not site.is_backward:
            self._forward_origins.setdefault(site.maker, part)
        return part

    def _with_rows(self, output: _NonFiniteResult, blame: Blame, mask: Tensor) -> Blame:
        known = blame.rows if blame.rows and blame.rows.batch_size == self.batch.size else None
        can_tell = not known or (known.indices and output.call.operator.is_pointwise)
        if not can_tell or not self.batch.is_row_shaped(output.tensor, output.site):
            return blame
        rows = self.batch.rows_in(mask)
        if known:  # Some rows' values may just have been discarded.
            rows = rows if rows.indices <= known.indices else known
        elif len(rows.indices) == rows.batch_size > 1:  # The cause is shared by all rows.
            rows = Rows(rows.batch_size, frozenset())
        return replace(blame, rows=rows)

    def _expect_outside_writes(self, call: Call, site: Site, result: object) -> None:
        """Assign blame for new memory in advance, since a custom kernel may fill it unobserved."""
        given = self._locator.function_inputs()
        if given is None and call.operator.name == "lift_fresh":
            # Data from numpy or Python. A single number may be a term that nothing else uses.
            if call.inputs[0].dim() == 0:
                self._parts(call.inputs[0], replace(site, op=""))
            return
        blame = self._first_unintended(given or [], site)
        forward = self._opaque_forward.setdefault(site.maker, []) if site.maker else []
        if site.is_backward:
            blame = blame or next((x for x in forward if x.origin in self._seen), None)
        blame = blame or Blame(self._origin(site, _phase_of(site)))
        if not site.is_backward:
            forward.append(blame)
        for tensor in tensors_in(result):
            self._blame_map.write_all(tensor, blame)

    def _first_unintended(self, tensors: list[Tensor], user: Site) -> Blame | None:
        blames = [blame for tensor in tensors for blame, _ in self._parts(tensor, user)]
        unintended = (blame for blame in blames if not blame.is_intended)
        return min(unintended, key=lambda blame: blame.origin.order, default=None)

    def _origin(
        self, site: Site, phase: Phase, value: str = "NaN or inf", source: str | None = None
    ) -> Origin:
        # Origins received in a collective must sort before any that this rank finds after it.
        rounds = self._lockstep.rounds if self._lockstep else 0
        return Origin(site, phase, rounds * _ORDERS_PER_ROUND + next(self._orders), value, source)


def _phase_of(site: Site) -> Phase:
    return "backward" if site.is_backward else "forward"
