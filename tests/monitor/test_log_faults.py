"""A log never loses or changes anything in silence, and has one writer at a time."""

import copy
import fcntl
import os
import pickle
import shutil

import numpy as np
import pytest
import torch

from gradkeel import FormatError, GradkeelWarning, RunLog
from gradkeel.monitor import watcher_of
from tests.monitor.test_log import Run, continues, full_disk, norms_in
from tests.stored.test_stored import V1

ROW_BYTES = 20 + 4 * len(RunLog.fields) * 2


def gap(first, last):
    steps = last - first + 1
    return (
        f"{steps} steps from {first} to {last} are missing: they could not be written to the log."
    )


@pytest.mark.parametrize(("room", "first"), [(0, 0), (3 * ROW_BYTES, 3)])
def test_after_a_full_disk_the_alerts_are_written_and_the_gap_shows(tmp_path, room, first):
    with full_disk(room):
        (run := Run(tmp_path)).steps(1, 2, 3, 4, torch.nan, 6)
    results = run.steps(7).results()
    assert (results.step, results.notes) == (6, (gap(first, 5),))
    assert gap(first, 5) in str(results)
    assert norms_in(tmp_path) == {step: step + 1 for step in [*range(first), 6]}
    log = RunLog(tmp_path)
    assert log.notes == [gap(first, 5)]
    assert [(x.kind, x.step) for x in log.alerts] == [("nonfinite", 4)] * 2


def test_closing_writes_the_alerts_if_there_is_room_by_then(tmp_path):
    (run := Run(tmp_path)).steps(1)
    with full_disk(0):
        run.steps(torch.nan, 3)
    assert "may be missing" in RunLog(tmp_path).notes[0]
    run.monitor.close()
    assert (RunLog(tmp_path).notes, len(RunLog(tmp_path).alerts)) == ([gap(1, 2)], 2)


def test_a_disk_that_is_still_full_at_the_end_leaves_a_note_for_good(tmp_path):
    state = (run := Run(tmp_path)).steps(1).state_dict()
    with full_disk(ROW_BYTES):
        run.steps(torch.nan, 3, 4).close()
    notes = ["alerts.jsonl is missing 2 of 2 alerts.", gap(1, 3)]
    assert RunLog(tmp_path).notes == notes
    with continues():
        assert Run(tmp_path).steps(5).results().notes == ()
    assert (norms_in(tmp_path), RunLog(tmp_path).notes[:2]) == ({0: 1, 4: 5}, notes)

    (resumed := Run(tmp_path)).monitor.load_state_dict(state)
    resumed.steps(2)  # The steps of the gap are being run again.
    assert RunLog(tmp_path).notes == notes[:1]


def test_alerts_wait_while_only_their_file_is_full(tmp_path):
    run = Run(tmp_path)
    with full_disk(5 * ROW_BYTES):  # room for one alert and a part of the next
        run.steps(1, torch.inf, 3, 4)
    assert (len(RunLog(tmp_path).alerts), len(RunLog(tmp_path).steps)) == (1, 4)
    run.steps(5)
    assert (RunLog(tmp_path).alerts, RunLog(tmp_path).notes) == (run.monitor.alerts, [])


def test_a_checkpoint_that_is_ahead_of_the_log_leaves_a_gap(tmp_path):
    Run(tmp_path).steps(1, 2).close()
    (run := Run(tmp_path)).monitor.load_state_dict(Run(None).steps(1, 2, 3, 4, 5).state_dict())
    run.steps(6)
    assert RunLog(tmp_path).notes == [gap(2, 4)]


def test_a_gap_in_an_old_log_shows(tmp_path):
    path = shutil.copytree(V1 / "run", tmp_path / "run") / "steps.bin"
    data = path.read_bytes()
    row_bytes = len(data) // len(RunLog(path.parent).steps)
    path.write_bytes(data[: 26 * row_bytes] + data[29 * row_bytes :])
    for _ in range(2):
        (note,) = RunLog(path.parent).notes
        assert "lacks 3 of its steps, the first after step 25" in note
        Run(path.parent, ["narrow", "wide"]).monitor.close()


def content(log):
    alerts = sorted(log.alerts, key=lambda alert: (alert.step, alert.layer))
    return repr((log.names, alerts, log.steps, log.times, [log[x] for x in ("norm", "max")]))


def damaged_versions(data, pieces):
    for place in np.random.default_rng(0).integers(len(data) * 8, size=100).tolist():
        flipped = bytearray(data)
        flipped[place // 8] ^= 1 << place % 8
        yield flipped
    for index, piece in enumerate(pieces):
        before, after = b"".join(pieces[:index]), b"".join(pieces[index + 1 :])
        yield from (before, before + piece[:9], before + after, before + after + piece)
        yield from (before + piece * 2 + after, data + piece)


@pytest.mark.parametrize("name", ["run.json", "steps.bin", "alerts.jsonl", "counts.bin"])
def test_no_damage_changes_a_log_without_a_note(tmp_path, name):
    Run(tmp_path).steps(1, 2, torch.inf, 4).close()
    expected, data = content(RunLog(tmp_path)), (tmp_path / name).read_bytes()
    pieces = data.splitlines(keepends=True)
    if name.endswith(".bin"):
        pieces = [data[start : start + ROW_BYTES] for start in range(0, len(data), ROW_BYTES)]
    noticed = 0
    for version in damaged_versions(data, pieces):
        (tmp_path / name).write_bytes(version)
        try:
            log = RunLog(tmp_path)
        except FormatError:
            assert name == "run.json"
            noticed += 1
            continue
        assert log.notes or content(log) == expected, version
        noticed += bool(log.notes)
    assert noticed > 90


def test_a_repeated_row_costs_no_step_or_alert(tmp_path):
    Run(tmp_path).steps(1, 2, torch.inf, 4).close()
    expected, data = content(RunLog(tmp_path)), (tmp_path / "steps.bin").read_bytes()
    (tmp_path / "steps.bin").write_bytes(data[:ROW_BYTES] + data + data[:ROW_BYTES])
    assert content(RunLog(tmp_path)) == expected
    assert RunLog(tmp_path).notes == ["Skipped 2 of 6 steps in steps.bin as repeated."]


def is_locked(folder):
    with (folder / ".lock").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_the_lock_outlasts_copies_of_the_folder_and_a_full_disk(tmp_path):
    (run := Run(folder := tmp_path / "log")).steps(1)
    shutil.copytree(folder, tmp_path / "backup")
    assert is_locked(folder)
    assert (norms_in(tmp_path / "backup"), RunLog(tmp_path / "backup").notes) == ({0: 1}, [])
    with full_disk(0):
        run.steps(2)
    assert is_locked(folder)
    run.monitor.close()
    assert not is_locked(folder)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_neither_writes_nor_drops_nor_keeps_the_lock(tmp_path):
    (run := Run(tmp_path)).steps(1)
    (has_run, to_parent), (may_end, to_child) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            with pytest.warns(GradkeelWarning, match="forked process"):
                run.steps(torch.nan).close()
            with pytest.raises(ValueError, match="another process is writing"):
                Run(tmp_path)
            os.write(to_parent, b"y")
            os.read(may_end, 1)
        finally:
            os._exit(0)
    try:
        os.close(to_parent)
        assert os.read(has_run, 1) == b"y"
        assert is_locked(tmp_path)
        run.steps(2)
        # This is all that a killed parent would do.
        watcher_of(run.monitor).outputs.log._files.lock._file.close()
        assert not is_locked(tmp_path)
    finally:
        os.write(to_child, b"y")
        os.waitpid(child, 0)
        for descriptor in (has_run, may_end, to_child):
            os.close(descriptor)
    assert (norms_in(tmp_path), RunLog(tmp_path).notes) == ({0: 1, 1: 2}, [])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_monitor_has_its_results_and_leaves_the_log_alone(tmp_path, duplicate):
    monitor = (run := Run(tmp_path, on_alert=lambda _: None)).steps(1, 2, torch.inf)
    twin = duplicate(monitor)
    assert twin.results().to_json() == monitor.results().to_json()
    torch.testing.assert_close(*(x.state_dict()["arrays"] for x in (twin, monitor)), equal_nan=True)
    with pytest.raises(RuntimeError, match="closed"):
        twin.update()
    twin.close()
    run.steps(4)
    assert is_locked(tmp_path)
    assert list(norms_in(tmp_path)) == [0, 1, 2, 3]
