"""Finding the objects that a function can reach, before it is called."""

import contextlib
import dataclasses
import dis
import functools
import io
import itertools
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkeel._compat.call_sites import LIBRARY_FOLDERS
from gradkeel._compat.modules import REGISTRIES, has_lazy_tensors
from gradkeel._compat.tensors import is_plain

# A collection with more objects than this, counting nested ones, is taken for a dataset.
_MAX_ITEMS = 4096
_MAX_OBJECTS = 500_000

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset)
_RESOURCES = (threading.Thread, io.IOBase, type(threading.Lock()), type(threading.RLock()))
# Only these parts of the standard library hold plain data. The rest tracks threads, files and
# sockets, whose state cannot be restored.
_STANDARD_DATA = {"builtins", "types", "abc", "collections", "argparse", "functools", "random"}
_STANDARD_DATA |= {"array", "queue", "weakref", "_weakrefset"}
# These packages track compiled code or other processes, and must not be restored.
_INFRASTRUCTURE = ("torch._", "torch.fx", "torch.jit", "torch.distributed", "triton", "numba")
_COLLECTING = ("append", "extend")
# The only parts of gradkeel that are restored. The monitor is not, because it ignores dry runs.
_OUR_STATE = ("gradkeel.optim", "gradkeel._backends")

_Children = list[tuple[str, Any]]


@dataclasses.dataclass
class Variable:
    """A global variable that a function names. It may not exist yet."""

    namespace: dict[str, Any]
    name: str


@dataclasses.dataclass
class ResultList:
    """A list that a function only appends to, which is how its caller collects results."""

    items: list[Any]


@dataclasses.dataclass
class Unvisited:
    """An object with too much inside it to walk through, such as a dataset."""

    item: object


def walk(
    roots: Mapping[str, Any], seen: dict[int, Any], *, follows_code: bool = True
) -> Iterator[tuple[str, Any]]:
    """Yield each object that is not yet in ``seen``, nearest first, with an expression for it.

    With ``follows_code``, that includes the variables of the user's functions and classes.
    Among the objects are instances of the three classes above.
    No property or ``__getattr__`` of an object is run.
    """
    pending = deque((name, root, 1) for name, root in roots.items())
    while pending:
        name, item, width = pending.popleft()
        kind = type(item)
        if kind in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if kind in (Variable, ResultList, Unvisited):
            yield name, item
            continue
        if issubclass(kind, nn.Module | Optimizer):
            width = 1
        elif is_infrastructure(item):
            continue
        if len(seen) > _MAX_OBJECTS:
            yield name, Unvisited(item)
            continue
        yield name, item
        if is_irreversible(item):
            continue
        inside = _items(name, item)
        if inside and _is_part_of_model(inside[0][1]):
            pending.extend((*child, width) for child in inside)
        elif inside is None or width * len(inside) > _MAX_ITEMS:
            yield name, Unvisited(item)
        else:
            pending.extend((*child, width * len(inside)) for child in inside)
        if kind not in _CONTAINERS:
            children = _attributes(name, item) + (_behind_code(name, item) if follows_code else [])
            pending.extend((*child, width) for child in children)


@functools.lru_cache(maxsize=4096)
def container_type(kind: type) -> Any:
    """Return the built-in container that a class is, whose methods no subclass can override."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def attributes_of(item: Any) -> dict[str, Any] | None:
    """Return an instance's ``__dict__``, if it has one."""
    if issubclass(kind := type(item), threading.local):
        return cast(dict[str, Any], threading.local.__getattribute__(item, "__dict__"))
    if issubclass(kind, type | ModuleType) or not kind.__dictoffset__:
        return None
    with contextlib.suppress(AttributeError, TypeError):
        found = object.__getattribute__(item, "__dict__")
        return found if isinstance(found, dict) else None
    return None


@functools.lru_cache(maxsize=4096)
def slots_of(kind: type) -> list[MemberDescriptorType]:
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [x for table in tables for x in table.values() if type(x) is MemberDescriptorType]


def read_slots(item: object, slots: list[Any]) -> dict[Any, Any]:
    """Return the values of those descriptors that have one."""
    values = {}
    for slot in slots:
        with contextlib.suppress(AttributeError, ValueError):
            values[slot] = slot.__get__(item)
    return values


def contents_of(container: Any, base: Any) -> tuple[Any, ...]:
    """Return the items, or the keys followed by the values."""
    return (*base.__iter__(container), *(base.values(container) if issubclass(base, dict) else ()))


def is_user_code(code: Any) -> bool:
    """Whether a function, a class or a Python module is from outside all installed packages."""
    module: object
    file: str | None
    if type(code) is FunctionType:
        module, file = code.__globals__.get("__name__"), code.__code__.co_filename
    else:
        module = code.__module__ if isinstance(code, type) else vars(code).get("__name__")
        loaded = sys.modules.get(str(module))
        file = vars(loaded).get("__file__") if isinstance(loaded, ModuleType) else None
    package = str(module).partition(".")[0]
    if package in ("gradkeel", "torch", "numpy"):
        return False
    return not file.startswith(LIBRARY_FOLDERS) if file else package not in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def _is_user_class(kind: type) -> bool:
    return is_user_code(kind)


def is_infrastructure(item: object) -> bool:
    """Whether a library's object stands for something outside the computation, as a logger does."""
    kind: Any = type(item)
    if kind in _CONTAINERS or issubclass(kind, Tensor | torch.Generator):
        return False
    if issubclass(kind, _RESOURCES):
        return True
    if issubclass(kind, type | ModuleType):
        return not is_user_code(item)
    if _is_user_class(kind) or issubclass(kind, Iterator | weakref.ref):
        return False
    module = str(kind.__module__)
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package not in _STANDARD_DATA and kind is not threading.local
    if package == "gradkeel":
        return not module.startswith(_OUR_STATE)
    return module.startswith(_INFRASTRUCTURE) or _holds(item, _RESOURCES)


def is_irreversible(item: Any) -> bool:
    """Whether restoring an object's attributes would not undo its changes, or would break it."""
    kind = type(item)
    if kind in _CONTAINERS:
        return False
    if issubclass(kind, nn.Module):
        return has_lazy_tensors(item)
    if issubclass(kind, Iterator) and not _is_user_class(kind):
        return True
    return kind.__module__ == "queue" or _holds(item, (threading.Thread,))


def _holds(item: object, kinds: tuple[type, ...]) -> bool:
    return any(issubclass(type(x), kinds) for x in (attributes_of(item) or {}).values())


def _is_part_of_model(item: object) -> bool:
    """Whether this is a module or a parameter. A collection of those never counts as a dataset."""
    return issubclass(type(item), nn.Module | nn.Parameter)


def _items(name: str, item: Any) -> _Children | None:
    """Return the objects in a container, or None if there are too many."""
    kind: Any = type(item)
    if (base := container_type(kind)) is None:
        return []
    if base.__len__(item) > _MAX_ITEMS and not _is_part_of_model(next(base.__iter__(item))):
        return None
    if not issubclass(base, dict):
        values = enumerate(list(base.__iter__(item)))
        return [(f"{name}[{index}]", x) for index, x in values if type(x) not in ATOMS]
    # A module's children, parameters and buffers are known by their own names.
    owner, _, table = name.rpartition(".")
    is_registry = table in REGISTRIES
    found = []
    for key, value in list(base.items(item)):
        if type(key) not in ATOMS:
            found += [(f"a key of {name}", key), (f"{name}[...]", value)]
        elif type(value) not in ATOMS:
            found.append((f"{owner}.{key}" if is_registry else f"{name}[{key!r}]", value))
    return found


def _attributes(name: str, item: Any) -> _Children:
    kind: Any = type(item)
    found: dict[str, Any] = {}
    if issubclass(kind, Tensor):
        if not is_plain(item) or nn.parameter.is_lazy(item):
            return []
        found["grad"] = item.grad if item.is_leaf else None
    found |= attributes_of(item) or {}
    found |= {slot.__name__: x for slot, x in read_slots(item, slots_of(kind)).items()}
    if kind is np.ndarray and item.dtype == object:
        found["flat"] = tuple(item.flat) if item.size <= _MAX_ITEMS else Unvisited(item)
    return [(f"{name}.{key}", x) for key, x in found.items() if type(x) not in ATOMS]


def _behind_code(name: str, item: Any) -> _Children:
    """Return the objects that calling this object, or one of its methods, can reach."""
    kind = type(item)
    if kind is FunctionType:
        return _variables(name, item)
    if kind is MethodType:
        return [(f"{name}.__self__", item.__self__), (name, item.__func__)]
    if kind in (BuiltinMethodType, MethodWrapperType):
        is_collecting = type(item.__self__) is list and item.__name__ in _COLLECTING
        return [(f"{name}.__self__", ResultList(item.__self__) if is_collecting else item.__self__)]
    if issubclass(kind, type):
        members = [(f"{item.__name__}.{key}", x) for key, x in vars(item).items()]
        return members + [(base.__name__, base) for base in item.__bases__]
    if issubclass(kind, functools.partial):
        return [(f"{name}.{key}", getattr(item, key)) for key in ("func", "args", "keywords")]
    if kind in (staticmethod, classmethod):
        return [(name, item.__func__)]
    if kind is property:
        return [(name, item.fget), (name, item.fset)]
    if kind is weakref.ref:
        return [(f"{name}()", item())]
    return [(kind.__name__, kind)]


def _variables(name: str, function: FunctionType) -> _Children:
    code, is_own = function.__code__, is_user_code(function)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    values = {}
    for key, cell in cells.items():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[key] = cell.cell_contents
    if not is_own:
        # A library's function may wrap the user's, but its lists and dicts are its own business.
        return [(key, x) for key, x in values.items() if type(x) not in _CONTAINERS]

    names = _names_in(code)
    namespace = function.__globals__
    values |= {key: namespace[key] for key in names.globals if key in namespace}
    found: _Children = [*cells.items(), *((x, Variable(namespace, x)) for x in names.assigned)]
    for key, value in values.items():
        if type(value) is ModuleType and is_user_code(value):
            for attribute in names.attributes & vars(value).keys():
                path = f"{key}.{attribute}"
                found += [(path, Variable(vars(value), attribute)), (path, vars(value)[attribute])]
        else:
            is_collecting = type(value) is list and key not in names.read
            found.append((key, ResultList(value) if is_collecting else value))
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return found + [(f"a default argument of {function.__name__}", x) for x in defaults]


class _Names(NamedTuple):
    globals: set[str]
    assigned: set[str]  # Globals only.
    read: set[str]  # Used for anything but appending.
    attributes: set[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    """Return the names that some code uses, with the functions that are defined inside it."""
    names = _Names(set(), set(), set(), set(code.co_names))
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        if this.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
            names.globals.add(this.argval)
        if this.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            names.assigned.add(this.argval)
        if this.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and following.argval not in _COLLECTING:
            names.read.add(this.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for own, further in zip(names, _names_in(inner), strict=True):
                own |= further
    return names


def reachable_tensors(value: Any) -> list[Tensor]:
    """Return, in order, the tensors in any containers and objects, but not those in modules."""
    found, pending, seen = [], [value], {}
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, Mapping):
            pending += list(item.values())[::-1]
        elif isinstance(item, list | tuple):
            pending += item[::-1]
        elif not isinstance(item, nn.Module | type | ModuleType | FunctionType):
            slots = [
                getattr(item, name, None) for name in getattr(item, "__dataclass_fields__", ())
            ]
            pending += [*slots, *getattr(item, "__dict__", {}).values()][::-1]
    return found
