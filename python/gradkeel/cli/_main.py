"""The commands, and their exit codes."""

import argparse
import contextlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from rich.console import Console

from gradkeel import __version__
from gradkeel._backends import why_isa_is_unusable
from gradkeel.cli import _audit, _demo, _doctor, _graph, _report, _run, _watch
from gradkeel.cli._arguments import STANDARD_OUTPUT, Terminal
from gradkeel.cli._loading import CommandError

_COMMANDS = {
    "run": _run,
    "watch": _watch,
    "report": _report,
    "graph": _graph,
    "audit": _audit,
    "demo": _demo,
    "doctor": _doctor,
}
_EXIT_CODES = (
    "Exit codes: 0 on success, 1 if a check failed, 2 if the command could not run, "
    "130 if it was interrupted."
)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with code 1, which here means a failed check.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    args = _parser().parse_args(argv)
    args.is_own_process = argv is None
    if "resolve_target" in args:
        args.resolve_target(args)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name may have characters that stdout cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    # With data on standard output, nothing else may go there, not even what a model prints.
    data, text = sys.stdout, sys.stderr if STANDARD_OUTPUT in vars(args).values() else sys.stdout
    # File names are shown as they are, not as rich's markup.
    console = _Console(file=text, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if console.width == 0:  # Some CI runners set COLUMNS=0, and rich would print nothing.
        console.width = 80
    try:
        if problem := why_isa_is_unusable():
            raise CommandError(problem)
        with contextlib.redirect_stdout(text):
            code: int = _COMMANDS[args.command].run(Terminal(console, data), args)
    except BrokenPipeError:  # As under `head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CommandError, ValueError, OSError) as error:
        print(f"gradkeel {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradkeel",
        description="Monitor and debug PyTorch training and its gradients.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"gradkeel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        description = f"{summary[0].upper()}{summary[1:]}."
        own = commands.add_parser(name, help=summary, description=description, epilog=_EXIT_CODES)
        command.add_arguments(own)
    return parser
