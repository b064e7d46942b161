"""``gradkeel report``: a run log as a summary, a page, and exports."""

import argparse
from functools import partial
from pathlib import Path

from gradkeel.cli._arguments import Terminal, add_html, add_json, add_target, check_outputs
from gradkeel.cli._loading import CommandError
from gradkeel.monitor import LOG_FILES, RunLog, print_summary, summarize_log
from gradkeel.report import write_report

SUMMARY = "summarize a monitor's run log, and write it as one HTML page"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "RUN", "the monitor's log_dir")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every step as CSV")
    parser.add_argument(
        "--tensorboard", type=Path, metavar="FOLDER", help="write the run as TensorBoard's events"
    )
    add_json(parser, "every step")
    add_html(parser, "the run", "RUN/report.html")


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    given = Path(args.target)
    folder = given.parent if given.name in LOG_FILES and given.is_file() else given
    outputs = html, csv, json = args.html or folder / "report.html", args.csv, args.json
    own_files = {(folder / name).resolve() for name in LOG_FILES}
    if clashes := [path for path in outputs if path and path.resolve() in own_files]:
        raise CommandError(f"{clashes[0]} is part of the log: choose another name")
    check_outputs(outputs)
    log = RunLog(folder)
    summary = summarize_log(log)
    print_summary(terminal.console, summary)
    terminal.say("")
    terminal.write_page(args.html, html, partial(write_report, [summary], None))
    terminal.write((csv, log.to_csv), (json, log.to_json))
    terminal.write((args.tensorboard, partial(_write_events, log)))
    return 0


def _write_events(log: RunLog, folder: Path) -> None:
    try:
        from gradkeel.integrations.tensorboard import SummaryWriter, write_to_tensorboard
    except ImportError as error:
        raise CommandError(str(error)) from None
    with SummaryWriter(str(folder)) as writer:
        write_to_tensorboard(log, writer)
