import json
import linecache
import re

import pytest
import torch
from rich.console import Console

from gradkeel._backends import cpu, rule
from gradkeel.cli import main
from gradkeel.cli._demo import faults, speed
from gradkeel.cli._demo.char_model import MIN_CHARACTERS, Corpus
from gradkeel.cli._demo.training import Comparison
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def _plain_wide_terminal(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.fixture
def _short_demo(monkeypatch):
    """Shorten the part of the demo that does not use the text."""
    monkeypatch.setattr(speed, "SHAPES", speed.SHAPES[:1])


def test_the_demo_learns_like_adamw():
    # The default text changes with Python's version, and so would the losses after so few steps.
    corpus = Corpus((ROOT / "LICENSE").read_text("utf-8"))
    comparison = Comparison(corpus, steps=20)
    comparison.train(Console(quiet=True))
    ours, adamw, _ = (run.stats(corpus.validation)["validation_loss"] for run in comparison.runs)
    assert ours == pytest.approx(adamw, rel=0.02)


def test_the_demo_learns_and_finds_both_faults(capsys, tmp_path):
    assert main(["demo", "--steps", "20", "--json", "demo.json"]) == 0
    output = capsys.readouterr().out
    results = json.loads((tmp_path / "demo.json").read_text())
    assert f"native, {cpu.instruction_set()}, {torch.get_num_threads()} threads" in output

    ours, adamw, muon = results["training"].values()
    assert [run["steps"] for run in (ours, adamw, muon)] == [20, 20, 10]
    assert ours["validation_loss"] < ours["first_loss"] - 1
    assert ("Muon reached" in output) == (muon["validation_loss"] <= adamw["validation_loss"])
    assert f"{muon['validation_loss']:.3f}" in output
    state = [run["state_bytes"] for run in results["large_tensors"].values()]
    assert [size / state[0] for size in state] == pytest.approx([1, 0.5, 2.06 / 8], rel=0.01)

    assert re.search(r"alert +step 5: uncleared", output)
    theirs, ours = results["fault"].values()
    assert (ours["changed"], theirs["nan"]) == (0, results["graph"]["parameters"])
    assert f"kept the batch of step {faults.BAD_STEP}" in output
    (fault,) = results["diagnosis"]["faults"]
    assert (fault["term"], fault["op"], fault["rows"]) == ("smoothness", "sqrt", [faults.BAD_ROW])
    assert "sqrt()" in linecache.getline(fault["file"], fault["line"])
    assert f"Wrote {tmp_path / 'gradkeel-demo.html'}" in output
    page = (tmp_path / "gradkeel-demo.html").read_text("utf-8")
    assert all(part in page for part in ("Run health", "Loss diagnosis", "Graph", "Model audit"))


@pytest.mark.usefixtures("_short_demo")
def test_the_demo_survives_a_text_whose_every_row_is_padding(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("a" * MIN_CHARACTERS)
    assert main(["demo", "--text", "a.txt", "--steps", "1"]) == 0
    assert "Term 'smoothness' gives a NaN gradient" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["demo", "doctor", "report", "graph", "audit"])
def test_every_command_has_the_same_json_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json [FILE]" in capsys.readouterr().out


def test_json_has_standard_output_to_itself(capsys):
    assert main(["doctor", "--json"]) == 0
    output, errors = capsys.readouterr()
    assert json.loads(output)["ok"]
    assert "All kernels agree" in errors


@pytest.mark.usefixtures("_short_demo")
def test_the_shortest_text_trains_and_a_shorter_one_is_refused(tmp_path, capsys):
    path = tmp_path / "[bold]:smile:.txt"
    text = "".join(chr(0x4E00 + index) for index in range(MIN_CHARACTERS))
    path.write_text(text, encoding="utf-16")
    assert main(["demo", "--text", str(path), "--steps", "1"]) == 0
    assert f"{path} (utf-16)" in capsys.readouterr().out

    path.write_text(text[1:], encoding="utf-16")
    assert main(["demo", "--text", str(path)]) == 2
    assert "too short: it has 649 characters, and the demo needs 650" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["demo", "--steps", "0"], ["demo", "--steps", "x"]])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: gradkeel" in capsys.readouterr().err


def test_the_doctor_checks_every_kernel(capsys):
    selected = cpu.instruction_set()
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output
    assert output.count(" ok ") == 20 * len(cpu.available_instruction_sets())
    assert cpu.instruction_set() == selected


def test_the_doctor_notices_a_difference(capsys, monkeypatch):
    monkeypatch.setattr(rule, "_adapt_beta", lambda _, beta, *__: beta)
    assert main(["doctor"]) == 1
    assert "WRONG" in capsys.readouterr().out
