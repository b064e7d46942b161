"""The messages of ``gradkeel run``. They go to stderr, so the script's stdout is unchanged."""

import contextlib
import sys
import traceback
from pathlib import Path

import torch.distributed as dist
from rich.console import Console

from gradkeel._text import printable
from gradkeel.monitor import STYLES, RunLog, print_summary, summarize_log


def own_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _console() -> Console:
    # The script may have replaced sys.stderr, with a file that it has closed by its end.
    return Console(file=sys.__stderr__, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str, health: str = "") -> None:
    with contextlib.suppress(OSError, ValueError):
        _console().print(printable(f"gradkeel: {text}"), style=STYLES.get(health))


def describe_error(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"


def tell_verdict(folder: Path, gap: str | None) -> None:
    """Print the run's summary and write report.html. ``gap`` says what the log lacks, if any."""
    try:
        summary = summarize_log(RunLog(folder))
        if gap:
            summary.notes = list(dict.fromkeys([gap, *summary.notes]))
            summary.is_complete = False
        say(f"summary of the run in {folder}")
        print_summary(_console(), summary)
        summary.save_report(page := folder / "report.html")
        say(f"wrote {page}")
    except Exception as error:
        say(f"cannot write the report, because of {describe_error(error)}")


def tell_of_nothing(passes: int) -> None:
    if passes:
        say(
            f"nothing was monitored: the script ran backward() {passes:,} times, but no "
            "torch.optim.Optimizer took a step. Check that optimizer.step() is called, and that a "
            "GradScaler does not skip every step. If the script updates its weights by hand, "
            "create a gradkeel.GradientMonitor(model) and call its update() after each backward()."
        )
    else:
        say("nothing was monitored, because no torch.optim.Optimizer took a step.")
