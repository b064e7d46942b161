"""Sending the blame for a NaN or an infinity along with it, through a collective."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradkeel._tracing import Call, Lockstep, run_to_the_end
from gradkeel.losses._debugger.blame import (
    Blame,
    BlamedElements,
    Origin,
    nonfinite_mask,
    real_values,
)

# Each takes one more collective. The elements that later suspects made go to the first.
_MAX_TRIALS = 6


class Received(NamedTuple):
    """Who is to blame for what a collective delivers.

    Attributes:
        first: For all that is not among the parts. None if all that was sent is finite.
        parts: For each tensor that is received, if there are several suspects.
    """

    first: Blame | None
    parts: Mapping[int, list[BlamedElements]]


class Transfers:
    """As with any operator, several suspects are told apart by running it with one at a time."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        # Origins are told apart by identity, which they lose on the way to another rank.
        self._origins: dict[tuple[int, int], Origin] = {}

    def announce(
        self, call: Call, ranks: tuple[int, ...], sent: dict[int, list[BlamedElements]]
    ) -> Received:
        """Take the non-finite parts of each operand, by its id, just before all make the call."""
        own = list(dict.fromkeys(blame for parts in sent.values() for blame, _ in parts))
        by_rank = self._lockstep.announce(call, ranks, list(map(self._packed, own)))
        suspects = [
            (rank, own[index] if rank == self._lockstep.rank else self._unpacked(blame))
            for rank, blames in by_rank.items()
            for index, blame in enumerate(blames)
        ]
        suspects.sort(key=lambda x: (x[1].is_intended, x[1].origin.order))
        parts: dict[int, list[BlamedElements]] = {}
        if len({blame.origin for _, blame in suspects}) > 1:
            trials = [(x[1], self._trial(call, sent, *x)) for x in suspects[:_MAX_TRIALS]]
            # A later part overwrites an earlier one.
            for blame, masks in sorted(trials, key=lambda x: _precedence(x[0]), reverse=True):
                for index, mask in masks.items():
                    parts.setdefault(index, []).append((blame, mask))
        return Received(min((x for _, x in suspects), key=_precedence, default=None), parts)

    def _trial(
        self, call: Call, sent: dict[int, list[BlamedElements]], sender: int, suspect: Blame
    ) -> dict[int, Tensor]:
        """Return the elements of the results that one rank's suspect reaches."""

        def with_suspect_alone(tensor: Tensor) -> Tensor:
            blank = torch.zeros_like(tensor)
            for blame, mask in sent[id(tensor)] if sender == self._lockstep.rank else ():
                if blame == suspect and (floats := real_values(blank)) is not None:
                    floats.masked_fill_(mask, math.nan)
            return blank

        results = map(real_values, run_to_the_end(call.replacing(with_suspect_alone)))
        masks = (None if floats is None else nonfinite_mask(floats) for floats in results)
        return {index: mask for index, mask in enumerate(masks) if mask is not None}

    def _packed(self, blame: Blame) -> Blame:
        origin = copy.copy(blame.origin)
        origin.rank = self._lockstep.rank if origin.rank is None else origin.rank
        self._origins.setdefault((origin.rank, origin.order), blame.origin)
        return dataclasses.replace(blame, origin=origin, node=None)

    def _unpacked(self, blame: Blame) -> Blame:
        origin = blame.origin
        assert origin.rank is not None
        origin = self._origins.setdefault((origin.rank, origin.order), origin)
        if origin.rank == self._lockstep.rank:  # Another rank has met what this one's shard holds.
            origin.rank = None
        return dataclasses.replace(blame, origin=origin)


def _precedence(blame: Blame) -> tuple[bool, bool, int]:
    return blame.is_intended, *blame.origin.precedence
