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
    """Where text for people goes, and where data for programs does."""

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
        """A page that nobody asked for must not fail the command."""
        try:
            self.write((asked or default, write))
        except OSError as error:
            if asked or isinstance(error, BrokenPipeError):
                raise
            self.say(f"The page could not be written ({error}): choose a place with --html")


def add_json(
    parser: argparse.ArgumentParser, what: str, action: str | type[argparse.Action] = "store"
) -> None:
    text = f"write {what} as JSON; without FILE, to stdout, with the usual text on stderr"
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
    """Add the one positional argument. With ``is_target``, which recognizes it, it is optional."""
    nargs = "?" if is_target else None
    action = parser.add_argument("target", nargs=nargs, metavar=metavar, help=text)
    action.required = False  # It may turn up after --json, which only resolve_target can tell.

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
        raise CommandError("each output needs a file of its own, other than the input")
    # Which files the user's code imports is not known yet, so all Python files are kept safe.
    if sources := [path for path in paths if path.suffix == ".py" and path.exists()]:
        raise CommandError(f"{sources[0]} is Python code: each output needs a file of its own")
    if folders := [path for path in paths if path.is_dir()]:
        raise CommandError(f"{folders[0]} is a folder: name a file")


def text_writer(make_text: Callable[[], str]) -> Writer:
    def write(path: Path) -> None:
        with replacing(path) as file:
            file.write(make_text())

    return write
