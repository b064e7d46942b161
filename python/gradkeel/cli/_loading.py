"""Finding the user's code by name, and saying what went wrong in it."""

import functools
import importlib.util
import sys
from pathlib import Path

from gradkeel._errors import explained
from gradkeel._importing import import_target, locate


class CommandError(Exception):
    """Ends a command with its message, and no traceback."""


def names_python_code(name: str) -> bool:
    """Return whether this is a Python file, or a local or installed module. Nothing is imported."""
    package, *inner = parts = name.split(".")
    if name.endswith((".py", ".json")) or not all(map(str.isidentifier, parts)):
        return name.endswith(".py")
    places = [Path(package)]
    if package not in sys.stdlib_module_names and (spec := importlib.util.find_spec(package)):
        places += map(Path, spec.submodule_search_locations or [spec.origin or package])
    modules = [place.joinpath(*inner) for place in places]
    return any(module.is_dir() or module.with_suffix(".py").is_file() for module in modules)


def load_attribute(target: str) -> object:
    name, _, attribute = target.rpartition(":")
    if not (name and attribute):
        raise CommandError(
            f"{target!r} is neither package.module:factory nor a saved graph. For a Python file, "
            "name the function that returns the model, as in model.py:make"
        )
    located = locate(name)
    try:
        module = import_target(located)
    except Exception as error:
        raise CommandError(f"importing {name} {explained(error)}") from None
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        file = getattr(module, "__file__", None)
        raise CommandError(f"{file or name} has no {attribute!r}") from None
