"""``gradkeel report``: a run log as a summary, a page, and exports."""

from pathlib import Path

from rich.console import Console

from gradkeel.cli._loading import CommandError
from gradkeel.monitor import RunLog
from gradkeel.monitor._log_format import MAX_BYTES
from gradkeel.monitor._overview import Overview
from gradkeel.report._terminal import print_summary


def run(
    console: Console, folder: Path, html: Path | None, csv: Path | None, json: Path | None
) -> None:
    from gradkeel.report._html import write_html  # Other commands have no need of plotly.

    if folder.name in MAX_BYTES and folder.is_file():
        folder = folder.parent
    html = html or folder / "report.html"
    own_files = {(folder / name).resolve() for name in MAX_BYTES}
    if clashes := [path for path in (html, csv, json) if path and path.resolve() in own_files]:
        raise CommandError(f"{clashes[0]} is part of the log: choose another name")
    try:
        log = RunLog(folder)
        overview = Overview.of(log)
        print_summary(console, overview)
        console.print()
        writers = (
            (html, lambda path: write_html(overview, path)),
            (csv, log.to_csv),
            (json, log.to_json),
        )
        for path, write in writers:
            if path:
                write(path)
                console.print(f"Wrote {path}", soft_wrap=True)
    except (ValueError, OSError) as error:
        raise CommandError(error) from None
