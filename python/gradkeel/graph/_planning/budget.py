"""Reading an amount of memory as people type it."""

import math
import re

from gradkeel._arguments import to_float

_AMOUNT = re.compile(
    r"(?P<number>[\d.,]*\d\.?(?:e\+?\d{1,2})?)"
    r"(?:(?P<prefix>[kmgt])(?:(?P<binary>i|[ie]bi)|ilo|ega|iga|era|igs?)?)?(?P<bytes>b|bytes?)?"
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def read_budget(budget: object) -> int:
    """Return the number of bytes in a budget such as "24GB", "24 GiB", "24g" or a number.

    KiB, MiB, GiB and TiB are powers of 1,024. The other units are powers of 1,000.
    """
    size = _read_text(budget) if isinstance(budget, str) else to_float(budget)
    if isinstance(budget, bool) or not 1 <= size < math.inf:
        raise ValueError(
            f"budget must be an amount of memory, such as '24GB', '24 GiB' or a number of bytes; "
            f"got {budget!r}"
        )
    return round(size)


def _read_text(text: str) -> float:
    if not (match := _AMOUNT.fullmatch(re.sub(r"[\s_]", "", text.lower()))):
        return math.nan
    number = match["number"]
    try:
        size = float(number.replace(",", "" if _THOUSANDS.fullmatch(number) else "."))
    except ValueError:
        return math.nan
    if match["prefix"]:
        return size * float(1024 if match["binary"] else 1000) ** (
            "kmgt".index(match["prefix"]) + 1
        )
    if 0 < size < 1000 and not match["bytes"]:
        raise ValueError(
            f"budget {text!r} has no unit, and is too small to mean bytes: try '{number}GB'"
        )
    return size
