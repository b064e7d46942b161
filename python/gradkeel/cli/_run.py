"""``gradkeel run``: a script as Python would run it, with a monitor on each optimizer."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from gradkeel._unedited import Settings
from gradkeel.cli._arguments import Terminal, whole_number
from gradkeel.cli._loading import CommandError

SUMMARY = "run a training script unedited, with a monitor on each of its optimizers"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]"
    parser.epilog = "The exit code is the script's own, 1 after --stop-on, or 2 if it cannot start."
    parser.allow_abbrev = False  # An option of the script's may begin like one of these.
    parser.add_argument(
        "--log-dir",
        type=Path,
        default=Path("runs", "gradkeel"),
        metavar="FOLDER",
        help="for the log and the page; an earlier run's is moved aside (default: %(default)s)",
    )
    parser.add_argument(
        "--stop-on",
        choices=("critical", "warning"),
        help="end the run at the first alert that is this severe",
    )
    parser.add_argument(
        "--keep-incidents",
        type=whole_number(0),
        default=3,
        metavar="COUNT",
        help="save the batch and the weights at this many critical alerts (default: %(default)s)",
    )
    parser.add_argument(
        "--activations", action="store_true", help="also watch outputs and attention logits"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise CommandError("name a script, or a module after -m")
    if not (args.is_module or os.path.exists(program[0])):
        raise CommandError(
            f"there is no file {program[0]}. Give a script, without python before it"
        )
    if args.log_dir.exists() and not args.log_dir.is_dir():
        raise CommandError(f"--log-dir must be a folder, and {args.log_dir} is a file")
    folder = str(args.log_dir.absolute())
    settings = Settings(folder, args.stop_on, args.keep_incidents, args.activations, time.time())
    command = [sys.executable, *["-m"] * args.is_module, *program]
    if not args.is_own_process:
        return subprocess.call(command, env=settings.environment())
    # As the same process, the script gets its signals and gives its exit code itself.
    os.execve(sys.executable, command, settings.environment())
