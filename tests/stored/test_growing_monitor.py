"""A later release adds a column and an alert kind, and the first release's files still work.

That release is a copy of the package with the two additions made in its source, each in two files.
"""

import csv
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gradkeel
from gradkeel import FormatError, GradientMonitor, RunLog
from gradkeel.monitor import TENSORBOARD_TAGS
from gradkeel.monitor._results import FIRST_FIELDS
from tests.helpers import ROOT
from tests.monitor.helpers import told
from tests.stored.subjects import LATER_STEPS, SAVED_STEPS, make_model, make_optimizer, train
from tests.stored.test_stored import V1, stored

HEFTS = """class Hefts(Collector):
    def collect(self, sample, batches):
        for layer, param in enumerate(sample.params):
            sample.receive(param.detach().double().norm(), sample.table("heft"), layer)


"""
HEAVY_WEIGHTS = """class HeavyWeights(Rule):
    def __init__(self, layers):
        self.memory = {"heavy_steps": np.zeros(layers)}

    def check(self, columns):
        steps = self.memory["heavy_steps"]
        steps += columns["heft"] > 2
        return [Finding(Cause.HEAVY, steps >= 3, columns["heft"], 2.0)]


"""
# For each file, what is inserted before which text. The kind and the cause come first, so that all
# others change places.
NEW_COLUMN = {
    "_results.py": {"    velocity:": '    heft: float = _measured("Heft", "weights")\n'},
    "collect/registry.py": {
        "class OptimizerMembership": HEFTS,
        "OptimizerMembership(layers)": "Hefts(layers), ",
    },
}
NEW_KIND = {
    "_causes.py": {
        '    "nonfinite": Kind': '    "heavy": Kind("critical", 1, "No tool is needed."),\n',
        "    NONFINITE =": '    HEAVY = Wording("heavy", "heavy", "{value:.1f}", "Add decay.")\n',
    },
    "rules/registry.py": {
        "class NotOptimized": HEAVY_WEIGHTS,
        "NotOptimized(layers)": "HeavyWeights(layers), ",
    },
}


def resume_the_stored_run(folder):
    """The later release runs this, and leaves in the folder what it made of the old files."""
    assert TENSORBOARD_TAGS["heft"] == "weights"
    old_results = pickle.loads((V1 / "results.pkl").read_bytes())
    for log in (RunLog(V1 / "run"), old_results["run_log"]):
        assert log.notes == []
        assert np.isnan(log["heft"]).all()
        assert np.isfinite(log["norm"]).all()
    assert np.isnan(old_results["monitor_results"]["wide"].heft)

    optimizer = make_optimizer(model := make_model())
    with GradientMonitor(model) as monitor:
        monitor.load_state_dict(torch.load(folder / "with_a_condition.pt", weights_only=True))
        assert monitor.results()["narrow"].conditions == ("nonfinite",)
        assert "holds NaN" in monitor.alerts[-1].message
        assert "Look for a log" in monitor.results()["narrow"].advice

    shutil.copytree(V1 / "run", folder / "run")
    with GradientMonitor(model, optimizer, log_dir=folder / "run") as monitor:
        for name, part in {"model": model, "optimizer": optimizer, "monitor": monitor}.items():
            part.load_state_dict(stored(name))
        assert np.isnan(monitor.results()["wide"].heft)
        train(model, optimizer, LATER_STEPS)
    assert monitor.results()["wide"].heft == pytest.approx(model["wide"].norm().item())
    torch.save(state := monitor.state_dict(), folder / "monitor.pt")
    (again := GradientMonitor(model)).load_state_dict(state)
    assert again.results().to_json() == monitor.results().to_json()
    assert again.results()["wide"].conditions == ("heavy",)
    monitor.save_report(folder / "page.html")
    RunLog(folder / "run").to_csv(folder / "run.csv")
    RunLog(folder / "run").to_json(folder / "run.json")


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    folder = tmp_path_factory.mktemp("later")
    package = shutil.copytree(Path(gradkeel.__file__).parent, folder / "gradkeel")
    # An editable install keeps the extensions elsewhere.
    for name, module in list(sys.modules.items()):
        if name.startswith("gradkeel.") and str(getattr(module, "__file__", "")).endswith(".so"):
            shutil.copy(module.__file__, folder.joinpath(*name.split(".")[:-1]))
    for name, insertions in (NEW_COLUMN | NEW_KIND).items():
        source = (path := package / "monitor" / name).read_text()
        for place, addition in insertions.items():
            assert source.count(place) == 1, (name, place)
            source = source.replace(place, addition + place)
        path.write_text(source)

    monitor = GradientMonitor(model := make_model())
    model["narrow"].grad = torch.full_like(model["narrow"], torch.nan)
    monitor.update()
    torch.save(monitor.state_dict(), folder / "with_a_condition.pt")

    script = f"""
import pathlib, sys
sys.meta_path[:] = [x for x in sys.meta_path if "gradkeel" not in type(x).__module__]
from {__name__} import resume_the_stored_run
resume_the_stored_run(pathlib.Path(sys.argv[1]))"""
    environment = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, "-c", script, folder], cwd=ROOT, env=environment, check=True)
    return folder


def test_the_continued_log_has_the_column_and_the_kind_in_its_exports_and_page(later):
    exported = json.loads((later / "run.json").read_text())
    assert exported["notes"] == []
    assert [step["step"] for step in exported["steps"]] == [*SAVED_STEPS, *LATER_STEPS]
    is_known = [step["heft"] != ["nan", "nan"] for step in exported["steps"]]
    assert is_known == [step in LATER_STEPS for step in range(35)]
    alerts = [(alert["kind"], alert["step"]) for alert in exported["alerts"]]
    assert alerts == [("exploding", 25), ("exploding", 25), ("heavy", 32)]
    with (later / "run.csv").open(newline="") as file:
        assert float([*csv.DictReader(file)][-1]["heft"]) > 2
    page = (later / "page.html").read_text("utf-8")
    assert ">Heft</th>" in page
    assert "Add decay." in page


def test_the_other_columns_are_those_of_an_unbroken_run(later, tmp_path):
    optimizer = make_optimizer(model := make_model())
    with GradientMonitor(model, optimizer, log_dir=tmp_path):
        train(model, optimizer, [*SAVED_STEPS, *LATER_STEPS])
    whole, log = RunLog(tmp_path), RunLog(later / "run")
    for field in set(FIRST_FIELDS) - {"health"}:
        np.testing.assert_allclose(log[field], whole[field], rtol=1e-4, atol=1e-6)


def test_this_release_passes_over_what_it_does_not_know_and_continues(later, tmp_path):
    folder = shutil.copytree(later / "run", tmp_path / "run")
    optimizer = make_optimizer(model := make_model())
    with GradientMonitor(model, optimizer, log_dir=folder) as monitor:
        monitor.load_state_dict(torch.load(later / "monitor.pt", weights_only=True))
        assert monitor.results()["wide"].conditions == ()
        optimizer.add_param_group({"params": [("extra", torch.nn.Parameter(torch.ones(1)))]})
        train(model, optimizer, [35])
    log = RunLog(folder)
    assert (log.steps.tolist(), log.notes) == (list(range(36)), [])
    assert told(monitor)[-1] == told(log)[-1] == ("heavy", 32, "wide")
    assert np.isfinite(log["norm"][:, :2]).all()
    assert log["norm"][-2:, 2].tolist() == [pytest.approx(np.nan, nan_ok=True), 0]


def test_a_state_has_the_keys_that_the_first_release_saved():
    state, first = GradientMonitor(make_model()).state_dict(), stored("monitor")
    assert state.keys() == first.keys()
    assert state["arrays"].keys() == first["arrays"].keys()


@pytest.mark.parametrize("version", [0, "1", None])
def test_only_a_newer_version_says_to_upgrade(tmp_path, version):
    header = shutil.copytree(V1 / "run", tmp_path / "run") / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": version}))
    state = stored("monitor") | {"format_version": version}
    monitor = GradientMonitor(make_model())
    for load in (lambda: RunLog(header.parent), lambda: monitor.load_state_dict(state)):
        with pytest.raises(FormatError, match="damaged") as caught:
            load()
        assert "upgrade" not in str(caught.value).replace(str(tmp_path), "")


def test_a_garbled_field_in_a_header_without_a_checksum_is_damage(tmp_path):
    header = shutil.copytree(V1 / "run", tmp_path / "run") / "run.json"
    header.write_text(header.read_text().replace('"mean"', '"meam"'))
    with pytest.raises(FormatError, match="its names or fields"):
        RunLog(header.parent)


def test_a_pickled_log_and_results_of_the_first_release_work(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # The pickle has the log's path from there.
    results = pickle.loads((V1 / "results.pkl").read_bytes())
    log, opened = results["run_log"], RunLog(V1 / "run")
    assert log.to_json() == opened.to_json()
    np.testing.assert_array_equal(log["norm"], opened["norm"])
    log.to_csv(tmp_path / "run.csv")
    GradientMonitor(make_model(), history=log)
    assert results["monitor_results"].notes == ()
    assert results["monitor_results"].to_dict()["notes"] == ()
