"""Amounts with their units. A kilobyte is 1,000 bytes."""

from collections.abc import Mapping

UNKNOWN = "-"


def _scaled(amount: float, prefixes: tuple[str, ...]) -> str:
    for prefix in prefixes[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {prefix}"
        amount /= 1000
    return f"{amount:.3g} {prefixes[-1]}"


def in_bytes(size: float | None) -> str:
    return UNKNOWN if size is None else _scaled(size, ("B", "kB", "MB", "GB", "TB"))


def in_bytes_by_kind(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{kind.replace('_', ' ')} {in_bytes(size)}" for kind, size in sizes.items())


def in_flops(count: float | None) -> str:
    """Return a number and a prefix, for "FLOPs" to follow."""
    return UNKNOWN if count is None else _scaled(count, ("", "k", "M", "G", "T", "P"))


def in_seconds(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else _scaled(seconds * 1e6, ("us", "ms", "s"))


def in_full(count: int | None) -> str:
    return UNKNOWN if count is None else f"{count:,}"
