"""Writing a file atomically, so that a failure leaves no partial file."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[TextIO]:
    """Yield a UTF-8 file that takes the place of ``path`` if the block succeeds."""
    with (
        replacing_bytes(path) as raw,
        io.TextIOWrapper(raw, "utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


@contextlib.contextmanager
def replacing_bytes(path: PathLike) -> Iterator[BinaryIO]:
    path = Path(path).resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    # A device or a pipe cannot be replaced.
    target = path if path.exists() and not path.is_file() else draft
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            yield file
        if target is draft:
            draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
