"""``gradkeel report``: summarize and export one run log, or compare several."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from gradkeel.cli._arguments import STANDARD_OUTPUT, Terminal, add_html, add_json, check_outputs
from gradkeel.cli._loading import CommandError
from gradkeel.monitor import (
    LOG_FILES,
    ComparedRun,
    RunComparison,
    RunLog,
    play_back,
    print_comparison,
    print_summary,
    summarize_log,
)
from gradkeel.report import write_report

SUMMARY = "summarize a monitor's run log, or compare several runs, and write an HTML report"


class _FileOrRun(argparse.Action):
    """In ``report --json A B``, argparse takes the first run for the optional value of --json."""

    def __call__(self, _: Any, args: argparse.Namespace, path: Any, option: Any = None) -> None:
        if any((path / name).is_file() for name in LOG_FILES):
            args.runs, path = [*(args.runs or ()), path], STANDARD_OUTPUT
        args.json = path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a monitor's log_dir. If you give several, each is compared with the first"
    runs = parser.add_argument(
        "runs", nargs="+", action="extend", type=Path, metavar="RUN", help=text
    )
    runs.required = False  # resolve_target checks this, since the only run may follow --json.
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every step as CSV")
    parser.add_argument(
        "--tensorboard",
        type=Path,
        metavar="FOLDER",
        help="write the run as TensorBoard event files",
    )
    add_json(parser, "every step (for several runs, the comparison)", _FileOrRun)
    add_html(parser, "the report", "report.html in RUN, or comparison.html in the first of several")

    def resolve_target(args: argparse.Namespace) -> None:
        if not args.runs and args.json in (None, STANDARD_OUTPUT):
            parser.error("the following arguments are required: RUN")
        if not args.runs:
            args.runs, args.json = [args.json], STANDARD_OUTPUT

    parser.set_defaults(resolve_target=resolve_target)


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    folders = [x.parent if x.name in LOG_FILES and x.is_file() else x for x in args.runs]
    is_comparison = len(folders) > 1
    if is_comparison and (args.csv or args.tensorboard):
        option = "--csv" if args.csv else "--tensorboard"
        raise CommandError(f"{option} exports one run, and {len(folders)} were given")
    html = args.html or folders[0] / ("comparison.html" if is_comparison else "report.html")
    outputs = html, args.csv, args.json
    own_files = {(folder / name).resolve() for folder in folders for name in LOG_FILES}
    if clashes := [path for path in outputs if path and path.resolve() in own_files]:
        raise CommandError(
            f"{clashes[0]} is part of the log, and would be overwritten. Choose another name"
        )
    check_outputs(outputs)
    if is_comparison:
        _compare(terminal, args, folders, html)
    else:
        _summarize(terminal, args, RunLog(folders[0]), html)
    return 0


def _summarize(terminal: Terminal, args: argparse.Namespace, log: RunLog, html: Path) -> None:
    summary = summarize_log(log)
    print_summary(terminal.console, summary)
    terminal.say("")
    terminal.write_page(args.html, html, partial(write_report, [summary], None))
    terminal.write((args.csv, log.to_csv), (args.json, log.to_json))
    terminal.write((args.tensorboard, partial(_write_events, log)))


def _compare(terminal: Terminal, args: argparse.Namespace, folders: list[Path], html: Path) -> None:
    # Open all logs first, so that a wrong path fails early.
    logs = [RunLog(folder) for folder in folders]
    comparison = RunComparison(
        [
            ComparedRun(str(folder), summarize_log(log), log.steps, partial(play_back, log))
            for folder, log in zip(folders, logs, strict=True)
        ]
    )
    print_comparison(terminal.console, comparison)
    terminal.say("")
    terminal.write_page(args.html, html, partial(write_report, [comparison], None))
    terminal.write((args.json, comparison.to_json))


def _write_events(log: RunLog, folder: Path) -> None:
    try:
        from gradkeel.integrations.tensorboard import SummaryWriter, write_to_tensorboard
    except ImportError as error:
        raise CommandError(str(error)) from None
    with SummaryWriter(str(folder)) as writer:
        write_to_tensorboard(log, writer)
