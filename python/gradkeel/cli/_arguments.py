"""The arguments and the output files that commands have in common."""

import argparse
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TextIO

from rich.console import Console

from gradkeel._arguments import check_count
from gradkeel._files import replacing
from gradkeel.cli._loading import CommandError

STANDARD_OUTPUT = Path("-")

Writer = Callable[[Path], object]


class Terminal(NamedTuple):
    """The two output streams: ``console`` for text that people read, ``data`` for JSON or DOT."""

    console: Console
    data: TextIO

    def say(self, text: object) -> None:
        self.console.print(str(text))

    def write(self, *outputs: tuple[Path | None, Writer]) -> None:
        """Write each output that was asked for."""
        for path, write in outputs:
            if path == STANDARD_OUTPUT:
                with tempfile.TemporaryDirectory() as folder:
                    write(draft := Path(folder, "output"))
                    with draft.open(encoding="utf-8") as file:
                        shutil.copyfileobj(file, self.data)
                print(file=self.data)
            elif path:
                write(path)
                self.say(f"Wrote {path}")

    def write_page(self, asked: Path | None, default: Path, write: Writer) -> None:
        """Write an HTML page. An OSError fails the command only if the user named the file."""
        try:
            self.write((asked or default, write))
        except OSError as error:
            if asked or isinstance(error, BrokenPipeError):
                raise
            self.say(f"The HTML page could not be written ({error}). Choose a path with --html.")


def add_json(
    parser: argparse.ArgumentParser, what: str, action: str | type[argparse.Action] = "store"
) -> None:
    text = f"write {what} as JSON. Without FILE, the JSON goes to stdout and other text to stderr"
    parser.add_argument(
        "--json",
        action=action,
        type=Path,
        nargs="?",
        const=STANDARD_OUTPUT,
        metavar="FILE",
        help=text,
    )


def add_target(
    parser: argparse.ArgumentParser,
    metavar: str,
    text: str,
    is_target: Callable[[str], bool] | None = None,
) -> None:
    """Add the command's positional argument, which may also come straight after ``--json``.

    If ``is_target`` is given, the argument is optional. That function then decides whether a word
    after ``--json`` is the target or the output file.
    """
    nargs = "?" if is_target else None
    action = parser.add_argument("target", nargs=nargs, metavar=metavar, help=text)
    action.required = False  # resolve_target checks this, since the target may follow --json.

    def resolve_target(args: argparse.Namespace) -> None:
        """In ``report --json RUN``, argparse takes the target for the optional value of --json."""
        has_only_a_file = args.target is None and args.json not in (None, STANDARD_OUTPUT)
        if has_only_a_file and (is_target is None or is_target(str(args.json))):
            args.target, args.json = str(args.json), STANDARD_OUTPUT
        if args.target is None and is_target is None:
            parser.error(f"the following arguments are required: {metavar}")

    parser.set_defaults(resolve_target=resolve_target)


def add_html(parser: argparse.ArgumentParser, what: str, default: str | None = None) -> None:
    text = f"write {what} as one HTML page" + (f" (default: {default})" if default else "")
    parser.add_argument("--html", type=Path, metavar="FILE", help=text)


def whole_number(low: int, high: float = math.inf) -> Callable[[str], int]:
    def read(text: str) -> int:
        try:
            check_count("the value", int(text) if text.isdecimal() else text, low, high)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None
        return int(text)

    return read


def check_outputs(outputs: Iterable[Path | None], *inputs: str | Path | None) -> None:
    """Refuse, before any work, outputs that would overwrite each other or an input."""
    paths = [path.resolve() for path in outputs if path]
    if len(set(paths) - {Path(x).resolve() for x in inputs if x}) < len(paths):
        taken = [*paths, *{Path(x).resolve() for x in inputs if x}]
        repeated = next(path for path in paths if taken.count(path) > 1)
        raise CommandError(
            f"{repeated} is named twice, and would be overwritten. Give each output a file of its "
            "own that is not an input"
        )
    # Which files the user's code imports is not known yet, so all Python files are kept safe.
    if sources := [path for path in paths if path.suffix == ".py" and path.exists()]:
        raise CommandError(
            f"{sources[0]} is a Python file, and would be overwritten. Give each output a "
            "file of its own"
        )
    if folders := [path for path in paths if path.is_dir()]:
        raise CommandError(f"{folders[0]} is a folder, but an output must be a file")


def text_writer(make_text: Callable[[], str]) -> Writer:
    def write(path: Path) -> None:
        with replacing(path) as file:
            file.write(make_text())

    return write
