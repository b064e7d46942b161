"""The HTML page and `gradkeel report`."""

import base64
import itertools
import json
import os
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from gradkeel.cli import main
from tests.helpers import run
from tests.monitor.test_log import Run, full_disk
from tests.native.builds import needs

HOSTILE = (
    "</script><img src=x onerror=document.title=1>",
    '<a href="x">&amp;{{ 1 }}',
    "[red]\x1b[2J",
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.data = [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        tag, attributes = self.tags[-1] if self.tags else ("", {})
        if attributes.get("id") == "run-data" and text.strip():
            self.data = json.loads(text)
        elif tag not in ("script", "style", "title") and text.strip():
            self.texts.append(text.strip())


def page_of(monitor, folder):
    monitor.save_report(folder / "page.html")
    return Page((folder / "page.html").read_text("utf-8"))


@pytest.mark.parametrize(
    ("norms", "verdict"),
    [
        ((), "No steps have been recorded"),
        ((1, 1), "Healthy: no alerts"),
        ((1, torch.nan), "Critical in 2 layers at the last step"),
        ((torch.nan, 1), "Healthy now, after 1 alert"),
    ],
)
def test_the_verdict_comes_first(tmp_path, norms, verdict):
    assert page_of(Run(None).steps(*norms), tmp_path).texts[0] == verdict


@pytest.mark.parametrize("has_log", [False, True])
def test_a_long_run_keeps_its_single_steps(tmp_path, has_log):
    norms = np.ones(1500)
    norms[[701, 902, 1203]] = 1000, 1e-6, np.nan
    data = page_of(Run(tmp_path if has_log else None).steps(*norms), tmp_path).data
    low, high = (
        np.frombuffer(base64.b64decode(data["series"][key]), "<f4").reshape(2, -1)[0]
        for key in ("low", "high")
    )
    assert len(high) == len(data["ranges"]) <= 512

    def steps_where(mask):
        return [data["ranges"][index] for index in np.flatnonzero(mask)]

    assert steps_where(high == 1000) == [[700, 703]]
    assert steps_where(low < 1) == [[900, 903]]
    assert steps_where(high == np.inf) == [[1200, 1203]]
    assert {(kind, step) for _, _, kind, step in data["marks"]} == {
        ("exploding", 701),
        ("nonfinite", 1203),
    }


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    page = page_of(Run(None, HOSTILE).steps(1, torch.nan), tmp_path)
    assert set(HOSTILE) <= set(page.texts)
    assert page.data["names"] == list(HOSTILE)
    assert not [tag for tag, attributes in page.tags if "src" in attributes or tag == "link"]
    assert {attributes["href"] for _, attributes in page.tags if "href" in attributes} == {"#layer"}


@needs("chromium")
def test_a_browser_draws_it_with_names_as_text(tmp_path):
    Run(None, HOSTILE[:2]).steps(*[1] * 30, torch.nan).save_report(tmp_path / "page.html")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1200,900", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    page = Page(run(shutil.which("chromium"), *flags, (tmp_path / "page.html").as_uri()))
    tags = [tag for tag, _ in page.tags]
    assert "image" in tags  # the heat map
    assert "img" not in tags
    buttons = {x["data-title"] for _, x in page.tags if "modebar-btn" in x.get("class", "")}
    expected = {"Zoom", "Pan", "Zoom in", "Zoom out", "Reset axes"}
    assert {title for title in buttons if not title.startswith("Download")} == expected
    assert {"exploding threshold", "entropy, in nats"} <= set(page.texts)
    assert page.texts.count(HOSTILE[1]) >= 3  # in the heat map, the menu and the table


def test_the_chart_buttons_are_listed_and_plotly_knows_them(tmp_path):
    Run(None).steps(1).save_report(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text("utf-8")
    groups = json.loads(re.search(r"const BUTTONS = (.*);", html)[1])
    assert "modeBarButtons: BUTTONS" in html
    for name in itertools.chain(*groups):
        assert f'name:"{name}"' in html
        assert "cloud" not in name.lower()


def test_a_gap_shows_in_the_summary_the_page_and_the_json(tmp_path, capsys):
    run = Run(tmp_path / "log")
    run.steps(1, 1)
    with full_disk(250):
        run.steps(1, torch.nan, 1)
    note = "3 steps from 2 to 4 are missing: they could not be written to the log."
    texts = page_of(run.monitor, tmp_path).texts
    assert texts[0] == "Incomplete log, with 1 alert in what remains"
    assert texts.count(f"Note: {note}") == 1

    # Without the monitor, which still holds the alerts.
    assert main(["report", str(tmp_path / "log"), f"--json={tmp_path / 'a.json'}"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Incomplete log, with 0 alerts")
    assert note in output
    assert note in json.loads((tmp_path / "a.json").read_text())["notes"]


@pytest.mark.parametrize(
    ("norms", "verdict"),
    [
        ((torch.nan,), "Critical in 2 layers at the last step"),
        ((torch.nan, 1), "Earlier gradients held NaN or inf"),
    ],
)
def test_a_nan_whose_alert_is_in_an_earlier_log_is_not_healthy(tmp_path, norms, verdict):
    run = Run(tmp_path)
    run.monitor.load_state_dict(Run(None).steps(torch.nan).state_dict())
    assert page_of(run.steps(*norms), tmp_path).texts[0] == verdict


def test_the_command_summarizes_and_exports(tmp_path, capsys):
    Run(tmp_path, HOSTILE[::-1]).steps(1, torch.nan)
    exports = [f"--csv={tmp_path / 'out/a.csv'}", f"--json={tmp_path / 'a.json'}"]
    assert main(["report", str(tmp_path), *exports]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Critical in 3 layers")
    assert r"[red]\x1b[2J" in output
    assert all((tmp_path / name).stat().st_size for name in ("report.html", "out/a.csv", "a.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "not a monitor's log_dir"),
        ([".", "--csv=steps.bin"], "part of the log"),
        ([".", "--html=run.json/page.html"], "page.html"),
    ],
)
def test_the_command_names_what_is_wrong(tmp_path, monkeypatch, capsys, arguments, message):
    Run(tmp_path).steps(1)
    monkeypatch.chdir(tmp_path)
    before = sorted(os.listdir())
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == before


def test_a_page_that_was_not_asked_for_does_not_fail_the_command(tmp_path, capsys, monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only")

    Run(tmp_path).steps(1)
    monkeypatch.setattr("gradkeel.cli._report.write_report", refuse)
    assert main(["report", str(tmp_path), "--json"]) == 0
    output, errors = capsys.readouterr()
    assert (len(json.loads(output)["steps"]), "--html" in errors) == (1, True)
