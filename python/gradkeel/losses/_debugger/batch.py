"""Tracks which tensors still have one row for each example of the batch."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from gradkeel._tracing import Call, Locator, Site, StorageNotes, is_redistributing, tensors_in


class Rows(NamedTuple):
    """A set of rows of a batch. Empty ``indices`` mean that no particular rows can be blamed."""

    batch_size: int
    indices: frozenset[int]


class _Content(enum.Enum):
    NO_DATA = enum.auto()
    ROWS = enum.auto()  # The examples, one after another in memory.
    MIXED = enum.auto()  # A size may still match by chance, as in the mean of a square batch.
    REORDERED = enum.auto()


class BatchRows:
    """Follows the batch dimension through the forward pass.

    The batch dimension is the first dimension of the first tensor that is passed to a module. Until
    a module is called, the first tensor that is not a parameter or a buffer stands in for that
    input.
    """

    def __init__(self, locator: Locator, owners: StorageNotes[str]) -> None:
        self.size: int | None = None
        self._locator, self._owners = locator, owners
        self._has_inputs = False
        self._span = StorageNotes[range]()
        self._is_split = False
        self._contents = StorageNotes[_Content]()
        self._shapes: dict[Site, set[torch.Size]] = {}

    @property
    def reported_size(self) -> int | None:
        """The batch size, or None if the model ran on several slices, each with its own row 0."""
        return None if self._is_split else self.size

    def find_inputs(self, site: Site) -> list[Tensor]:
        """Return the batch's tensors if this is the first operation of the first module."""
        if self._has_inputs or site.module is None:
            return []
        given = [x for x in self._locator.module_inputs() or () if self._may_be_batch(x)]
        for tensor in given:
            self._contents[tensor] = _Content.ROWS
        if given:
            self.size, self._has_inputs = len(given[0]), True
            start = int(given[0].storage_offset())
            self._span[given[0]] = range(start, start + max(self.size * given[0].stride(0), 1))
        return given

    def follow(self, call: Call, site: Site, result: object) -> None:
        """Record whether the results of a forward operation still have the batch's rows."""
        data = [tensor for tensor in call.inputs if self._content(tensor) is _Content.ROWS]
        if self.size is None and data:
            self.size = len(data[0])
        for tensor in data if site.module is not None else ():
            if (span := self._span.get(tensor)) and tensor.storage_offset() not in span:
                self._is_split = True
        outputs = tensors_in(result)
        if outputs and not call.operator.is_view:
            content = self._content_of_result(call, data, outputs[0])
            for tensor in outputs:
                self._contents[tensor] = content
        if site.maker and (shapes := {x.shape for x in data + outputs if self.has_rows(x)}):
            self._shapes.setdefault(site.maker, set()).update(shapes)

    def has_rows(self, tensor: Tensor) -> bool:
        is_data = self._content(tensor) is _Content.ROWS
        return is_data and len(tensor) == self.size and not _is_transposed(tensor)

    def is_row_shaped(self, tensor: Tensor, site: Site) -> bool:
        """Whether a result has the batch's rows. A gradient does if its forward tensor does."""
        if not site.is_backward:
            return self.has_rows(tensor)
        shapes = self._shapes.get(site.maker, ()) if site.maker else ()
        return self._may_be_batch(tensor) and tensor.shape in shapes and len(tensor) == self.size

    def rows_in(self, mask: Tensor) -> Rows:
        indices = mask.reshape(len(mask), -1).any(1).nonzero().flatten().tolist()
        return Rows(len(mask), frozenset(indices))

    def _may_be_batch(self, tensor: Tensor) -> bool:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        return is_dense and tensor.dim() > 0 and self._owners.get(tensor) is None

    def _content(self, tensor: Tensor) -> _Content:
        if not self._may_be_batch(tensor):
            return _Content.NO_DATA
        return self._contents.get(tensor) or _Content.ROWS

    def _content_of_result(self, call: Call, data: list[Tensor], result: Tensor) -> _Content:
        contents = set(map(self._content, call.inputs))
        if _Content.REORDERED in contents:
            return _Content.REORDERED
        if not data:
            return _Content.MIXED if _Content.MIXED in contents else _Content.NO_DATA
        if call.operator.is_pointwise and call.operator.name != "clone":
            return _Content.ROWS
        first = data[0]
        if len(first) == self.size and first is call.inputs[0] and _works_across_rows(call, first):
            if is_redistributing():  # Each rank gets the rows back in their order.
                return _Content.ROWS
            return _Content.REORDERED if result.shape[:1] == first.shape[:1] else _Content.MIXED
        is_mixed = _Content.MIXED in contents or _is_transposed(first)
        return _Content.MIXED if is_mixed else _Content.ROWS


def _works_across_rows(call: Call, tensor: Tensor) -> bool:
    args = call.operator.defaults | call.arguments
    if isinstance(indices := args.get("indices"), list | tuple):
        return bool(indices) and indices[0] is not None
    dims = args.get("dim", args.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    return dims is not None and (not dims or not {0, -tensor.dim()}.isdisjoint(dims))


def _is_transposed(tensor: Tensor) -> bool:
    """Whether a dimension other than the first lies outermost in memory."""
    rest = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    return len(tensor) > 1 and any(size > 1 and step > tensor.stride(0) for size, step in rest)
