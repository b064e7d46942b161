"""A saved audit report, read with every field checked."""

import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from gradkeel._formats import JsonFormat
from gradkeel._text import dtype_name
from gradkeel.audit._config import BROADCAST, DTYPES
from gradkeel.audit._results import STATUSES, Failure, FunctionAudit, ShapeName

FORMAT = JsonFormat("audit report", "gradkeel-audit", 1, 64 << 20)

_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}
_Kind = TypeVar("_Kind")


def unpack(data: dict[str, Any]) -> tuple[dict[str, FunctionAudit], str]:
    operations = {}
    for name, fields in _field(data, "operations", dict).items():
        try:
            operations[name] = _audit(name, fields)
        except ValueError as error:
            raise ValueError(f"operation {reprlib.repr(name)}: {error}") from None
    return operations, _field(data, "torch_version", str)


def _audit(name: str, fields: object) -> FunctionAudit:
    def several(key: str, read: Callable[[Any], _Kind]) -> tuple[_Kind, ...]:
        return tuple(map(read, _field(fields, key, list)))

    status: Any = _field(fields, "status", str)
    assert isinstance(fields, dict)
    coverage = fields.get("coverage")
    _expect(status in STATUSES, "a status", status)
    _expect(
        coverage is None or (type(coverage) in (int, float) and 0 <= coverage <= 1),
        "a share",
        coverage,
    )
    return FunctionAudit(
        name,
        status,
        _field(fields, "category", str),
        several("supported_dtypes", _dtype),
        several("missing_dtypes", _dtype),
        several("passing_shapes", _shape),
        several("failing_shapes", _shape),
        _field(fields, "cases", int),
        coverage,
        several("failures", _failure),
        several("notes", _text),
    )


def _failure(fields: object) -> Failure:
    return Failure(
        *(_field(fields, key, str) for key in ("check", "case", "message", "reproducer"))
    )


def _dtype(name: Any) -> Any:
    _expect(isinstance(name, str) and name in _DTYPES, "a dtype", name)
    return _DTYPES[name]


def _shape(shape: Any) -> ShapeName:
    is_sizes = isinstance(shape, list) and all(type(size) is int for size in shape)
    _expect(is_sizes or shape == BROADCAST, "a shape", shape)
    return tuple(shape) if is_sizes else BROADCAST


def _text(text: Any) -> str:
    _expect(isinstance(text, str), "text", text)
    return str(text)


def _field(fields: object, key: str, kind: type[_Kind]) -> _Kind:
    value = fields.get(key) if isinstance(fields, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"{key} must be of type {kind.__name__}; got {reprlib.repr(value)}")
    return value


def _expect(holds: bool, what: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{reprlib.repr(value)} is not {what}")
