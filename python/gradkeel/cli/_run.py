"""``gradkeel run``: run a script as Python would, with a monitor on each optimizer."""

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
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [script arguments]"
    parser.epilog = (
        "The exit code is the script's own. It is 1 if --stop-on ended the run, and 2 if the "
        "script could not be started."
    )
    parser.allow_abbrev = False  # One of the script's options may be a prefix of one of ours.
    parser.add_argument(
        "--log-dir",
        type=Path,
        default=Path("runs", "gradkeel"),
        metavar="FOLDER",
        help="where to write the log and report.html. An earlier run's log is moved to a "
        "subfolder (default: %(default)s)",
    )
    parser.add_argument(
        "--stop-on",
        choices=("critical", "warning"),
        help="stop the script at the first alert of this severity or higher",
    )
    parser.add_argument(
        "--keep-incidents",
        type=whole_number(0),
        default=3,
        metavar="COUNT",
        help="save the batch and the weights when a critical alert occurs, at most COUNT times; "
        "0 saves none (default: %(default)s)",
    )
    parser.add_argument(
        "--activations",
        action="store_true",
        help="also monitor module outputs and attention logits",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise CommandError(
            "name a script to run, as in `gradkeel run train.py`, or a module after -m"
        )
    if not (args.is_module or os.path.exists(program[0])):
        raise CommandError(
            f"there is no file {program[0]}. Give the script's path without python before it, "
            "as in `gradkeel run train.py`"
        )
    if args.log_dir.exists() and not args.log_dir.is_dir():
        raise CommandError(f"--log-dir must be a folder, but {args.log_dir} is a file")
    folder = str(args.log_dir.absolute())
    settings = Settings(folder, args.stop_on, args.keep_incidents, args.activations, time.time())
    command = [sys.executable, *["-m"] * args.is_module, *program]
    if not args.is_own_process:
        return subprocess.call(command, env=settings.environment())
    # Replace this process, so that the script receives signals and sets the exit code directly.
    os.execve(sys.executable, command, settings.environment())
