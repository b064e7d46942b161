"""The lifetime of each storage during a capture."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradkeel._compat.packed_weights import PackedWeights, is_packed, read_packed, stored_parts
from gradkeel._text import dtype_name
from gradkeel._tracing import (
    StorageNotes,
    named_modules,
    named_tensors,
    reachable_tensors,
    storage_of,
)
from gradkeel.graph._costs.formulas import distinct_bytes
from gradkeel.graph._nodes import Kind, Shape, Value


@dataclasses.dataclass(eq=False)
class Storage:
    """A :class:`Value` that is still being recorded."""

    name: str
    kind: Kind
    bytes: int
    shape: Shape
    dtype: str
    module: str | None = None
    birth: int | None = None
    death: int | None = None
    traits: set[str] = dataclasses.field(default_factory=set)
    # The last node that wrote it, and a key for its content that equal computations share.
    writer: int | None = None
    content: object = dataclasses.field(default_factory=object)
    # The nodes that made its views, by each view's identity.
    views: dict[int, int] = dataclasses.field(default_factory=dict)
    # The storage that an untraced run would have updated in place instead of allocating this one.
    merged_into: "Storage | None" = None

    def value(self) -> Value:
        fields = self.bytes, self.shape, self.dtype, self.module, self.birth, self.death
        return Value(self.name, self.kind, *fields, tuple(sorted(self.traits)))


class StorageTracker:
    def __init__(self, count_nodes: Callable[[], int]) -> None:
        self.tracked: list[Storage] = []
        self.stray_parameters = 0  # The number of elements in parameters outside the model.
        self._notes = StorageNotes[Storage]()
        self._count_nodes = count_nodes
        self._watchers: list[Any] = []
        self._packed: dict[int, tuple[Any, PackedWeights, Storage]] = {}

    def get(self, tensor: Tensor) -> Storage | None:
        return self._notes.get(tensor)

    def add_model(self, model: nn.Module, inputs: dict[str, Tensor]) -> None:
        """Note what is there before the pass."""
        for name, param in named_tensors(model).items():
            for part in stored_parts(param):
                self.resident(part, name, "parameter")
        for name, value in _attributes(model).items():
            if is_packed(value):
                self.packed(value, name, name.rpartition(".")[0])
        for name, tensor in inputs.items():
            self.resident(tensor, name, "input")
        for name, tensor in _held_by(model).items():
            self.resident(tensor, name, "buffer")

    def resident(self, tensor: Tensor, name: str = "", kind: Kind = "external") -> Storage:
        """Return the storage of a tensor, which is from before the pass if it is not yet known."""
        if storage := self._notes.get(tensor):
            if storage.birth is None and storage.kind != "parameter":
                storage.bytes = max(storage.bytes, distinct_bytes(tensor))
            elif kind == "parameter":  # Several may share a flat buffer.
                storage.bytes = min(storage.bytes + distinct_bytes(tensor), _stored_bytes(tensor))
            return storage
        kind = "parameter" if kind == "external" and isinstance(tensor, nn.Parameter) else kind
        if kind == "parameter" and not name:
            self.stray_parameters += tensor.numel()
        module = name.rpartition(".")[0] if name and kind != "input" else None
        name = name or f"{kind} {len(self.tracked)}"
        # A batch may be a slice of the whole data set.
        storage = Storage(name, kind, distinct_bytes(tensor), *describe(tensor), module)
        if tensor.requires_grad:
            storage.traits.add("trainable")
        return self._add(tensor, storage)

    def packed(self, packed: Any, name: str, module: str | None) -> tuple[PackedWeights, Storage]:
        """Return what an object of packed weights holds, and its storage."""
        if hash(packed) not in self._packed:
            contents = read_packed(packed)
            shape, dtype = contents.shapes[0], contents.dtype
            storage = Storage(name, "parameter", contents.bytes, shape, dtype, module)
            self.tracked.append(storage)
            self._packed[hash(packed)] = packed, contents, storage
        return self._packed[hash(packed)][1:]

    def packed_parameters(self) -> Counter[str]:
        """Return how many elements each module holds in packed form."""
        counts = Counter[str]()
        for _, contents, storage in self._packed.values():
            counts[storage.module or ""] += contents.parameters
        return counts

    def add_allocated(self, tensor: Tensor, name: str, kind: Kind, module: str | None) -> Storage:
        birth = self._count_nodes()
        storage = Storage(name, kind, _stored_bytes(tensor), *describe(tensor), module, birth)

        def on_free(_: object) -> None:
            storage.death = max(self._count_nodes() - 1, birth)

        if (untyped := storage_of(tensor)) is not None:
            self._watchers.append(weakref.ref(untyped, on_free))
        return self._add(tensor, storage)

    def share(self, view: Tensor, base: Tensor) -> Storage:
        """Count a tensor as the base's memory: a fake view of a real tensor, or a stand-in."""
        self._notes[view] = storage = self.resident(base)
        return storage

    def add_state(self, tensor: Tensor, name: str, module: str | None) -> None:
        self.resident(tensor, name, "optimizer_state").module = module

    def note_workspace(self, size: int, name: str, kind: Kind, module: str | None) -> None:
        """Count memory that the kernel of the next node takes, and frees before it ends."""
        now = self._count_nodes()
        self.tracked.append(Storage(name, kind, size, (size,), "uint8", module, now, now))

    def rewritten(self, tensor: Tensor) -> Storage:
        storage = self.resident(tensor)
        if storage.birth is not None:  # An out= argument may have grown.
            storage.bytes = max(storage.bytes, _stored_bytes(tensor))
        return storage

    def mark(self, tensors: object, trait: str) -> None:
        for tensor in reachable_tensors(tensors):
            if storage := self._notes.get(tensor):
                storage.traits.add(trait)

    def mark_constants(self, model: nn.Module) -> None:
        """Mark the buffers that the pass has neither written nor replaced."""
        for storage in map(self._notes.get, _held_by(model).values()):
            if storage and storage.kind == "buffer" and storage.writer is None:
                storage.traits.add("constant")

    def alive(self) -> list[Storage]:
        return [x for x in self.tracked if x.birth is not None and x.death is None]

    def close(self) -> None:
        self._watchers.clear()

    def _add(self, tensor: Tensor, storage: Storage) -> Storage:
        self._notes[tensor] = storage
        self.tracked.append(storage)
        return storage


def describe(tensor: Tensor) -> tuple[Shape, str]:
    dtype = dtype_name(tensor.dtype)
    if tensor.is_nested:
        return (tensor.size(0), *[None] * (tensor.dim() - 1)), dtype
    return tuple(tensor.shape), dtype


def _stored_bytes(tensor: Tensor) -> int:
    storage = storage_of(tensor)
    return distinct_bytes(tensor) if storage is None else storage.nbytes()


def _held_by(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers, and the tensors that are plain attributes."""
    attributes = {name: x for name, x in _attributes(model).items() if isinstance(x, Tensor)}
    return named_tensors(model, buffers=True) | attributes


def _attributes(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{key}".lstrip("."): value
        for path, module in named_modules(model)
        for key, value in vars(module).items()
    }
