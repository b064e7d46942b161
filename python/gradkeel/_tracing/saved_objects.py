"""Saving and restoring the state of Python objects, and naming those that cannot be restored."""

import array
import contextlib
import copy
import functools
import operator
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CellType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradkeel._compat.modules import scripted_attributes, set_scripted_attribute
from gradkeel._tracing.fingerprints import Fingerprints, TooLarge, watch_position
from gradkeel._tracing.reachable import (
    ResultList,
    Unvisited,
    Variable,
    attributes_of,
    container_type,
    contents_of,
    is_irreversible,
    is_user_code,
    read_slots,
    slots_of,
    walk,
)

# What is larger than these limits is watched for changes, and not copied.
_MAX_COPIED_ITEMS = 1 << 20
_MAX_COPIED_BYTES = 64 << 20

_ABSENT = object()
_LRU_CACHE = type(functools.cache(len))

# Restores one object, and returns whether it had changed.
Restorer = Callable[[], bool]


class Restorers(dict[Restorer, str]):
    """Restorer functions, each mapped to the name of the object that it restores.

    Attributes:
        failed: The names of the objects whose restorer raised.
    """

    def __init__(self) -> None:
        self.failed: list[str] = []
        self._changed_before: dict[Restorer, str] = {}

    def run(self, *, is_thorough: bool) -> None:
        """Run all restorers if ``is_thorough``, or else only those that found a change before."""
        for restore, name in list((self if is_thorough else self._changed_before).items()):
            try:
                if restore():
                    self._changed_before[restore] = name
            except Exception:  # One failure must not keep the other objects from being restored.
                self.failed.append(name)


class SavedObjects:
    """The state of all objects that are reachable from some roots, except the state of tensors.

    Attributes:
        restorers: The restorers of every object that was copied, except random generators.
        generators: For each random generator, a function that restores its state.
        unchecked: The names of the objects that were too large even to hash.
    """

    def __init__(self) -> None:
        self.restorers = Restorers()
        self.generators: list[Callable[[], object]] = []
        self.unchecked: list[str] = []
        self._seen: dict[int, Any] = {}
        self._watched: list[tuple[str, Callable[[], bool]]] = []
        self._result_lists: list[tuple[str, list[Any], int]] = []
        self._fingerprints = Fingerprints()
        self._bytes_to_copy = _MAX_COPIED_BYTES

    def add(self, roots: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
        """Save what has not been saved yet, and return the tensors that were found on the way."""
        tensors = []
        for name, item in walk(roots, self._seen):
            if issubclass(kind := type(item), Tensor):
                tensors.append((name, item))
            if kind is Unvisited:
                self._watch_contents(name, item.item)
            elif kind is ResultList:
                self._result_lists.append((name, item.items, len(item.items)))
            elif kind is Variable:
                self.restorers[_save_variable(item.namespace, item.name)] = name
            elif is_irreversible(item):
                self._watched.append((name, watch_position(item)))
            else:
                self.restorers.update(dict.fromkeys(self._save(name, item), name))
        return tensors

    def unrestored(self) -> list[str]:
        """Return the names of the objects that are no longer as they were saved."""
        names = list(self.restorers.failed)
        for name, has_changed in self._watched:
            with contextlib.suppress(Exception):  # What can no longer be read has changed.
                if not has_changed():
                    continue
            names.append(name)
        return names

    def grown_lists(self) -> list[str]:
        return [name for name, items, size in self._result_lists if len(items) != size]

    def _save(self, name: str, item: Any) -> Iterator[Restorer]:
        kind: Any = type(item)
        base, slots = container_type(kind), slots_of(kind)
        if base not in (None, tuple, frozenset) and base.__len__(item) <= _MAX_COPIED_ITEMS:
            yield _save_container(item, base)
        if kind is base:
            return
        if kind is CellType:
            slots = [vars(CellType)["cell_contents"]]
        elif issubclass(kind, nn.Module):
            slots = [*slots, vars(object)["__class__"]]  # A parametrization changes the class.
            if scripted_attributes(item):
                read = partial(scripted_attributes, item)
                yield _save_bindings(read, partial(set_scripted_attribute, item), lambda _: None)
        elif issubclass(kind, type):
            yield _save_bindings(vars(item).copy, partial(setattr, item), partial(delattr, item))
        elif issubclass(kind, np.ndarray) or kind in (bytearray, array.array):
            yield from self._save_array(name, item)
        elif kind is _LRU_CACHE:
            yield from self._save_cache(name, item)
        elif rewind := _save_generator(item):
            self.generators.append(rewind)
        if (attributes := attributes_of(item)) is not None:
            yield _save_container(attributes, dict)
        if slots:
            yield _save_bindings(
                partial(read_slots, item, slots),
                lambda slot, value: slot.__set__(item, value),
                lambda slot: slot.__delete__(item),
            )

    def _save_array(self, name: str, item: Any) -> Iterator[Restorer]:
        values = np.asarray(item)
        if not values.flags.writeable:
            return
        # An array may take only half of the remaining budget, to leave room for later small ones.
        if values.nbytes > self._bytes_to_copy // 2:
            self._watch_contents(name, item)
            return
        self._bytes_to_copy -= values.nbytes
        # A bytearray cannot grow while numpy has a view of it.
        target, whole = (values, ...) if isinstance(item, np.ndarray) else (item, slice(None))
        saved = copy.copy(target)

        def restore() -> bool:
            # Bytes are compared because NaN is not equal to itself.
            if has_changed := np.asarray(target).tobytes() != np.asarray(saved).tobytes():
                target[whole] = saved
            return has_changed

        yield restore

    def _save_cache(self, name: str, cache: Any) -> Iterator[Restorer]:
        """A ``functools.cache`` can be emptied, but single entries cannot be taken out."""
        wrapped, before = cache.__wrapped__, cache.cache_info()
        if not (hasattr(wrapped, "__code__") and is_user_code(wrapped)):
            return
        if before.currsize:
            self._watched.append((name, lambda: cache.cache_info().misses != before.misses))
            return

        def restore() -> bool:
            has_changed = bool(cache.cache_info().currsize)
            cache.cache_clear()
            return has_changed

        yield restore

    def _watch_contents(self, name: str, item: object) -> None:
        try:
            self._watched.append((name, self._fingerprints.watch(item)))
        except (TooLarge, RecursionError):
            self.unchecked.append(name)


def _save_container(container: Any, base: Any) -> Restorer:
    # Each module has a dozen dicts. A closure for each would keep the garbage collector busy.
    return partial(_restore_container, container, base, contents_of(container, base))


def _restore_container(container: Any, base: Any, saved: tuple[Any, ...]) -> bool:
    now = contents_of(container, base)
    if len(now) == len(saved) and all(map(operator.is_, now, saved)):
        return False
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(saved, saved[len(saved) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, saved)
    return True


def _save_bindings(
    read: Callable[[], dict[Any, Any]],
    write: Callable[[Any, Any], None],
    delete: Callable[[Any], None],
) -> Restorer:
    """Save names that must be set one by one, such as slots and a class's attributes."""
    saved = read()

    def restore() -> bool:
        now = read()
        changed = [
            key
            for key in {*now, *saved}
            if now.get(key, _ABSENT) is not saved.get(key, _ABSENT)
            # An extension that was loaded on first use would be built again at every call.
            and not (isinstance(now.get(key), ModuleType) and saved.get(key) is None)
        ]
        for key in changed:
            write(key, saved[key]) if key in saved else delete(key)
        return bool(changed)

    return restore


def _save_variable(namespace: dict[str, Any], name: str) -> Restorer:
    def read() -> dict[str, Any]:
        return {name: namespace[name]} if name in namespace else {}

    return _save_bindings(read, namespace.__setitem__, namespace.__delitem__)


def _save_generator(item: Any) -> Callable[[], object] | None:
    """Return what rewinds a generator of random numbers, if this is one."""
    kind = type(item)
    if issubclass(kind, torch.Generator):
        return partial(item.set_state, item.get_state())
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(item.setstate, item.getstate())
    if issubclass(kind, np.random.RandomState):
        return partial(item.set_state, item.get_state(legacy=False))
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        bits = getattr(item, "bit_generator", item)
        return partial(setattr, bits, "state", bits.state)
    return None
