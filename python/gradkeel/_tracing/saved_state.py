"""Saving the state of Python objects, putting it back, and naming what could not be."""

import array
import functools
import operator
import random
from collections.abc import Callable, Iterator, Mapping
from types import CellType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit._script import RecursiveScriptModule

from gradkeel._tracing.fingerprints import checksum, is_same_position, position_of
from gradkeel._tracing.reachable import (
    Variable,
    attributes_of,
    cannot_go_back,
    container_type,
    is_users,
    slots_of,
    walk,
)

# What is larger than these limits is watched for changes, and not copied.
_MAX_COPIED_ITEMS = 1 << 20
_MAX_COPIED_BYTES = 64 << 20
_MAX_CHECKSUMMED_BYTES = 256 << 20

_ABSENT: Any = object()
_LRU_CACHE = type(functools.cache(len))

# Puts one thing back, and returns whether it had changed.
_Restorer = Callable[[], bool]


class SavedState:
    """The state of all objects that some roots lead to, apart from that of tensors."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._restorers: list[tuple[str, _Restorer]] = []
        self._changing: dict[_Restorer, str] = {}
        self._generators: list[Callable[[], object]] = []
        self._watched: list[tuple[str, Callable[[], bool]]] = []
        self._failed: list[str] = []
        self._bytes_to_copy, self._bytes_to_checksum = _MAX_COPIED_BYTES, _MAX_CHECKSUMMED_BYTES

    def add(self, roots: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
        """Save what has not been saved yet, and return the tensors that were found on the way."""
        tensors = []
        for name, item in walk(roots, self._seen):
            if issubclass(type(item), Tensor):
                tensors.append((name, item))
            if cannot_go_back(item):
                self._watch_position(name, item)
            else:
                self._restorers += [(name, restore) for restore in self._save(name, item)]
        return tensors

    def restore(self, *, is_thorough: bool = True) -> None:
        """Unless it ``is_thorough``, this checks only the objects that have changed before."""
        known = [(name, restore) for restore, name in self._changing.items()]
        for name, restore in self._restorers if is_thorough else known:
            try:
                if restore():
                    self._changing[restore] = name
            except Exception:  # One stubborn object must not keep the others from going back.
                self._failed.append(name)

    def restore_generators(self) -> None:
        for restore in reversed(self._generators):
            restore()

    def unrestored(self) -> list[str]:
        """Return the names of the objects that are no longer as they were saved."""
        return self._failed + [name for name, has_changed in self._watched if has_changed()]

    def _save(self, name: str, item: Any) -> Iterator[_Restorer]:
        kind: Any = type(item)
        if kind is Variable:
            yield _save_variable(item)
            return
        if base := container_type(kind):
            if (size := base.__len__(item)) > _MAX_COPIED_ITEMS:
                self._watched.append((name, lambda: base.__len__(item) != size))
            elif base not in (tuple, frozenset):
                yield _save_container(item, base)
            if kind is base:
                return
        if kind is CellType:
            yield _save_slot(item, vars(CellType)["cell_contents"])
        elif issubclass(kind, type):
            yield _save_class(item)
        elif issubclass(kind, np.ndarray):
            yield from self._save_array(name, np.asarray(item))
        elif kind in (bytearray, array.array):
            yield from self._save_buffer(name, item)
        elif kind is _LRU_CACHE:
            yield from self._save_cache(name, item)
        elif restore := _save_generator(item):
            self._generators.append(restore)
        if (attributes := attributes_of(item)) is not None:
            yield _save_container(attributes, dict)
        if issubclass(kind, nn.Module):  # A parametrization gives a module another class.
            yield _save_slot(item, vars(object)["__class__"])
        if issubclass(kind, RecursiveScriptModule):
            yield _save_scripted(item)
        yield from (_save_slot(item, slot) for slot in slots_of(kind))

    def _save_array(self, name: str, values: np.ndarray[Any, Any]) -> Iterator[_Restorer]:
        if not values.flags.writeable:
            return
        if not self._may_copy(name, values):
            return
        saved = values.copy()

        def restore() -> bool:
            if has_changed := values.tobytes() != saved.tobytes():  # Bytes, because of NaN.
                values[...] = saved
            return has_changed

        yield restore

    def _save_buffer(self, name: str, buffer: Any) -> Iterator[_Restorer]:
        if not self._may_copy(name, buffer):
            return
        saved = buffer[:]

        def restore() -> bool:
            if has_changed := bytes(buffer) != bytes(saved):
                buffer[:] = saved
            return has_changed

        yield restore

    def _may_copy(self, name: str, buffer: Any) -> bool:
        """Take a buffer's size from the budget, or else watch it."""
        size = np.asarray(buffer).nbytes
        # No one dataset may use up the room that the small arrays after it need.
        if size <= self._bytes_to_copy // 2:
            self._bytes_to_copy -= size
            return True
        if is_whole := size <= self._bytes_to_checksum:
            self._bytes_to_checksum -= size
        before = checksum(buffer, is_whole)
        self._watched.append((name, lambda: checksum(buffer, is_whole) != before))
        return False

    def _save_cache(self, name: str, cache: Any) -> Iterator[_Restorer]:
        """A ``functools.cache`` can be emptied, but single entries cannot be taken out."""
        wrapped, before = cache.__wrapped__, cache.cache_info()
        if not (hasattr(wrapped, "__code__") and is_users(wrapped)):
            return
        if before.currsize:
            self._watched.append((name, lambda: cache.cache_info().misses != before.misses))
            return

        def restore() -> bool:
            has_changed = bool(cache.cache_info().currsize)
            cache.cache_clear()
            return has_changed

        yield restore

    def _watch_position(self, name: str, item: object) -> None:
        before = position_of(item)
        self._watched.append((name, lambda: not is_same_position(position_of(item), before)))


def _contents(container: Any, base: Any) -> tuple[Any, ...]:
    """Return the items, or the keys followed by the values."""
    return (*base.__iter__(container), *(base.values(container) if issubclass(base, dict) else ()))


def _save_container(container: Any, base: Any) -> _Restorer:
    # Each module has a dozen dicts. A closure for each would keep the garbage collector busy.
    return functools.partial(_restore_container, container, base, _contents(container, base))


def _restore_container(container: Any, base: Any, saved: tuple[Any, ...]) -> bool:
    now = _contents(container, base)
    if len(now) == len(saved) and all(map(operator.is_, now, saved)):
        return False
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(saved, saved[len(saved) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, saved)
    return True


def _save_binding(
    read: Callable[[], Any], write: Callable[[Any], None], delete: Callable[[], None]
) -> _Restorer:
    saved = read()

    def restore() -> bool:
        if (now := read()) is saved:
            return False
        # An extension that was loaded on first use would be built again at every call.
        if isinstance(now, ModuleType) and (saved is None or saved is _ABSENT):
            return False
        delete() if saved is _ABSENT else write(saved)
        return True

    return restore


def _save_slot(item: object, slot: Any) -> _Restorer:
    def read() -> Any:
        try:
            return slot.__get__(item)
        except (AttributeError, ValueError):
            return _ABSENT

    return _save_binding(read, lambda x: slot.__set__(item, x), lambda: slot.__delete__(item))


def _save_variable(variable: Variable) -> _Restorer:
    namespace, name = variable
    return _save_binding(
        lambda: namespace.get(name, _ABSENT),
        lambda value: namespace.__setitem__(name, value),
        lambda: namespace.__delitem__(name),
    )


def _save_class(kind: type) -> _Restorer:
    saved = dict(vars(kind))

    def restore() -> bool:
        now = vars(kind)
        changed = [
            key for key in {*now, *saved} if now.get(key, _ABSENT) is not saved.get(key, _ABSENT)
        ]
        for key in changed:
            setattr(kind, key, saved[key]) if key in saved else delattr(kind, key)
        return bool(changed)

    return restore


def _save_scripted(module: Any) -> _Restorer:
    """A scripted module keeps its attributes in C++."""
    values = {name: module._c.getattr(name) for name in module._concrete_type.get_attributes()}
    saved = {name: x for name, x in values.items() if isinstance(x, Tensor | int | float | None)}

    def restore() -> bool:
        for name, value in saved.items():
            module._c.setattr(name, value)
        return True

    return restore


def _save_generator(item: Any) -> Callable[[], object] | None:
    """Return what rewinds a generator of random numbers, if this is one."""
    kind = type(item)
    if issubclass(kind, torch.Generator):
        return functools.partial(item.set_state, item.get_state())
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return functools.partial(item.setstate, item.getstate())
    if issubclass(kind, np.random.RandomState):
        return functools.partial(item.set_state, item.get_state(legacy=False))
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        bits = getattr(item, "bit_generator", item)
        return functools.partial(setattr, bits, "state", bits.state)
    return None
