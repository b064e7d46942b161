"""Carries the origin of a NaN or an infinity to the ranks that receive it in a collective."""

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

# Each trial costs one more collective. Elements from untried suspects are blamed on the first.
_MAX_TRIALS = 6


class Received(NamedTuple):
    """The blame for the non-finite values that a collective delivers.

    Attributes:
        first: The blame for every element that ``parts`` does not cover. None if every rank sent
            only finite values.
        parts: If there are several suspects, the elements due to each, by index of received tensor.
    """

    first: Blame | None
    parts: Mapping[int, list[BlamedElements]]


class Transfers:
    """Exchanges blames, and separates several suspects by repeating the collective for each."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        # Origins are told apart by identity, which they lose on the way to another rank.
        self._origins: dict[tuple[int, int], Origin] = {}

    def announce(
        self, call: Call, ranks: tuple[int, ...], sent: dict[int, list[BlamedElements]]
    ) -> Received:
        """Exchange blames just before all ranks run the collective.

        ``sent`` has the non-finite elements of each operand, by the operand's id.
        """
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
        if origin.rank == self._lockstep.rank:  # The values are from this rank's own shard.
            origin.rank = None
        return dataclasses.replace(blame, origin=origin)


def _precedence(blame: Blame) -> tuple[bool, bool, int]:
    return blame.is_intended, *blame.origin.precedence
