"""Reading a text file, however it was saved."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

MAX_BYTES = 64 << 20

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)] + ["gb18030"]
_SAMPLE_SIZE = 1 << 16
# Control characters that text has next to none of. Tabs, line ends and escapes are not among them.
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


class UnusableText(ValueError):
    """The text cannot be read or is of no use. The message is for the user."""


class Text(NamedTuple):
    content: str
    source: str


def python_documentation() -> Text:
    """Return the language reference that ``help()`` shows."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UnusableText("this Python ships no documentation: pass --text FILE") from None
    return Text("\n".join(topics[name] for name in sorted(topics)), "Python's documentation")


def read_text(path: Path, encoding: str | None = None) -> Text:
    """Return a file's text with plain line ends. The encoding is detected unless given."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UnusableText(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UnusableText(f"{path} is over the limit of {MAX_BYTES >> 20} MiB: pass a part of it")

    encoding = encoding or _detect_encoding(data)
    try:
        content = _decode(data, encoding).removeprefix("\ufeff")
    except LookupError:
        raise UnusableText(f"{encoding!r} is not an encoding that Python knows") from None
    except UnicodeError as error:
        raise UnusableText(
            f"{path} is not text in {encoding} ({error}): name its encoding with --encoding"
        ) from None
    sample = content[:_SAMPLE_SIZE]
    if len(_CONTROLS.findall(sample)) > len(sample) / 100:
        raise UnusableText(f"{path} looks like binary data, not text")
    if not content.strip():
        raise UnusableText(f"{path} is empty")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), f"{path} ({encoding})")


def _decode(data: bytes, encoding: str) -> str:
    """Decode, but drop a last character that is incomplete, as it may be after ``head -c``."""
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if error.end < len(data) or error.start == 0:
            raise
        return data[: error.start].decode(encoding)


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Spaces and line ends give away UTF-16 and its byte order, whatever the script.
    sample = data[:_SAMPLE_SIZE]
    little, big = (
        sum(map(sample.decode(order, "ignore").count, " \n"))
        for order in ("utf-16-le", "utf-16-be")
    )
    if max(little, big) > 4 * min(little, big) + len(sample) / 2000:
        return "utf-16-le" if little > big else "utf-16-be"
    try:
        _decode(data, "utf-8")
    except UnicodeDecodeError:
        return _guess_legacy_encoding(data)
    return "utf-8"


def _guess_legacy_encoding(data: bytes) -> str:
    candidates = [*_CODE_PAGES, "utf_16_le", "utf_16_be"]
    matches = charset_normalizer.from_bytes(data, cp_isolation=candidates)
    best = matches.best()
    if best is None:
        return "cp1252"  # It cannot be told; decoding will say what is wrong, if anything.
    # Latin text fits many code pages about equally well, and Western is the most common.
    for match in matches:
        fits_as_well = match.chaos <= best.chaos or match.coherence > best.coherence
        if "cp1252" in match.could_be_from_charset and fits_as_well:
            return "cp1252"
    return best.encoding
