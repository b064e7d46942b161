"""A graph as versioned JSON, and the checks on its records. docs/graph.md describes the format."""

import dataclasses
import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from gradkeel._formats import JsonFormat, read_record, read_value
from gradkeel._text import dtype_name
from gradkeel.graph._nodes import MAX_COUNT, Count, Fields, Module, Node, Value

FORMAT = JsonFormat("graph", "gradkeel-graph", max_bytes=256 << 20)

_DERIVED = ("depth", "position")
_MAX_DIMENSIONS = 64
_DEFAULTS: dict[type, Fields] = {
    kind: {field.name: field.default for field in dataclasses.fields(kind)}
    for kind in (Node, Value, Module)
}


def pack(measured_peak: int | None, **tables: Sequence[Node | Value | Module]) -> dict[str, Any]:
    rows = {key: list(map(_stated_fields, records)) for key, records in tables.items()}
    return FORMAT.stamped({"measured_peak": measured_peak} | rows)


def _stated_fields(record: Node | Value | Module) -> Fields:
    defaults = _DEFAULTS[type(record)]
    return {key: x for key, x in vars(record).items() if x != defaults[key] and key not in _DERIVED}


def unpack(text: str | bytes) -> tuple[list[Fields], list[Value] | None, list[Module], int | None]:
    """Return the nodes' fields, the values unless it is handmade, the modules and the peak."""
    data = FORMAT.parse(text)
    data.setdefault("modules", [])
    peak = _plain(data.get("measured_peak"), "measured_peak", "the graph")
    peak = read_value(Count | None, peak, "measured_peak")
    nodes = _table(data, "nodes", Node)
    modules = [Module(**row) for row in _table(data, "modules", Module)]
    if "values" not in data:
        return nodes, None, modules, peak
    values = [Value(**row) for row in _table(data, "values", Value)]
    for node in nodes:
        if max(node.get("reads", ()) + node.get("writes", ()), default=-1) >= len(values):
            raise ValueError(
                f"node {node['id']!r} reads or writes a value that the graph does not have: there "
                f"are {len(values):,} values"
            )
    for value in values:
        span = [step for step in (value.birth, value.death) if step is not None]
        if span != sorted(span) or max(span, default=-1) >= len(nodes):
            raise ValueError(
                f"value {value.name!r} has an impossible birth or death ({value.birth}, "
                f"{value.death}): they must be in order, and less than the number of nodes, "
                f"{len(nodes):,}"
            )
    return nodes, values, modules, peak


def _table(data: dict[str, Any], key: str, kind: type) -> list[Fields]:
    if not isinstance(rows := data.get(key), list):
        raise ValueError(f"the saved graph is damaged: {key!r} is missing or is not a list")
    try:
        return [checked_fields(kind, row, index) for index, row in enumerate(rows)]
    except TypeError as error:
        raise ValueError(error) from None


def checked_fields(kind: type, given: object, index: int) -> Fields:
    """Validate a record, or a dict or tuple in its place, and return the fields that it sets."""
    defaults, label = _DEFAULTS[kind], f"{kind.__name__.lower()} {index}"
    if isinstance(given, kind):
        given = vars(given)
    elif kind is Node and isinstance(given, tuple | list) and 2 <= len(given) <= 5:
        given = dict(zip(("id", "type", "dependencies", "shape", "time"), given, strict=False))
    if not isinstance(given, Mapping):
        forms = "a Node, a dict or (id, type, dependencies)" if kind is Node else "a dict"
        raise TypeError(f"{label} must be {forms}; got {reprlib.repr(given)}")
    label = f"node {reprlib.repr(given['id'])}" if "id" in given else label
    fields = {}
    for name, value in given.items():
        if name in defaults and (value is None or value is defaults[name]):
            continue
        if name == "dtype":
            value = dtype_name(read_value(torch.dtype, dtype_name(value), f"{label}: dtype"))
        fields[name] = value if type(value) is str else _plain(value, name, label)
    record = vars(read_record(kind, fields, label))
    for shape in record.get("shape") or (), *record.get("input_shapes", ()):
        if len(shape) > _MAX_DIMENSIONS or math.prod(filter(None, shape)) > MAX_COUNT:
            got = reprlib.repr(shape)
            raise ValueError(
                f"{label}: shape must have at most {_MAX_DIMENSIONS} dimensions and 1e40 elements; "
                f"got {got}"
            )
    return {name: record[name] for name in fields}


def _plain(value: Any, name: str, label: str) -> Any:
    """Turn numpy's numbers into Python's, and a float such as 2e9 into an int."""
    if type(value) is int:
        if value > MAX_COUNT and name != "id":  # msgspec's own bounds end at 64 bits.
            raise ValueError(f"{label}: {name} must be at most 1e40; got {reprlib.repr(value)}")
        return value
    if isinstance(value, (tuple, list)):
        return [x if type(x) in (int, str) else _plain(x, name, label) for x in value]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return _plain(int(value), name, label) if float(value).is_integer() else float(value)  # type: ignore[call-overload]
    if isinstance(value, Set):
        if name != "dependencies":  # msgspec would accept a set, in arbitrary order.
            raise ValueError(f"{label}: {name} must be a list; got {reprlib.repr(value)}")
        return _plain(sorted(value, key=str), name, label)
    return str(value) if isinstance(value, str) else value
