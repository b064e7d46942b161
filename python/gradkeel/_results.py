"""What all result objects share."""

import dataclasses
import html
import json
import math
import reprlib
from collections.abc import Iterator
from typing import Any, overload

import numpy as np
import torch

from gradkeel._files import PathLike, replacing
from gradkeel._text import dtype_name, text_table


class Convertible:
    """A base class that provides ``to_json`` to any subclass that defines ``to_dict``."""

    def to_dict(self) -> dict[str, Any]:
        """Return the contents as plain Python values."""
        raise NotImplementedError

    @overload
    def to_json(self, path: None = None) -> str: ...

    @overload
    def to_json(self, path: PathLike) -> None: ...

    def to_json(self, path: PathLike | None = None) -> str | None:
        """Return the contents as a JSON string, or write them to a file.

        The output is standard JSON, so NaN and the infinities become the strings ``"nan"``,
        ``"inf"`` and ``"-inf"``.

        Args:
            path: The file to write. If it is None, the JSON is returned instead.
        """
        if path is None:
            return "".join(self._json_pieces())
        with replacing(path) as file:
            file.writelines(self._json_pieces())
        return None

    def _json_pieces(self) -> Iterator[str]:
        yield json.dumps(spell_nonfinite(self.to_dict()), allow_nan=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Result(Convertible):
    """A frozen record that prints well, in a notebook too, and converts to plain data."""

    def __str__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        rows = [(f"  {name}", _brief(getattr(self, name))) for name in names]
        return "\n".join([type(self).__name__, *text_table(rows, left_aligned=2)])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}  # In place of a repr that may fill many screens.

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain Python values, with arrays as lists."""
        return _fields_of(self)


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else reprlib.repr(value)


def _fields_of(record: Any) -> dict[str, Any]:
    names = ["ok"] if hasattr(type(record), "ok") else []
    names += [field.name for field in dataclasses.fields(record)]
    return {name: _plain(getattr(record, name)) for name in names if not name.startswith("_")}


def _plain(value: Any) -> Any:
    # numpy's float64 is also a float, but torch.load(weights_only=True) refuses it.
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return _fields_of(value) if dataclasses.is_dataclass(value) else value


def spell_nonfinite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: spell_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
