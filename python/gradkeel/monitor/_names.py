"""Matching saved layer names to a model's, whatever wrappers either had around it."""

from collections.abc import Collection, Sequence

# Early releases saved names with these in them. "module" is that of DistributedDataParallel.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def match_names(saved: Sequence[str], names: Collection[str]) -> list[str]:
    """Return the saved names, each spelled as in ``names`` if only wrappers set the two apart."""

    def unwrapped(name: str) -> str:
        *path, last = name.split(".")
        return ".".join([*(part for part in path if part not in _WRAPPERS), last])

    exact = set(saved).intersection(names)
    unmatched = {unwrapped(name): name for name in names if name not in exact}
    return [name if name in exact else unmatched.pop(unwrapped(name), name) for name in saved]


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
