"""``gradkeel watch``: a live view of a run."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gradkeel._text import printable
from gradkeel.cli._arguments import Terminal
from gradkeel.cli._loading import CommandError
from gradkeel.monitor import HEALTHS, LOG_FILES, STYLES, Step, Tail, stories

SUMMARY = "show a live view of a training run, until its monitor closes"

_SECONDS_BETWEEN_LOOKS = 0.5
# When the output is a file or a pipe, a view is printed this often, and at each new alert.
_SECONDS_BETWEEN_PRINTS = 30
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH, _MAX_LAYERS, _MAX_ALERTS = 40, 8, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="the monitor's log_dir")
    parser.add_argument("--once", action="store_true", help="show the run as it is now, and exit")


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    folder, console = args.folder, terminal.console
    folder = folder.parent if folder.name in LOG_FILES and folder.is_file() else folder
    if folder.is_file() or (args.once and not (folder / LOG_FILES[0]).exists()):
        raise CommandError(
            f"{folder} is not a monitor's log_dir. Give the folder that was passed as log_dir= or "
            "--log-dir"
        )
    tail, printed, printed_at = Tail(folder), None, -math.inf
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            # Check for a writer before reading, so that the last read sees all that was written.
            has_log, is_running = (folder / LOG_FILES[0]).exists(), tail.has_writer()
            tail.refresh()
            view = _view(folder, tail, is_running)
            if args.once or (has_log and not is_running):
                break
            news = tail.last and tail.last.alerts[-1:]
            if console.is_terminal:
                live.update(view, refresh=True)
            elif news != printed or time.monotonic() > printed_at + _SECONDS_BETWEEN_PRINTS:
                console.print(view, "", soft_wrap=False)
                printed, printed_at = news, time.monotonic()
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    console.print(view, soft_wrap=False)
    return 0


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _view(folder: Path, tail: Tail, is_running: bool) -> RenderableType:
    if not (step := tail.last):
        has_ended = (folder / LOG_FILES[0]).exists() and not is_running
        return _text(f"{folder} has no steps" if has_ended else f"Waiting for a step in {folder}")
    healths = np.nan_to_num(step.columns["health"])
    level = int(max(healths.max(), step.scalars.get("global_health", 0)))
    # As in the final summary, an unusual norm alone does not count if the run has no alert.
    health = HEALTHS[level if step.alerts or level == 2 else 0]
    parts: list[RenderableType] = [
        _text(f"{folder}: {health} at step {step.number:,}", STYLES[health]),
        _text(_pace(tail, step) if is_running else "The run has ended."),
    ]
    for name in ("loss", "global_norm"):
        if values := [scalars[name] for _, _, scalars in tail.recent if name in scalars]:
            parts.append(_text(f"{name:12}{values[-1]:<11.4g}{_curve(values)}"))
    parts += ["", _layers(step)]
    if step.alerts:
        worst = stories(step.alerts)[0]
        parts += ["", _text(f"Worst event: {worst}.", "bold"), _text(worst.origin.advice), ""]
        parts += [_text(str(x), STYLES[x.severity]) for x in step.alerts[-_MAX_ALERTS:]]
    return Group(*parts)


def _pace(tail: Tail, last: Step) -> str:
    age = f"The last step was {max(time.time() - last.time, 0):,.0f} s ago"
    if not tail.recent or (seconds := last.time - tail.recent[0][1]) <= 0:
        return f"{age}."
    return f"{age}, at {(last.number - tail.recent[0][0]) / seconds:,.3g} steps per second."


def _curve(values: list[float]) -> str:
    """Return a sparkline. A bar shows the maximum of a few values, and "!" marks NaN or inf."""
    parts = np.array_split(np.array(values), min(len(values), _CURVE_WIDTH))
    peaks = np.array([part.max() for part in parts])
    if not len(finite := peaks[np.isfinite(peaks)]):
        return "!" * len(peaks)
    edges = (np.geomspace if finite.min() > 0 else np.linspace)(finite.min(), finite.max(), 9)
    return "".join(_BARS[edges[1:-1].searchsorted(x)] if np.isfinite(x) else "!" for x in peaks)


def _layers(step: Step) -> Table:
    """Return a table of the least healthy parameters. Ties go to the larger gradient norm."""
    table, columns = Table(box=None, pad_edge=False), step.columns
    table.add_column("parameter", overflow="fold")
    table.add_column("health")
    for title in ("gradient norm", "update ratio"):
        table.add_column(title, justify="right")
    order = np.lexsort((-np.nan_to_num(columns["norm"], nan=np.inf), -columns["health"]))
    watched = [index for index in order.tolist() if not math.isnan(columns["health"][index])]
    for index in watched[:_MAX_LAYERS]:
        health, ratio = HEALTHS[int(columns["health"][index])], columns["update_ratio"][index]
        cells = f"{columns['norm'][index]:.3g}", "" if math.isnan(ratio) else f"{ratio:.2g}"
        table.add_row(_text(step.names[index]), _text(health, STYLES[health]), *cells)
    if len(watched) > _MAX_LAYERS:
        table.add_row(f"... and {len(watched) - _MAX_LAYERS:,} more")
    return table
