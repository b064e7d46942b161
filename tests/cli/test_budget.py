"""gradkeel graph --optimizer and --budget."""

import json

import pytest

from gradkeel.cli import main

MODEL = """
from torch import nn

def make():
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.ReLU()) for _ in range(3)))
"""
WEIGHTS = 3 * 129 * 128


@pytest.fixture
def command(tmp_path):
    (tmp_path / "budget_model.py").write_text(MODEL)
    return ["graph", f"{tmp_path}/budget_model.py:make", "--input", "256x128", "--fake"]


@pytest.mark.parametrize(
    ("name", "bytes_per_weight"),
    [
        ("AdamW", 8),
        ("sgd:momentum=0.9,nesterov=true", 4),
        ("bge-adam: state_bits=16", 4),
        ("muon", 5.3),
    ],
)
def test_optimizers_by_name(command, capsys, name, bytes_per_weight):
    assert main([*command, "--optimizer", name, "--json"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory"]
    assert memory["by_kind"]["optimizer_state"] / WEIGHTS == pytest.approx(
        bytes_per_weight, rel=0.04
    )


def test_a_plan_is_printed_and_written(command, capsys, tmp_path):
    command += ["--backward", "--optimizer", "adamw", "--html", str(tmp_path / "page.html")]
    assert main([*command, "--budget", "1 MB", "--json"]) == 0
    output, text = capsys.readouterr()
    result = json.loads(output)
    assert (
        result["plan"]["planned_peak"] <= 10**6 < result["plan"]["peak"] == result["memory"]["peak"]
    )
    assert "With these changes it fits" in text
    assert "def train_step" in (tmp_path / "page.html").read_text("utf-8")
    assert main([*command, "--budget", "1kB"]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--budget", "24GB"], "add --optimizer"),
        (["--optimizer", "adamw", "--budget", "24"], "try '24GB'"),
        (["--optimizer", "lion"], "unknown optimizer 'lion'"),
        (["--optimizer", "sgd:0.9"], "'0.9' must be KEY=VALUE"),
        (["--optimizer", "sgd:beta=1"], "making the optimizer failed"),
    ],
)
def test_bad_options_are_explained(command, capsys, options, message):
    try:
        code = main([*command, *options])
    except SystemExit as error:
        code = error.code
    assert code == 2
    assert message in capsys.readouterr().err
