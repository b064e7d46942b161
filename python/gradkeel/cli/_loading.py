"""Importing the user's code by name, and saying what went wrong in it."""

import functools
import importlib
import sys
from pathlib import Path

from gradkeel._errors import explained


class CommandError(Exception):
    """Ends a command with its message, and no traceback."""


def importable(name: str) -> str:
    """Return the name of a module, which may be in the current folder, or of a file's."""
    folder, module = (
        (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
    )
    if name.endswith(".py") and not Path(name).is_file():
        raise CommandError(f"there is no file {name}")
    sys.path.insert(0, str(folder.resolve()))
    return module


def _load_module(name: str) -> object:
    module = importable(name)
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise CommandError(f"importing {name} {explained(error)}") from None


def load_attribute(target: str) -> object:
    module, _, attribute = target.rpartition(":")
    if not (module and attribute):
        raise CommandError(f"{target!r} is neither package.module:factory nor a saved graph")
    try:
        return functools.reduce(getattr, attribute.split("."), _load_module(module))
    except AttributeError:
        raise CommandError(f"{module} has no {attribute!r}") from None
