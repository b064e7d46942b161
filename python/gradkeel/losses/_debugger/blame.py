"""Records where each NaN and infinity in memory came from."""

from __future__ import annotations

import cmath
import dataclasses
from typing import Literal

import torch
from torch import Tensor

from gradkeel._tracing import Site, StorageNotes, is_readable, stored_values
from gradkeel.losses._debugger.batch import Rows

Phase = Literal["forward", "backward", "input"]
DATA, OTHER_RANK = "the data", "another rank"


@dataclasses.dataclass(eq=False)
class Origin:
    """The operation that produced non-finite values, or that first used them if they were inputs.

    Attributes:
        order: A counter that is lower for earlier origins.
        source: For inputs, where the values came from: the data, a parameter, a buffer or a rank.
        cause: The origin of an intended infinity, such as a mask, that this operation turned to
            NaN.
        dtype: The dtype of the result in which the values first appeared.
        has_empty_input: Whether the operation was given a tensor with no elements.
        has_literal: Whether the operation was given NaN or inf as a Python number.
        rank: The rank of the origin, or None for this rank.
    """

    site: Site
    phase: Phase
    order: int
    value: str = "NaN or inf"
    source: str | None = None
    cause: Origin | None = None
    dtype: torch.dtype | None = None
    has_empty_input: bool = False
    has_literal: bool = False
    rank: int | None = None

    @property
    def precedence(self) -> tuple[bool, int]:
        """A sort key: the lowest origin is blamed. Origins on other ranks come last."""
        return self.source == OTHER_RANK or self.rank is not None, self.order

    @property
    def place(self) -> tuple[object, ...]:
        """A key that is the same for every iteration of a loop through this operation."""
        return self.phase, self.source, self.site.op, self.site.line, self.site.module, self.rank


@dataclasses.dataclass(frozen=True)
class Blame:
    """An origin, with what the tracer has learned while following its values.

    Attributes:
        is_intended: Whether this is an infinity that the user wrote or passed in, such as a mask.
        node: The autograd node whose backward pass is computing with an intended infinity.
        became_nan: The operation that turned the infinity into NaN, if any did.
    """

    origin: Origin
    rows: Rows | None = None
    is_intended: bool = False
    node: int | None = None
    became_nan: Site | None = None

    def merge(self, other: Blame) -> Blame:
        first, second = sorted((self, other), key=lambda blame: blame.origin.order)
        if first.rows and second.rows and first.rows.batch_size == second.rows.batch_size:
            rows = first.rows._replace(indices=first.rows.indices | second.rows.indices)
            return dataclasses.replace(first, rows=rows)
        return dataclasses.replace(first, rows=first.rows or second.rows)


# Some elements of a tensor, as a mask. Those without a blame came from outside the trace.
BlamedElements = tuple[Blame, Tensor]


def real_values(tensor: Tensor) -> Tensor | None:
    """Return the real numbers in a tensor's memory, if it has any that could be non-finite."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values = stored_values(tensor)
    if values is None or not is_readable(values):
        return None
    if values.is_complex():
        return torch.view_as_real(values.conj() if values.is_conj() else values)
    return values


def nonfinite_mask(floats: Tensor) -> Tensor | None:
    """Return a mask of the NaNs and infinities, or None if there are none."""
    floats = floats.float() if floats.itemsize == 1 else floats
    if cmath.isfinite(floats.sum().item()):
        return None
    mask = (floats - floats).isnan()
    return mask if mask.any() else None


def describe_values(floats: Tensor, mask: Tensor) -> str:
    values = floats.float()[mask] if floats.itemsize == 1 else floats[mask]
    return "NaN" if values.isnan().any() else "inf" if (values > 0).any() else "-inf"


class BlameMap:
    """Maps each element of a storage to a Blame, which is valid while the element is not finite."""

    def __init__(self) -> None:
        self._blames: list[Blame | None] = [None]
        self._numbers: dict[Blame, int] = {}
        # One number for a whole storage, or one for each of its elements.
        self._notes = StorageNotes[int | Tensor]()

    def read(self, floats: Tensor, mask: Tensor) -> list[tuple[Blame | None, Tensor]]:
        note = self._notes.get(floats)
        if isinstance(note, Tensor) and len(note) != _capacity(floats):
            note = int(note.max())  # Resized, or seen as another type.
        if not isinstance(note, Tensor):
            return [(self._blames[note or 0], mask)]
        numbers = _view(note, floats)
        present = numbers[mask].bincount().nonzero().flatten().tolist()
        return [(self._blames[number], mask & (numbers == number)) for number in present]

    def write(self, floats: Tensor, parts: list[BlamedElements]) -> None:
        note = self._notes.get(floats)
        if len(parts) == 1 and floats.numel() >= _capacity(floats):
            self.write_all(floats, parts[0][0])
            return
        if not isinstance(note, Tensor) or len(note) != _capacity(floats):
            filler = note if isinstance(note, int) else 0
            note = floats.new_full((_capacity(floats),), filler, dtype=torch.int32)
            self._notes[floats] = note
        for blame, mask in parts:
            _view(note, floats).masked_fill_(mask, self._number(blame))

    def write_all(self, tensor: Tensor, blame: Blame) -> None:
        self._notes[tensor] = self._number(blame)

    def _number(self, blame: Blame) -> int:
        if blame not in self._numbers:
            self._numbers[blame] = len(self._blames)
            self._blames.append(blame)
        return self._numbers[blame]


def _capacity(floats: Tensor) -> int:
    return floats.untyped_storage().nbytes() // floats.itemsize


def _view(note: Tensor, floats: Tensor) -> Tensor:
    return note.as_strided(floats.shape, floats.stride(), floats.storage_offset())
