"""A run's summary for a terminal."""

from collections import Counter
from typing import TYPE_CHECKING

from gradkeel._text import printable
from gradkeel.monitor.summary.page import RunSummary
from gradkeel.monitor.summary.verdict import TOLD_STORIES

if TYPE_CHECKING:
    from rich.console import Console

STYLES = {"healthy": "bold green", "warning": "bold yellow", "critical": "bold red"}
_MAX_ALERTS = 10


def print_summary(console: "Console", summary: RunSummary) -> None:
    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, markup=False, emoji=False, highlight=False)

    verdict, alerts = summary.judged()
    say(verdict.headline, STYLES.get(verdict.health))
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
