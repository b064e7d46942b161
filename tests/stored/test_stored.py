"""Files that released versions saved must open whole."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gradkeel
from gradkeel import FormatError, GradientMonitor, Graph, RunLog
from gradkeel.audit import AuditReport
from gradkeel.monitor._results import FIRST_FIELDS
from tests.stored.subjects import LATER_STEPS, SAVED_STEPS, make_model, make_optimizer, train

V1 = Path(__file__).with_name("v1")


def stored(name):
    return torch.load(V1 / f"{name}.pt", weights_only=True)


def test_a_run_resumes_as_if_it_had_never_stopped(tmp_path):
    optimizer = make_optimizer(unbroken := make_model())
    with GradientMonitor(unbroken, optimizer, log_dir=tmp_path / "unbroken") as expected:
        train(unbroken, optimizer, [*SAVED_STEPS, *LATER_STEPS])

    resumed = make_optimizer(model := make_model())
    shutil.copytree(V1 / "run", tmp_path / "run")
    with GradientMonitor(model, resumed, log_dir=tmp_path / "run") as monitor:
        for name, part in {"model": model, "optimizer": resumed, "monitor": monitor}.items():
            part.load_state_dict(stored(name))
        train(model, resumed, LATER_STEPS)

    torch.testing.assert_close(model.state_dict(), unbroken.state_dict())
    assert resumed.entropy_stats().mean == pytest.approx(optimizer.entropy_stats().mean)
    assert {(x.kind, x.step) for x in monitor.alerts} == {("exploding", 25)}
    log, whole = RunLog(tmp_path / "run"), RunLog(tmp_path / "unbroken")
    assert (log.steps.tolist(), log.notes) == ([*SAVED_STEPS, *LATER_STEPS], [])
    assert len(log.alerts) == len(expected.alerts)
    for field in log.fields:
        start = 0 if field in FIRST_FIELDS else len(SAVED_STEPS)
        assert np.isnan(log[field][:start]).all()
        np.testing.assert_allclose(log[field][start:], whole[field][start:], rtol=1e-4, atol=1e-6)


def test_the_graph_opens():
    graph = Graph.load(V1 / "graph.json")
    assert json.loads(graph.to_json()) == json.loads((V1 / "graph.json").read_text())
    analysis = gradkeel.analyze_graph(graph)
    assert (analysis.parameters, analysis.flops.matmul) == (10, 2 * 2 * 8 * 4 * 2)


def test_the_audit_report_opens():
    report = AuditReport.load(V1 / "audit.json")
    assert json.loads(report.to_json()) == json.loads((V1 / "audit.json").read_text())
    assert report.coverage == 0.5
    reproduce = report["bessel_j0"].failures[0].reproduce
    if torch.special.bessel_j0(torch.ones(1, requires_grad=True)).requires_grad:
        reproduce()  # This version of torch has gained the gradient, so the reproducer passes.
    else:
        with pytest.raises(AssertionError, match="no output has a gradient"):
            reproduce()


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("graph.json", Graph.load),
        ("audit.json", AuditReport.load),
        ("run/run.json", lambda path: RunLog(path.parent)),
        ("run/run.json", lambda path: GradientMonitor(make_model(), log_dir=path.parent)),
    ],
)
def test_a_damaged_newer_or_oversized_file_is_refused(tmp_path, name, load):
    path = shutil.copytree(V1, tmp_path / "v1") / name
    text = path.read_text()
    path.write_text(text[: len(text) // 2])
    with pytest.raises(FormatError, match="damaged"):
        load(path)
    path.write_text(text.replace('version": 1', 'version": 2'))
    with pytest.raises(FormatError, match="upgrade gradkeel"):
        load(path)
    with path.open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(FormatError, match="MiB"):
        load(path)


def test_a_damaged_or_newer_state_is_refused():
    optimizer = make_optimizer(model := make_model())
    monitor = GradientMonitor(model, optimizer)
    damages = [
        ("optimizer", lambda x: x["param_groups"][0].update(format_version=2), "upgrade gradkeel"),
        ("optimizer", lambda x: x["state"][0].pop("exp_avg"), "exp_avg"),
        ("optimizer", lambda x: x["param_groups"][0].update(params=None), "damaged"),
        ("monitor", lambda x: x.update(format_version=2), "upgrade gradkeel"),
        ("monitor", lambda x: x["arrays"].pop("windows"), "damaged"),
    ]
    for name, damage, message in damages:
        damage(state := stored(name))
        with pytest.raises(FormatError, match=message):
            (optimizer if name == "optimizer" else monitor).load_state_dict(state)
    assert (len(optimizer.state), monitor.results().step) == (0, None)


def test_a_monitor_leaves_an_oversized_log_alone(tmp_path):
    path = shutil.copytree(V1 / "run", tmp_path / "run") / "alerts.jsonl"
    os.truncate(path, 300 << 20)
    with pytest.raises(FormatError, match="256 MiB"):
        GradientMonitor(make_model(), log_dir=path.parent)
    assert path.stat().st_size == 300 << 20
