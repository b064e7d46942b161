"""`gradkeel run` on scripts that know nothing of it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gradkeel import RunLog
from gradkeel.cli import main
from tests.helpers import assert_identical

SCRIPTS = Path(__file__).with_name("scripts")
PLAIN = str(SCRIPTS / "plain.py")


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Return a function of the command's arguments, which gives its exit code and its output."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(["run", "--log-dir=log", *arguments]), *capfd.readouterr())


def test_a_script_runs_as_under_python_and_its_bad_batch_is_kept(run, tmp_path):
    arguments = "--log-dir", "its own", "--stop", "-m", "--help"
    plain = subprocess.run([sys.executable, PLAIN, *arguments], capture_output=True, text=True)
    code, output, errors = run(PLAIN, *arguments)
    assert (code, output) == (plain.returncode, plain.stdout)
    assert "Healthy: no alerts" in errors
    assert "up to 3 batches" in errors
    log, norms = RunLog("log"), np.array(output.splitlines()[1:-1], float)
    np.testing.assert_allclose(log["global_norm"], norms, rtol=1e-5)
    np.testing.assert_allclose(log["global_clip_factor"], 0.01 / norms, rtol=1e-4)
    assert (log["loss"] > 0).all()
    assert (tmp_path / "log/report.html").exists()

    code, output, errors = run("--stop-on=critical", PLAIN, "--bad")
    assert (code, len(output.splitlines())) == (1, 1 + 4)
    assert errors.index("critical at step 4: nonfinite") < errors.index("Worst event")
    assert len(RunLog("log/earlier-1").steps) == 8
    (incident,) = RunLog("log").incidents
    assert [targets[1].item() == -1 for _, targets in incident.batch] == [False, True]
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    report = incident.replay(model, lambda model, x: (model(x[0]) - x[1].sqrt()).square().mean())
    assert (report.faults[0].op, report.micro_batch, report.rows) == ("sqrt", 1, (1,))


def test_frozen_parameters_are_not_counted_as_monitored(run, tmp_path):
    (tmp_path / "frozen.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 1)\n"
        "model.weight.requires_grad_(False)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "model(torch.ones(2)).sum().backward()\n"
        "optimizer.step()\n"
    )
    code, _, errors = run("frozen.py")
    assert code == 0
    assert "monitoring SGD with 1 trainable parameter tensor." in errors


def test_a_script_that_stops_itself_at_a_nan_is_not_called_healthy(run):
    code, _, errors = run(PLAIN, "--bad", "--check")
    assert (code, "Healthy" in errors) == (1, False)
    assert "The script ended with sys.exit('NaN') in step 4" in errors
    (incident,) = RunLog("log").incidents
    assert (incident.step, incident.micro_batches[-1][1][1].item()) == (4, -1)


def test_a_fault_of_ours_does_not_end_the_run(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS))
    code, output, errors = run("-m", "plain", "--break-us")
    assert (code, len(output.splitlines())) == (7, 1 + 8 + 1)
    assert "training continues without the monitor, which failed with ZeroDivisionError" in errors
    assert "Healthy" not in errors


def test_ctrl_c_reaches_the_script_and_gets_a_verdict(tmp_path):
    command = (
        sys.executable,
        "-m",
        "gradkeel",
        "run",
        "--keep-incidents=0",
        PLAIN,
        "--bad",
        "--hang",
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def allow_ctrl_c():  # A shell has its background jobs ignore it.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=allow_ctrl_c, **pipes) as process:
        assert "hanging\n" in iter(process.stdout.readline, "")
        process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert errors.index("KeyboardInterrupt") < errors.index("Critical in 4 parameter tensors")
    assert "gradkeel/" not in errors[errors.index("Traceback") : errors.index("KeyboardInterrupt")]
    assert (tmp_path / "runs/gradkeel/report.html").exists()
    assert RunLog(tmp_path / "runs/gradkeel").incidents == []


def test_each_kind_of_loop_is_found_and_a_crash_gets_their_verdicts(run):
    code, _, errors = run(str(SCRIPTS / "several.py"))
    assert (code, errors.count("summary of the run in")) == (1, 7), errors
    assert 'KeyError: "the script\'s own"' in errors
    logs = [RunLog("log"), *(RunLog(f"log/optimizer-{number}") for number in range(2, 8))]
    judge, maker, parts, scaled, accelerated, in_lightning, in_transformers = logs
    assert (judge.names, maker.names) == (
        ("judge.weight", "judge.bias"),
        ("maker.weight", "maker.bias"),
    )
    assert {"encoder.bias", "decoder.bias", "scale"} < set(parts.names)
    for log in judge, scaled, in_lightning, in_transformers:
        np.testing.assert_allclose(log["loss"][:3], 100, atol=5)
    np.testing.assert_allclose(maker["loss"][:3], 200, atol=5)
    assert [(x.kind, x.step) for x in scaled.alerts] == [("nonfinite", 3), ("loss", 3)]
    assert scaled.incidents[0].weights["bias"].isfinite()
    assert "labels" in in_transformers.incidents[0].batch[0]

    bad = torch.tensor([[12, 13], [torch.nan, 15]]) / 24
    for log in parts, scaled, accelerated, in_lightning, in_transformers:
        incident = log.incidents[0]
        rows = [x["x"] if isinstance(x, dict) else x for x in incident.micro_batches]
        assert incident.step == 3
        assert_identical(torch.cat(rows).nan_to_num(), bad.nan_to_num())
    assert in_lightning["global_norm"][0] > 0.5


def test_under_torchrun_each_rank_keeps_its_batch_and_one_speaks(run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    code, _, errors = run(*launcher.split(), *loopback.split(), str(SCRIPTS / "parallel.py"))
    assert (code, errors.count("summary of the run in"), "nothing was monitored" in errors) == (
        0,
        1,
        False,
    )
    incidents = RunLog("log").incidents
    found = [(x.step, x.rank, x.batch.isnan().any().item()) for x in incidents]
    assert found == [(2, 0, False), (2, 1, True)]
    assert incidents[1].replay(torch.nn.Linear(2, 1), lambda model, x: model(x).sum()).rows == (0,)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", "did not import torch"),
        (
            "import gradkeel, torch; torch.ones(1, requires_grad=True).backward()",
            "no torch.optim.Optimizer took a step",
        ),
    ],
)
def test_a_script_with_no_optimizer_is_told_so(run, tmp_path, monkeypatch, code, message):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "a.py").write_text(code)
    code, output, errors = run("a.py")
    assert (code, output, errors.count("\n")) == (0, "their own\n", 1)
    assert message in errors
    assert not os.path.exists("log")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["python", PLAIN], "without python"),
        ([f"--log-dir={PLAIN}", PLAIN], "is a file"),
    ],
)
def test_what_cannot_start_is_named(run, arguments, message):
    code, _, errors = run(*arguments)
    assert code == 2
    assert message in errors
