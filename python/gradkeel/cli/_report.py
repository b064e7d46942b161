"""``gradkeel report``: a run log as a summary, a page, and exports."""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

from gradkeel._text import printable
from gradkeel.cli._arguments import Terminal, add_html, add_json, add_target, check_outputs
from gradkeel.cli._loading import CommandError
from gradkeel.monitor import LOG_FILES, TOLD_STORIES, RunLog, RunSummary, summarize_log
from gradkeel.report import write_report

SUMMARY = "summarize a monitor's run log, and write it as one HTML page"

_STYLES = {"healthy": "bold green", "warning": "bold yellow", "critical": "bold red"}
_MAX_ALERTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "RUN", "the monitor's log_dir")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every step as CSV")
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
    _print_summary(terminal, summary)
    terminal.say("")
    terminal.write_page(args.html, html, partial(write_report, [summary], None))
    terminal.write((csv, log.to_csv), (json, log.to_json))
    return 0


def _print_summary(terminal: Terminal, summary: RunSummary) -> None:
    def say(text: str, style: str | None = None) -> None:
        terminal.console.print(
            printable(text), style=style, markup=False, emoji=False, highlight=False
        )

    verdict, alerts = summary.judged()
    say(verdict.headline, _STYLES.get(verdict.health))
    say(verdict.extent)
    for note in summary.notes:
        say(f"Note: {note}")
    if not verdict.first:
        return
    say("")
    say(f"Worst event: {verdict.stories[0]}.", "bold")
    say(f"Start with {verdict.first}.")
    say(verdict.first.advice)
    for story in verdict.stories[1:TOLD_STORIES]:
        say(f"Also: {story}.")
    say("")
    kinds = Counter(alert.kind for alert in alerts)
    say(f"Alerts: {', '.join(f'{count:,} {kind}' for kind, count in kinds.most_common())}")
    worst_first = [alert for story in verdict.stories for alert in story.alerts]
    for alert in worst_first[:_MAX_ALERTS]:
        say(f"  {alert}")
    if len(alerts) > _MAX_ALERTS:
        say(f"  ... and {len(alerts) - _MAX_ALERTS:,} more")
