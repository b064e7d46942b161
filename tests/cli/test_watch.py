"""`gradkeel watch`."""

import time

import pytest
import torch

from gradkeel.cli import main
from tests.helpers import ROOT
from tests.monitor.test_log import Run


@pytest.mark.parametrize("is_terminal", [False, True])
def test_it_waits_for_a_run_and_follows_it_to_its_end(tmp_path, monkeypatch, capsys, is_terminal):
    def training():
        run = Run(tmp_path / "log", ["[red]a\x1b[2J", "b"])
        yield run.steps(1, 2, 3)
        yield run.steps(torch.nan)
        yield run.steps(1).close()

    moves = training()
    monkeypatch.setattr(time, "sleep", lambda _: next(moves))
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["watch", str(tmp_path / "log")]) == 0
    output = capsys.readouterr().out
    views = "Waiting for a step", "healthy at step 2", "critical at step 3", "healthy at step 4"
    places = list(map(output.index, views))
    assert places == sorted(places)
    last = output[places[-1] :]
    assert "The run has ended" in last
    assert "▁▆█!▁" in last
    assert "Worst event: gradients in" in last
    assert r"[red]a\x1b[2J" in last
    assert "\x1b[2J" not in output


def test_a_torn_tail_and_a_log_of_the_first_release_are_shown(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    (run := Run(tmp_path)).steps(1, 1)
    for name in "steps.bin", "scalars.jsonl", "alerts.jsonl":
        with (tmp_path / name).open("ab") as file:
            file.write(b'{"st')
    assert main(["watch", "--once", str(tmp_path)]) == 0
    assert "healthy at step 1\nThe last step was" in capsys.readouterr().out
    run.monitor.close()
    assert main(["watch", str(ROOT / "tests/stored/v1/run")]) == 0
    assert "The run has ended" in capsys.readouterr().out


def test_a_folder_with_no_log_is_named(tmp_path, capsys):
    assert main(["watch", "--once", str(tmp_path)]) == 2
    assert "is not a monitor's log_dir" in capsys.readouterr().err
