"""Arguments and exit codes."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from gradkeel import __version__
from gradkeel.cli import _demo, _doctor, _graph, _report
from gradkeel.cli._loading import CommandError
from gradkeel.cli._text import MAX_BYTES, UnusableText


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names in any script
    # File names are shown as they are, not as rich's markup.
    console = Console(markup=False, emoji=False, highlight=False)
    try:
        if args.command == "doctor":
            return 0 if _doctor.run(console) else 1
        if args.command == "report":
            _report.run(console, args.run, args.html, args.csv, args.json)
        elif args.command == "graph":
            _graph.run(console, args)
        else:
            _demo.run(console, args.text, args.encoding, args.steps)
    except (UnusableText, CommandError) as error:
        print(f"gradkeel {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradkeel", description="Sound gradients for PyTorch.")
    parser.add_argument("--version", action="version", version=f"gradkeel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "train a small character transformer with BGEAdam and with fused AdamW"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help=f"text to learn, up to {MAX_BYTES >> 20} MiB (default: Python's own documentation)",
    )
    demo.add_argument("--encoding", help="that of FILE, such as cp1251 (default: detect it)")
    demo.add_argument("--steps", type=_positive, default=200, help="default: %(default)s")

    summary = "show versions and back ends, and check each kernel against plain torch"
    commands.add_parser("doctor", help=summary, description=summary)

    summary = "summarize a monitor's run log, and write it as one HTML page"
    report = commands.add_parser("report", help=summary, description=summary)
    report.add_argument("run", type=Path, metavar="RUN", help="the monitor's log_dir")
    report.add_argument("--html", type=Path, metavar="FILE", help="default: RUN/report.html")
    report.add_argument("--csv", type=Path, metavar="FILE", help="also export every step as CSV")
    report.add_argument("--json", type=Path, metavar="FILE", help="also export every step as JSON")

    summary = "count a model's FLOPs and memory, and find what to optimize"
    _graph.add_arguments(commands.add_parser("graph", help=summary, description=summary))
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)
