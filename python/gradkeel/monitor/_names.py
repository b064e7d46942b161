"""Matching saved layer names to a model's, whatever wrappers either had around it."""

from collections.abc import Collection, Sequence

from gradkeel._compat.modules import without_wrappers


def match_names(saved: Sequence[str], names: Collection[str]) -> list[str]:
    """Return the saved names, each spelled as in ``names`` if only wrappers set the two apart."""
    exact = set(saved).intersection(names)
    unmatched = {without_wrappers(name): name for name in names if name not in exact}
    return [x if x in exact else unmatched.pop(without_wrappers(x), x) for x in saved]


def describe_misfit(
    saved: Sequence[str], names: Sequence[str], changed: Collection[str]
) -> str | None:
    """Say why saved layers are another model's, or return None if they are this one's.

    The two may differ in order, and in the ``changed`` layers, which came or went during a run.
    """
    shared = set(saved).intersection(names).union(changed)
    extra, lacking = ([name for name in side if name not in shared] for side in (saved, names))
    if extra and lacking:
        return f"it has {extra[0]!r} where there is now {lacking[0]!r}"
    if extra:
        return f"it also has {extra[0]!r}"
    return f"it lacks {lacking[0]!r}" if lacking else None
