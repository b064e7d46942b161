"""Reading and writing the library's versioned JSON files."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gradkeel._errors import FormatError
from gradkeel._files import PathLike, replacing
from gradkeel._formats.migrations import Migration, migrate

_Loaded = TypeVar("_Loaded")


@dataclass(frozen=True)
class JsonFormat:
    """One kind of file.

    Attributes:
        noun: What error messages call this kind of file, such as ``"graph"``.
        name: The value of the file's ``"format"`` key.
        max_bytes: The largest file that may be written or read.
        migrations: A function for each version after the first, as for :func:`migrate`.
    """

    noun: str
    name: str
    max_bytes: int
    migrations: Sequence[Migration] = ()

    def stamped(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "format_version": len(self.migrations) + 1} | fields

    def save(self, path: PathLike, text: str) -> None:
        self._check_size(len(text))
        with replacing(path) as file:
            file.write(text)

    def load(self, path: PathLike, build: Callable[[bytes], _Loaded]) -> _Loaded:
        try:
            with open(path, "rb") as file:
                self._check_size(os.fstat(file.fileno()).st_size)
                return build(file.read(self.max_bytes + 1))  # A pipe does not tell its size.
        except ValueError as error:
            raise FormatError(f"{path}: {error}") from None

    def parse(self, text: str | bytes) -> dict[str, Any]:
        """Return the data in the current version of the format."""
        self._check_size(len(text))
        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except UnicodeDecodeError:
            raise ValueError(f"not a saved {self.noun}: it is not UTF-8 or UTF-16 text") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not a saved {self.noun}, or a damaged one: {error}") from None
        if not isinstance(data, dict) or data.get("format") != self.name:
            raise ValueError(f'not a saved {self.noun}: it lacks "format": "{self.name}"')
        return migrate(data, data.get("format_version"), self.migrations, self.noun)

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            mib, limit = size >> 20, self.max_bytes >> 20
            # A pipe is read only to one byte past the limit, so its real size is unknown.
            shown = f"{mib:,}" if mib > limit else f"more than {limit}"
            raise FormatError(
                f"the JSON is {shown} MiB; the limit for a saved {self.noun} is {limit} MiB"
            )
