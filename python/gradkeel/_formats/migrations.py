"""Bringing saved data from the version that wrote it to the current one."""

from collections.abc import Callable, Sequence
from typing import Any

Migration = Callable[[dict[str, Any]], dict[str, Any]]


def migrate(
    data: dict[str, Any], version: object, migrations: Sequence[Migration], noun: str
) -> dict[str, Any]:
    """Return saved data in the current version of its format, which is ``len(migrations) + 1``.

    Args:
        data: The data as it was saved.
        version: The version that the data states.
        migrations: The first turns version 1 into version 2, the second 2 into 3, and so on.
        noun: What the data is called in an error, such as ``"graph"``.

    Raises:
        ValueError: If the version is newer than the current one, or is not a valid version.
    """
    current = len(migrations) + 1
    stated = f"the {noun} has format version {version!r}"
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise ValueError(f"{stated}, so it is damaged: a version is a whole number, 1 or more")
    if version > current:
        raise ValueError(
            f"{stated}, and this gradkeel reads up to version {current}: "
            "upgrade gradkeel to load it"
        )
    for migration in migrations[version - 1 :]:
        data = migration(data)
    return data
