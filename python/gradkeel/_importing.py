"""Importing the user's code, which a command line names as a module or as a file."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType


def locate(target: str) -> str:
    """Return the absolute path of a file, or else a module's name, which may be a local one."""
    if target.endswith(".py") and not os.path.isfile(target):
        raise FileNotFoundError(f"there is no file {target}")
    for file in target, f"{target}.py":
        if file.endswith(".py") and os.path.isfile(file):
            return os.path.abspath(file)
    sys.path.insert(0, os.getcwd())
    return target


def import_target(target: str) -> ModuleType:
    """Import what :func:`locate` returned."""
    with running_as_script(target):
        if target.endswith(".py"):
            return _import_file(Path(target))
        return importlib.import_module(target)


@contextlib.contextmanager
def running_as_script(name: str) -> Iterator[None]:
    """Hide the command's own arguments from the block, and turn its exit into an error."""
    arguments, sys.argv = sys.argv, [name]
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(
            f"the code called sys.exit({error.code!r}). gradkeel runs it with no command-line "
            "arguments, so move code that exits or parses arguments under "
            '`if __name__ == "__main__":`'
        ).with_traceback(error.__traceback__) from None
    finally:
        sys.argv = arguments


def _import_file(path: Path) -> ModuleType:
    name = re.sub(r"\W", "_", path.stem)
    # The file may import its neighbours, but a profile.py among them must not replace the
    # standard module, which torch imports only when it first needs it.
    standard_library = os.path.dirname(os.__file__)
    libraries = [standard_library, os.path.join(standard_library, "lib-dynload")]
    installed = [place for place in sys.path if place.endswith(("site-packages", "dist-packages"))]
    if PathFinder.find_spec(name, installed):  # A timm.py may well import timm.
        libraries += installed
        name += "_"
    sys.path[:0] = [*libraries, str(path.parent)]

    # The file keeps its own name where that is free, so that its neighbours can import it.
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    # With a search location, `from .layers import Block` finds a neighbour too.
    spec = importlib.util.spec_from_file_location(
        name, path, submodule_search_locations=[str(path.parent)]
    )
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
