"""A run's summary, and a comparison of runs, for a terminal."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from gradkeel._text import printable, text_table
from gradkeel.monitor.summary.comparison.result import RunComparison
from gradkeel.monitor.summary.page import RunSummary

if TYPE_CHECKING:
    from rich.console import Console

STYLES = {"healthy": "bold green", "warning": "bold yellow", "critical": "bold red"}
_MAX_ALERTS, _MAX_DIFFERENCES = 10, 6


def _say(console: "Console", text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style, markup=False, emoji=False, highlight=False)


def print_summary(console: "Console", summary: RunSummary) -> None:
    say = partial(_say, console)
    verdict, alerts = summary.judged()
    say(verdict.headline, STYLES.get(verdict.health))
    say(verdict.extent)
    for note in summary.notes:
        say(f"Note: {note}")
    if not verdict.first:
        return
    say("")
    say(f"Worst event: {verdict.stories[0]}.", "bold")
    say(f"Start with this alert: {verdict.first}.")
    say(verdict.first.advice)
    for story in verdict.told[1:]:
        say(f"Other event: {story}.")
    say("")
    kinds = Counter(alert.kind for alert in alerts)
    say(f"Alerts: {', '.join(f'{count:,} {kind}' for kind, count in kinds.most_common())}")
    worst_first = [alert for story in verdict.stories for alert in story.alerts]
    for alert in worst_first[:_MAX_ALERTS]:
        say(f"  {alert}")
    if len(alerts) > _MAX_ALERTS:
        say(f"  ... and {len(alerts) - _MAX_ALERTS:,} more")


def print_comparison(console: "Console", comparison: RunComparison) -> None:
    say = partial(_say, console)
    for pairing in comparison.pairings:
        is_identical = pairing.is_comparable and not pairing.first
        say(pairing.headline, STYLES["healthy" if is_identical else "warning"])
        for line in [*pairing.explanation(), *(f"Note: {note}" for note in pairing.notes)]:
            say(line)
        titles, *rows = pairing.rows()
        if len(rows) > 1:
            say("What differs at that step, with causes before effects:")
            for line in text_table([titles, *rows[:_MAX_DIFFERENCES]], left_aligned=2):
                say(f"  {line}")
        if len(rows) > _MAX_DIFFERENCES:
            say(f"  ... and {len(rows) - _MAX_DIFFERENCES} more")
        say("")
    for line in text_table(comparison.rows()):
        say(line)
    say("")
    for run in comparison.facts():
        worst = f" Worst event: {run['worst_event']}." if run["worst_event"] else ""
        say(f"{run['run']}: {run['verdict']}.{worst}")
        for note in run["notes"]:
            say(f"  Note: {note}")
