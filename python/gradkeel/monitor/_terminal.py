"""A run's summary for a terminal."""

from collections import Counter

from rich.console import Console

from gradkeel._text import printable
from gradkeel.monitor._overview import Overview
from gradkeel.monitor._verdict import events, judge

_STYLES = {"healthy": "bold green", "warning": "bold yellow", "critical": "bold red"}
_MAX_ALERTS = 10


def print_summary(console: Console, run: Overview) -> None:
    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, markup=False, emoji=False, highlight=False)

    alerts = events(run)
    verdict = judge(run, alerts)
    say(verdict.headline, _STYLES.get(verdict.health))
    say(verdict.extent)
    for note in run.notes:
        say(f"Note: {note}")
    if not verdict.first:
        return
    say("")
    say(f"Start with {verdict.first}.", "bold")
    say(verdict.first.advice)
    say("")
    kinds = Counter(alert.kind for alert in alerts)
    say(f"Alerts: {', '.join(f'{count:,} {kind}' for kind, count in kinds.most_common())}")
    for alert in alerts[:_MAX_ALERTS]:
        say(f"  {alert}")
    if len(alerts) > _MAX_ALERTS:
        say(f"  ... and {len(alerts) - _MAX_ALERTS:,} more")
