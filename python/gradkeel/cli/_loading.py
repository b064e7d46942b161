"""Importing the user's code by name, and saying what went wrong in it."""

import functools
import importlib
import sys
import traceback
from pathlib import Path

import torch


class CommandError(Exception):
    """Ends a command with its message, and no traceback."""

    @classmethod
    def of(cls, error: Exception, doing: str) -> "CommandError":
        """Describe an error in the user's code, with its innermost line."""
        ours = (*torch.__path__, str(Path(__file__).parents[1]), "<", *importlib.__path__)
        frames = [
            x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        return cls(f"{doing} failed{place} with {type(error).__name__}: {error}")


def load_module(name: str) -> object:
    """Import a module, which may be in the current folder, or the file of one."""
    folder, module = (
        (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
    )
    if name.endswith(".py") and not Path(name).is_file():
        raise CommandError(f"there is no file {name}")
    sys.path.insert(0, str(folder.resolve()))
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise CommandError.of(error, f"importing {name}") from None


def load_attribute(target: str) -> object:
    module, _, attribute = target.rpartition(":")
    if not (module and attribute):
        raise CommandError(f"{target!r} is neither package.module:factory nor a saved graph")
    try:
        return functools.reduce(getattr, attribute.split("."), load_module(module))
    except AttributeError:
        raise CommandError(f"{module} has no {attribute!r}") from None
