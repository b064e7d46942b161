"""``gradkeel report``: a run log as a summary, a page, and exports."""

import argparse
from functools import partial
from pathlib import Path

from gradkeel.cli._arguments import Terminal, add_html, add_json, add_target, check_outputs
from gradkeel.cli._loading import CommandError
from gradkeel.monitor import RunLog
from gradkeel.monitor._log_format import MAX_BYTES
from gradkeel.monitor._overview import Overview
from gradkeel.monitor._terminal import print_summary
from gradkeel.report import write_report

SUMMARY = "summarize a monitor's run log, and write it as one HTML page"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "RUN", "the monitor's log_dir")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every step as CSV")
    add_json(parser, "every step")
    add_html(parser, "the run", "RUN/report.html")


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    given = Path(args.target)
    folder = given.parent if given.name in MAX_BYTES and given.is_file() else given
    outputs = html, csv, json = args.html or folder / "report.html", args.csv, args.json
    own_files = {(folder / name).resolve() for name in MAX_BYTES}
    if clashes := [path for path in outputs if path and path.resolve() in own_files]:
        raise CommandError(f"{clashes[0]} is part of the log: choose another name")
    check_outputs(outputs)
    log = RunLog(folder)
    overview = Overview.of(log)
    print_summary(terminal.console, overview)
    terminal.say("")
    terminal.write_page(args.html, html, partial(write_report, [overview], None))
    terminal.write((csv, log.to_csv), (json, log.to_json))
    return 0
