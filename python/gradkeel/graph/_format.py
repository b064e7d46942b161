"""A graph as versioned JSON. docs/graph.md describes it."""

from collections.abc import Sequence
from typing import Any

from gradkeel._formats import JsonFormat
from gradkeel.graph._nodes import Module, Node, Value
from gradkeel.graph._validation import DEFAULTS, checked_fields

FORMAT = JsonFormat("graph", "gradkeel-graph", version=1, max_bytes=256 << 20)

_DERIVED = ("depth", "position")


def pack(
    nodes: Sequence[Node], values: Sequence[Value], modules: Sequence[Module], peak: int | None
) -> dict[str, Any]:
    tables: dict[str, Sequence[Any]] = {"nodes": nodes, "values": values, "modules": modules}
    rows = {key: list(map(_stated_fields, records)) for key, records in tables.items()}
    return FORMAT.stamped({"measured_peak": peak} | rows)


def _stated_fields(record: Any) -> dict[str, Any]:
    defaults = DEFAULTS[type(record)]
    return {key: x for key, x in vars(record).items() if x != defaults[key] and key not in _DERIVED}


def unpack(data: dict[str, Any]) -> tuple[list[dict[str, Any]], list[Value] | None, list[Module]]:
    """Return the nodes' fields, the values unless the graph is handmade, and the modules."""
    nodes = _table(data, "nodes", Node)
    modules = (
        [Module(**row) for row in _table(data, "modules", Module)] if "modules" in data else []
    )
    if "values" not in data:
        return nodes, None, modules
    values = [Value(**row) for row in _table(data, "values", Value)]
    for node in nodes:
        if max(node.get("reads", ()) + node.get("writes", ()), default=-1) >= len(values):
            raise ValueError(f"node {node['id']!r} uses a value that the graph does not have")
    for value in values:
        life = [step for step in (value.birth, value.death) if step is not None]
        if life != sorted(life) or max(life, default=-1) >= len(nodes):
            raise ValueError(f"value {value.name!r} has an impossible birth or death")
    return nodes, values, modules


def _table(data: dict[str, Any], key: str, kind: Any) -> list[dict[str, Any]]:
    if not isinstance(rows := data.get(key), list):
        raise ValueError(f"a damaged graph: it has no list of {key}")
    try:
        return [checked_fields(kind, row, index) for index, row in enumerate(rows)]
    except TypeError as error:
        raise ValueError(error) from None
