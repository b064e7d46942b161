"""A graph as versioned JSON. docs/graph.md describes it."""

import json
import os
from collections.abc import Sequence
from typing import Any

from gradkeel._files import PathLike
from gradkeel.graph._nodes import Module, Node, Value
from gradkeel.graph._validation import DEFAULTS, checked_fields

FORMAT, VERSION = "gradkeel-graph", 1
MAX_BYTES = 256 << 20

_DERIVED = ("depth", "position")


def pack(
    nodes: Sequence[Node], values: Sequence[Value], modules: Sequence[Module], peak: int | None
) -> dict[str, Any]:
    tables: dict[str, Sequence[Any]] = {"nodes": nodes, "values": values, "modules": modules}
    rows = {key: list(map(_stated_fields, records)) for key, records in tables.items()}
    return {"format": FORMAT, "version": VERSION, "measured_peak": peak} | rows


def _stated_fields(record: Any) -> dict[str, Any]:
    defaults = DEFAULTS[type(record)]
    return {key: x for key, x in vars(record).items() if x != defaults[key] and key not in _DERIVED}


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"a saved graph may have {MAX_BYTES >> 20} MiB, and this has more")


def read(path: PathLike) -> bytes:
    with open(path, "rb") as file:
        check_size(os.fstat(file.fileno()).st_size)
        return file.read(MAX_BYTES + 1)  # A pipe does not tell its size.


def parse(text: str | bytes) -> dict[str, Any]:
    check_size(len(text))
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except UnicodeDecodeError:
        raise ValueError("not a saved graph: it is not text in UTF-8 or UTF-16") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not a saved graph, or a damaged one: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'not a saved graph: it lacks "format": "{FORMAT}"')
    if (version := data.get("version")) != VERSION:
        advice = ": upgrade gradkeel" if isinstance(version, int) and version > VERSION else ""
        raise ValueError(f"the graph has format version {version!r}, not {VERSION}{advice}")
    return data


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
