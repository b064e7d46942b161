"""Matching saved layer names to a model's, whatever wrappers either had around it."""

from collections.abc import Collection, Sequence

from gradkeel._compat.modules import without_wrappers


def match_names(saved: Sequence[str], names: Collection[str]) -> list[str]:
    """Return the saved names, respelled to match ``names`` where only a wrapper's prefix differs.

    For example, ``"module.fc.weight"`` becomes ``"fc.weight"`` if ``names`` has the latter.
    """
    exact = set(saved).intersection(names)
    unmatched = {without_wrappers(name): name for name in names if name not in exact}
    return [x if x in exact else unmatched.pop(without_wrappers(x), x) for x in saved]


def describe_misfit(
    saved: Sequence[str], names: Sequence[str], changed: Collection[str]
) -> str | None:
    """Describe how the saved names differ from the model's, or return None if they match.

    The order does not matter, nor do the ``changed`` names, which were added or removed in mid-run.
    """
    shared = set(saved).intersection(names).union(changed)
    extra, lacking = ([name for name in side if name not in shared] for side in (saved, names))
    if extra and lacking:
        return f"it has {extra[0]!r} where this run has {lacking[0]!r}"
    if extra:
        return f"it also has {extra[0]!r}"
    return f"it lacks {lacking[0]!r}" if lacking else None
