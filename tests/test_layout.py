"""The rules of the source tree that import-linter cannot hold."""

import ast
from collections import defaultdict

from tests.helpers import ROOT

PACKAGE = ROOT / "python/gradkeel"
# The public methods of named tuples and enums, and Python's own.
STANDARD = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit"}


def parts():
    """Return the syntax trees' nodes by top-level package or module."""
    nodes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        nodes[path.relative_to(PACKAGE).parts[0]] += ast.walk(ast.parse(path.read_text("utf-8")))
    return nodes


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_by(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
    return [node.attr] if is_own else []


def test_no_part_uses_the_private_members_of_another_or_of_a_library():
    found = set()
    for part, nodes in parts().items():
        own = STANDARD.union(*map(names_defined_by, nodes))
        for node in nodes if part != "_compat" else ():
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
                found.add(f"{part}: {ast.unparse(node)}")
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("gradkeel"):
                words = [*node.module.split("."), *(alias.name for alias in node.names)]
                found |= {f"{part}: {node.module}" for word in words if is_private(word)}
    assert found == set()


def test_no_folder_is_wider_than_16_files():
    folders = {path.parent for path in PACKAGE.rglob("*.py")}
    assert [folder for folder in folders if len(list(folder.glob("*.py*"))) > 16] == []
