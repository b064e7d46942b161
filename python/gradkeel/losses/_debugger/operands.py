"""Finds which non-finite operand caused each non-finite element of an operation's results.

With one suspect, there is nothing to decide. With several, the operation runs again for each
suspect, with the others replaced by a finite number. So no operator needs a rule of its own.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradkeel._tracing import Call
from gradkeel.losses._debugger.blame import Blame, BlamedElements, nonfinite_mask, real_values

_FINITE_VALUE = 0.5
# Each trial runs the operation again. The first untried suspect is blamed for all untried ones.
_MAX_TRIALS = 6


@dataclasses.dataclass(eq=False)
class _Suspect:
    blame: Blame
    masks: dict[int, Tensor]  # By the id of the operand.


class NonFiniteOperands:
    """The non-finite values that go into a call, noted before it overwrites any."""

    def __init__(self, call: Call, parts: dict[int, list[BlamedElements]]) -> None:
        self._call = call
        found: dict[object, _Suspect] = {}
        for key, own in parts.items():
            for blame, mask in own:
                group = blame.origin.place, blame.is_intended
                suspect = found.setdefault(group, _Suspect(blame, {}))
                suspect.blame = suspect.blame.merge(blame)
                suspect.masks[key] = mask | suspect.masks[key] if key in suspect.masks else mask
        self._suspects = sorted(
            found.values(), key=lambda x: (x.blame.is_intended, x.blame.origin.precedence)
        )
        self.has_literal = any(
            isinstance(x, float) and not math.isfinite(x) for x in call.arguments.values()
        )
        self._needs_trials = len(found) + self.has_literal > 1
        self._originals = {id(x): x.clone() for x in call.written if self._needs_trials}
        self._trials: dict[_Suspect | None, list[Tensor | None] | None] = {}

    def explain(self, index: int, mask: Tensor) -> Iterator[tuple[Blame | None, Tensor]]:
        """Divide a result's non-finite elements among the blames. The rest, with None, are new."""
        new = mask if not self._suspects else torch.zeros_like(mask)
        reaches = [self._reach(suspect, mask) for suspect in self._suspects]
        if self._suspects and self._call.operator.is_pointwise:
            new = mask & ~torch.stack(reaches).any(0)
        if self._suspects and self.has_literal:
            alone = self._trial(None, index, mask)
            new = new if alone is None else new | alone
        left = mask & ~new

        untried = self._suspects
        if len(self._suspects) > 1:
            untried = self._suspects[_MAX_TRIALS:] or self._suspects
            for suspect, reach in zip(self._suspects[:_MAX_TRIALS], reaches, strict=False):
                alone = self._trial(suspect, index, mask)
                own = left & reach if alone is None else left & reach & alone
                if own.any():
                    yield suspect.blame, own
                    left = left & ~own
        if left.any():
            yield untried[0].blame, left
        if new.any():
            yield None, new

    def _reach(self, suspect: _Suspect, mask: Tensor) -> Tensor:
        """Return the elements of a result that the suspect could have affected."""
        if self._call.operator.is_pointwise:
            # Sparse and complex operands have values of other shapes.
            with contextlib.suppress(RuntimeError):
                masks = [own.to(mask.device).expand(mask.shape) for own in suspect.masks.values()]
                return torch.stack(masks).any(0)
        return mask

    def _trial(self, kept: _Suspect | None, index: int, mask: Tensor) -> Tensor | None:
        """Return what stays non-finite with one suspect left in, or None if that is not known."""
        if kept not in self._trials:
            self._trials[kept] = self._run_with(kept)
        if (masks := self._trials[kept]) is None:
            return None
        found = masks[index]
        if found is None:
            return torch.zeros_like(mask)
        return found & mask if found.shape == mask.shape else None

    def _run_with(self, kept: _Suspect | None) -> list[Tensor | None] | None:
        operator = self._call.operator
        # Random and custom operators may have side effects, so they are not run again.
        if self._call.is_random or operator.namespace != "aten":
            return None
        if any(tensor.layout != torch.strided for tensor in self._call.inputs):
            return None

        def with_finite_values(tensor: Tensor) -> Tensor:
            masks = [x.masks.get(id(tensor)) for x in self._suspects if x is not kept]
            if id(tensor) not in self._originals and all(mask is None for mask in masks):
                return tensor
            copy = self._originals.get(id(tensor), tensor).clone()
            for mask in masks:
                if mask is not None and (floats := real_values(copy)) is not None:
                    floats.masked_fill_(mask, _FINITE_VALUE)
            return copy

        try:
            call = self._call.replacing(with_finite_values)
            results = call.results(call.run())
        except RuntimeError:  # A matrix may not factor with other values.
            return None
        return [None if x is None else nonfinite_mask(x) for x in map(real_values, results)]
