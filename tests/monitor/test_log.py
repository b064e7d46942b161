"""The run log: writing, reading, resuming and damage."""

import contextlib
import csv
import json
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from gradkeel import GradientMonitor, GradkeelWarning, RunLog
from gradkeel.monitor.log.format import MAX_BYTES
from tests.helpers import ROOT


class Run:
    """A monitor whose layers have the norms that they are told to."""

    def __init__(self, folder, names=("a", "b"), **settings):
        self.model = nn.Module()
        self.model._parameters.update(
            {name: nn.Parameter(torch.ones(1).double()) for name in names}
        )
        self.monitor = GradientMonitor(self.model, log_dir=folder, **settings)

    def steps(self, *norms):
        for norm in norms:
            for param in self.model.parameters():
                param.grad = torch.full_like(param, norm)
            self.monitor.update()
        return self.monitor


def continues():
    return pytest.warns(GradkeelWarning, match="continues it")


@contextlib.contextmanager
def full_disk(room):
    """No file can grow past ``room`` bytes, and that gives one warning."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.warns(GradkeelWarning, match="cannot write the run log") as caught:
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [warning.category for warning in caught].count(GradkeelWarning) == 1


def norms_in(folder):
    log = RunLog(folder)
    return dict(zip(log.steps.tolist(), log["norm"][:, 0].tolist(), strict=True))


def test_it_is_readable_while_the_run_goes_on(tmp_path):
    run = Run(tmp_path)
    assert RunLog(tmp_path)["norm"].shape == (0, 2)
    monitor = run.steps(1, -2, torch.inf, 1e300)
    log = RunLog(tmp_path)
    run.steps(5)
    assert (log.names, log.notes, log.steps.tolist()) == (("a", "b"), [], [0, 1, 2, 3])
    assert log["norm"][:, 1].tolist() == [1, 2, np.inf, np.finfo(np.float32).max]
    assert log["mean"][:2, 0].tolist() == [1, -2]
    assert log["health"][:3, 0].tolist() == [0, 0, 2]
    assert log.alerts == monitor.alerts != []
    with pytest.raises(KeyError, match="has norm, "):
        log["norms"]


def test_a_new_monitor_continues_it_and_a_loaded_one_replaces_later_steps(tmp_path):
    first = Run(tmp_path)
    state = first.steps(1, 2).state_dict()
    first.steps(torch.nan, 4).close()
    with pytest.warns(GradkeelWarning, match="this run's step 0 is numbered 4") as caught:
        Run(tmp_path).steps(5, 6).close()
    assert [warning.category for warning in caught].count(GradkeelWarning) == 1
    assert RunLog(tmp_path).notes[0].startswith("A new run began at step 4")
    assert list(norms_in(tmp_path)) == [0, 1, 2, 3, 4, 5]
    assert RunLog(tmp_path).alerts

    written = (tmp_path / "steps.bin").read_bytes()
    resumed = Run(tmp_path)
    resumed.monitor.load_state_dict(state)
    resumed.steps(30)
    assert norms_in(tmp_path) == {0: 1, 1: 2, 2: 30}
    assert RunLog(tmp_path).alerts == RunLog(tmp_path).notes == []
    assert (tmp_path / "steps.bin").read_bytes().startswith(written)


def test_a_log_of_other_layers_is_left_alone(tmp_path):
    Run(tmp_path).steps(1).close()
    with pytest.raises(ValueError, match="it has 'b' where this run has 'c'"):
        Run(tmp_path, ["a", "c"])
    assert norms_in(tmp_path) == {0: 1}


def test_a_kill_loses_nothing_and_one_process_writes_at_a_time(tmp_path):
    script = f"""
from tests.monitor.test_log import Run
run = Run({str(tmp_path)!r})
run.steps(1, 2, float("nan"))
print("ready", flush=True)
input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as child:
        try:
            assert child.stdout.readline() == b"ready\n"
            with pytest.raises(ValueError, match="another process is writing"):
                Run(tmp_path)
        finally:
            child.kill()
    with continues():
        Run(tmp_path).steps(4)
    assert (list(norms_in(tmp_path)), len(RunLog(tmp_path).alerts)) == ([0, 1, 2, 3], 2)


def test_torn_tails_are_skipped_with_a_note_and_cut_off_by_the_next_writer(tmp_path):
    Run(tmp_path).steps(1, torch.nan, 3).close()
    for name in ("steps.bin", "alerts.jsonl"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    log = RunLog(tmp_path)
    assert (log.steps.tolist(), len(log.alerts)) == ([0, 1], 1)
    assert ["partly written" in note for note in log.notes] == [True, True]

    with continues():
        Run(tmp_path).steps(torch.inf)
    log = RunLog(tmp_path)
    assert (log.steps.tolist(), len(log.alerts)) == ([0, 1, 2], 3)
    assert log.notes[:2] == [
        "steps.bin is missing 1 of 4 steps.",
        "alerts.jsonl is missing 1 of 4 alerts.",
    ]


def test_damage_in_the_middle_costs_only_what_it_touches(tmp_path):
    Run(tmp_path).steps(1, 2, 3, torch.inf).close()
    data = bytearray((tmp_path / "steps.bin").read_bytes())
    data[len(data) // 4] ^= 0xFF  # in the second row's step number
    (tmp_path / "steps.bin").write_bytes(data)
    alerts = tmp_path / "alerts.jsonl"
    alerts.write_bytes(b'\xff\n[1]\n{"row": 0}\n' + alerts.read_bytes())
    assert norms_in(tmp_path) == {0: 1, 2: 3, 3: np.inf}
    log = RunLog(tmp_path)
    assert len(log.alerts) == 2
    assert [note.split(" of ")[0] for note in log.notes] == ["Skipped 1", "Skipped 3"]
    assert all(note.endswith(" as damaged.") for note in log.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade"),
        ({"format": "x"}, "not the header"),
        ({"names": 3}, "damaged"),
    ],
)
def test_a_header_that_cannot_be_read_is_refused(tmp_path, change, message):
    Run(tmp_path)
    header = tmp_path / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        RunLog(tmp_path)


@pytest.mark.parametrize("name", MAX_BYTES)
def test_a_file_past_its_limit_is_refused(tmp_path, name):
    Run(tmp_path)
    with (tmp_path / name).open("r+b") as file:
        file.truncate(MAX_BYTES[name] + 1)
    with pytest.raises(ValueError, match="larger than the limit"):
        RunLog(tmp_path)


def test_exports_keep_names_as_text(tmp_path):
    names = "=1+1", "@x", 'a,"b"\nc', "重み", " -2"
    Run(tmp_path, names).steps(0.1, torch.nan)
    log = RunLog(tmp_path)
    log.to_csv(tmp_path / "out.csv")
    log.to_json(tmp_path / "out.json")

    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["layer"] for row in rows] == ["'=1+1", "'@x", 'a,"b"\nc', "重み", "' -2"] * 2
    assert np.float32(rows[0]["norm"]) == np.float32(0.1)
    exported = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    assert exported["names"] == exported["alerts"][0]["layers"] == list(names)
    assert [step["norm"][0] for step in exported["steps"]] == [pytest.approx(0.1), "nan"]


def test_a_newer_monitor_in_this_process_takes_the_folder_over(tmp_path):
    (old := Run(tmp_path)).steps(1)
    new = Run(tmp_path)
    with pytest.warns(GradkeelWarning, match="a newer monitor is now writing"):
        old.steps(7)
    with continues():
        new.steps(torch.inf)
    assert (norms_in(tmp_path), len(RunLog(tmp_path).alerts)) == ({0: 1, 1: np.inf}, 2)


def test_a_deleted_log_is_started_again(tmp_path):
    (run := Run(tmp_path / "log")).steps(1)
    shutil.rmtree(tmp_path / "log")
    with pytest.warns(GradkeelWarning, match="deleted"):
        run.steps(2, 3)
    assert norms_in(tmp_path / "log") == {1: 2, 2: 3}
