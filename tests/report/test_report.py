"""The HTML page and `gradkeel report`."""

import itertools
import json
import os
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from gradkeel.cli import main
from tests.helpers import ROOT
from tests.monitor.test_log import Run, full_disk
from tests.report.runs import HOSTILE, lora_run, unpacked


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
        ((1, torch.nan), "Critical in 2 parameter tensors at the last step"),
        ((torch.nan, 1), "1 alert during the run, none active at the last step"),
    ],
)
def test_the_verdict_comes_first_or_under_the_worst_event(tmp_path, norms, verdict):
    texts = page_of(Run(None).steps(*norms), tmp_path).texts
    if torch.nan in norms:
        assert texts.pop(0).startswith("Gradients in a became NaN or inf at step")
    assert texts[0] == verdict


@pytest.mark.parametrize("has_log", [False, True])
def test_a_small_model_keeps_every_step(tmp_path, has_log):
    norms = np.ones(600)
    norms[[301, 402, 503]] = 1000, 2**-20, np.nan
    data = page_of(Run(tmp_path if has_log else None).steps(*norms), tmp_path).data
    ((name, (values,)),) = data["charts"]["panels"][0]["series"]
    assert name == "norm"
    assert unpacked(values).tolist() == 2 * np.nan_to_num(norms, nan=np.inf).tolist()
    assert {(x["kind"], x["step"]) for x in data["alerts"]} == {
        ("exploding", 301),
        ("nonfinite", 503),
    }


@pytest.mark.parametrize("has_log", [False, True])
def test_the_page_counts_trainable_and_frozen_parameters_apart(tmp_path, has_log):
    run = lora_run(tmp_path / "log" if has_log else None)
    assert page_of(run.monitor, tmp_path).texts[1] == "88 parameter tensors"
    extent = page_of(run.steps(1, 1), tmp_path).texts[1]
    assert extent == "12 trainable parameter tensors (76 frozen), 2 steps from 0 to 1, 0 alerts"

    *_, last = run.model.parameters()
    last.requires_grad_(False)
    details = "11 still trainable at the last step, 76 frozen throughout"
    extent = page_of(run.steps(1), tmp_path).texts[1]
    assert extent.startswith(f"12 trainable parameter tensors ({details}), 3 steps")


def test_the_summary_counts_trainable_and_frozen_parameters_apart(tmp_path, capsys):
    lora_run(tmp_path).steps(1, torch.nan)
    assert main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "\n12 trainable parameter tensors (76 frozen), 2 steps" in output
    assert "nonfinite in 12 parameter tensors, such as block0.lora_a" in output
    assert "layers" not in output.replace(str(tmp_path), "")

    assert main(["report", str(ROOT / "tests/stored/v1/run"), f"--html={tmp_path}/a.html"]) == 0
    assert "\n2 trainable parameter tensors, " in capsys.readouterr().out


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    page = page_of(Run(None, HOSTILE).steps(1, torch.nan), tmp_path)
    assert any(HOSTILE[0] in text for text in page.texts)
    assert page.data["names"] == list(HOSTILE)
    assert not [tag for tag, attributes in page.tags if "src" in attributes or tag == "link"]
    assert {attributes["href"][0] for _, attributes in page.tags if "href" in attributes} == {"#"}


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
    assert texts[1] == "Incomplete log, with 1 alert in what remains"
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
        ((torch.nan,), "Critical in 2 parameter tensors at the last step"),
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
    assert output.startswith("Critical in 3 parameter tensors")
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
