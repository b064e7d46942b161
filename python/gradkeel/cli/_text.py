"""Reading a text file in any encoding."""

import codecs
from pathlib import Path
from typing import NamedTuple

import chardet

MAX_BYTES = 64 << 20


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
        raise UnusableText(
            "the default text is Python's built-in documentation, which this installation lacks. "
            "Pass --text FILE"
        ) from None
    return Text("\n".join(topics[name] for name in sorted(topics)), "Python's documentation")


def read_text(path: Path, encoding: str | None = None) -> Text:
    """Return a file's text with plain line ends. The encoding is detected unless given."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UnusableText(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UnusableText(
            f"{path} is over the limit of {MAX_BYTES >> 20} MiB: pass a smaller file"
        )

    encoding = encoding or chardet.detect(data, max_bytes=MAX_BYTES, compat_names=False)["encoding"]
    if encoding is None:
        raise UnusableText(f"{path} looks like binary data: if it is text, pass --encoding")
    try:
        "".encode(encoding)  # This refuses codecs that are not for text, such as base64.
        # An incremental decoder leaves out a last character that `head -c` has cut in two.
        content = codecs.getincrementaldecoder(encoding)().decode(data).removeprefix("\ufeff")
    except LookupError:
        raise UnusableText(f"{encoding!r} is not an encoding that Python knows") from None
    except UnicodeError as error:
        raise UnusableText(
            f"{path} is not text in {encoding} ({error}): name its encoding with --encoding"
        ) from None
    if not content.strip():
        raise UnusableText(f"{path} is empty")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), f"{path} ({encoding})")
