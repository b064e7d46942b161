"""Keeping the batch behind a critical alert, and running its step again."""

import collections
import copy
import dataclasses
import math
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import AdamW

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, RunLog
from gradkeel.cli import main
from gradkeel.monitor.incidents import saving
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*NaN or inf:gradkeel.GradkeelWarning")
optimizers = pytest.mark.parametrize("make", [BGEAdam, AdamW])


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))


def terms(model, batch):
    error = model(batch["x"]) - batch["y"]
    return {"fit": error.square().mean(), "log": (error * batch["w"].log()).mean()}


def good_batch():
    return {"x": (x := torch.randn(8, 4)), "y": x[:, :1].clone(), "w": torch.ones(8, 1)}


def with_value(key, rows, value):
    (batch := good_batch())[key][rows] = value
    return batch


@dataclasses.dataclass
class Run:
    folder: object
    make: object = AdamW
    keep: int = 3

    def __post_init__(self):
        self.model = make_model()
        self.optimizer = self.make(self.model.parameters())
        self.monitor = GradientMonitor(
            self.model, self.optimizer, log_dir=self.folder, keep_incidents=self.keep
        )

    def step(self, *batches, records="before"):
        self.optimizer.zero_grad()
        self.before, self.losses = copy.deepcopy(self.model.state_dict()), []
        for batch in batches:
            if records == "before":
                self.monitor.record(batch=batch)
            loss = terms(self.model, batch)
            if records == "after":
                self.monitor.record(loss=loss, batch=batch)
            sum(loss.values()).backward()
            self.losses.append(loss["fit"].item())
        self.optimizer.step()
        return self

    def warm_up(self, steps=40):
        for _ in range(steps):
            self.step(good_batch())
        return self

    @property
    def incidents(self):
        return RunLog(self.folder).incidents


@optimizers
def test_a_nan_is_traced_to_its_row_although_the_model_is_ruined(tmp_path, make):
    run = Run(tmp_path, make).warm_up(3).step(batch := with_value("w", 5, -1.0))
    before, loss = run.before, run.losses[0]
    (incident,) = run.warm_up(5).incidents
    assert (incident.step, incident.rank, incident.notes) == (3, 0, ())
    assert (incident.alert.kind, incident.alert.step) == ("nonfinite", 3)
    assert_identical(incident.batch, batch)
    assert_identical(incident.weights, dict(before))

    model = run.model.eval()
    state = copy.deepcopy([model.state_dict(), [x.grad for x in model.parameters()]])
    params, seeds = list(model.parameters()), torch.get_rng_state()
    report = incident.replay(model, terms)
    assert [(fault.term, fault.op) for fault in report.faults] == [("log", "log")]
    assert (report.rows, report.terms["fit"].value) == ((5,), loss)
    now = [model.state_dict(), [x.grad for x in model.parameters()]]
    torch.testing.assert_close(now, state, rtol=0, atol=0, equal_nan=True)
    assert all(x is y for x, y in zip(model.parameters(), params, strict=True))
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), seeds)


@optimizers
@pytest.mark.parametrize("records", ["before", "after"])
def test_a_finite_spike_is_traced_to_its_micro_batch_and_rows(tmp_path, make, records):
    batches = good_batch(), with_value("y", [2, 6], 1e4), good_batch()
    run = Run(tmp_path, make).warm_up().step(*batches, records=records)
    (incident,) = run.incidents
    assert_identical(incident.batch, list(batches))
    report = incident.replay(make_model(), terms)
    assert (report.ok, report.micro_batch, report.rows) == (True, 1, (2, 6))
    assert report.terms["fit"].value == run.losses[1]
    assert "Rows 2, 6 carry about 100%" in str(report)


def test_a_batch_norm_does_not_spread_the_blame_over_a_micro_batch(tmp_path):
    run = Run(tmp_path)
    run.model.insert(1, nn.BatchNorm1d(16))
    run.optimizer.add_param_group({"params": run.model[1].parameters()})
    (incident,) = run.warm_up().step(good_batch(), good_batch(), with_value("y", 5, 1e4)).incidents
    assert incident.replay(run.model, terms).rows == (5,)


def test_a_spike_of_the_whole_batch_blames_no_row(tmp_path):
    (incident,) = Run(tmp_path).warm_up().step(with_value("y", slice(None), 1e4)).incidents
    model = make_model()
    report = incident.replay(model, lambda batch: terms(model, batch))
    assert report.rows == ()
    assert "No row stands out" in str(report)


def test_without_a_record_it_keeps_the_models_inputs_but_not_those_of_evaluation(tmp_path):
    run = Run(tmp_path).warm_up(2)
    with torch.no_grad():
        run.model(torch.zeros(3, 4))
    run.step(batch := with_value("x", 1, math.inf), records=None)
    assert_identical(run.incidents[0].batch, batch["x"])


def test_what_the_loss_draws_itself_is_drawn_again(tmp_path):
    def noisy(model, x):
        drawn = torch.rand(()) + random.random() + np.random.rand()
        return {"drawn": model(x * drawn).mean(), "bad": model(x).sum() * math.inf}

    run = Run(tmp_path)
    run.monitor.record(batch=(x := torch.randn(8, 4)))
    sum((loss := noisy(run.model, x)).values()).backward()
    run.optimizer.step()
    assert run.incidents[0].replay(run.model, noisy).terms["drawn"].value == loss["drawn"].item()


@optimizers
def test_a_healthy_run_keeps_its_bits_writes_nothing_and_holds_no_batch(tmp_path, make):
    watched, plain = (Run(tmp_path / str(x), make, keep=x).warm_up(5) for x in (3, 0))
    assert_identical(watched.model.state_dict(), plain.model.state_dict())
    alive = weakref.ref((batch := good_batch())["x"])
    watched.step(batch)
    del batch
    assert alive() is None
    assert not (tmp_path / "3/incidents").exists()
    assert not plain.model._forward_pre_hooks
    assert b"gradkeel" not in pickle.dumps(watched.model)


def test_only_the_first_few_are_kept_and_the_report_names_them(tmp_path, capsys):
    run = Run(tmp_path, BGEAdam, keep=2)
    for _ in range(3):
        run.warm_up(14).step(with_value("w", 0, -1.0))
    assert [incident.step for incident in run.incidents] == [14, 29]
    assert not run.model._forward_pre_hooks
    main(["report", str(tmp_path)])
    assert "The batches of steps 14, 29 were saved" in capsys.readouterr().out


def test_it_is_saved_before_on_alert_stops_the_run(tmp_path):
    def stop(alert):
        raise KeyboardInterrupt

    model = make_model()
    monitor = GradientMonitor(model, log_dir=tmp_path, keep_incidents=1, on_alert=stop)
    model(torch.full((2, 4), math.nan)).sum().backward()
    with pytest.raises(KeyboardInterrupt):
        monitor.update()
    assert_identical(RunLog(tmp_path).incidents[0].weights, dict(model.state_dict()))


def test_any_batch_is_saved_as_plain_data_without_what_it_is_a_view_of(tmp_path):
    @dataclasses.dataclass
    class Example:
        rows: object

    pair, dataset = collections.namedtuple("Pair", "a b"), torch.ones(100_000)
    run = Run(tmp_path)
    odd = {"pair": pair(np.arange(2), np.float32(1)), "text": ["a"], "file": tmp_path, "f": len}
    run.monitor.record(batch=collections.UserDict(odd, example=Example(dataset[:2])))
    (incident,) = run.step(with_value("w", 0, -1.0), records=None).incidents
    batch = incident.batch
    assert (batch["pair"][0].tolist(), batch["pair"][1], batch["text"]) == ([0, 1], 1, ["a"])
    assert (batch["file"], batch["f"]) == (str(tmp_path), None)
    assert batch["example"]["rows"].tolist() == [1, 1]
    assert incident.notes == (
        "Objects of these types in the batch were saved as None: builtin_function_or_method.",
    )
    assert incident.path.stat().st_size < 50_000
    assert torch.load(incident.path, weights_only=True)["format_version"] == 1


def test_a_buffer_that_was_used_again_is_noted(tmp_path):
    run, buffer = Run(tmp_path), torch.zeros(2)
    run.monitor.record(batch=buffer)
    buffer += 1
    assert "changed in place" in run.step(with_value("w", 0, -1.0)).incidents[0].notes[0]


@pytest.mark.parametrize(("limit", "has_batch"), [(300, True), (100, False)])
def test_what_passes_the_size_limit_is_left_out(tmp_path, monkeypatch, limit, has_batch):
    monkeypatch.setattr(saving, "MAX_BYTES", limit)
    (incident,) = Run(tmp_path).step(with_value("w", 3, -1.0)).incidents
    assert (incident.weights, incident.batch is not None) == (None, has_batch)
    if has_batch:
        assert "current weights" in str(incident.replay(make_model(), terms))
    else:
        with pytest.raises(ValueError, match=r"no batch to replay\. The batch is larger than"):
            incident.replay(make_model(), terms)


def test_weights_that_the_backward_pass_has_stepped_are_not_saved(tmp_path):
    run = Run(tmp_path, BGEAdam).warm_up()
    with run.optimizer.step_in_backward():
        run.step(with_value("y", 4, 1e4))
    (incident,) = run.incidents
    assert incident.weights is None
    assert incident.replay(run.model, terms).rows == (4,)


def test_another_model_and_a_missing_folder_are_refused(tmp_path):
    (incident,) = Run(tmp_path).step(with_value("w", 3, -1.0)).incidents
    with pytest.raises(ValueError, match=r"another model: it has '0.weight' of shape \(16, 4\)"):
        incident.replay(nn.Sequential(nn.Linear(4, 2)), terms)
    with pytest.raises(ValueError, match="needs a log_dir"):
        GradientMonitor(make_model(), keep_incidents=1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save({"batch": Run}, path), "more than plain data"),
        (lambda path: torch.save({"format_version": 1}, path), "missing required field"),
        (lambda path: torch.save({"format_version": 2}, path), "upgrade gradkeel"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_costs_no_other(tmp_path, damage, message):
    run = Run(tmp_path, BGEAdam).step(bad := with_value("w", 0, -1.0)).warm_up(14).step(bad)
    damage(run.incidents[0].path)
    with pytest.warns(GradkeelWarning, match=f"step-0-rank-0.pt: .*{message}"):
        assert [incident.step for incident in run.incidents] == [15]


def test_a_folder_that_cannot_be_written_does_not_stop_training(tmp_path):
    (tmp_path / "incidents").touch()
    with pytest.warns(GradkeelWarning, match="cannot save the incident of step 0"):
        run = Run(tmp_path).step(with_value("w", 0, -1.0))
    assert run.monitor.alerts[0].kind == "nonfinite"


def test_a_step_that_went_well_after_a_resume_has_no_incident(tmp_path):
    state = (run := Run(tmp_path).warm_up(2)).monitor.state_dict()
    assert len(run.step(with_value("w", 0, -1.0)).incidents) == 1
    (resumed := Run(tmp_path)).monitor.load_state_dict(state)
    assert resumed.warm_up(3).incidents == []


def test_a_replay_that_misses_the_runs_nan_says_so(tmp_path):
    run = Run(tmp_path).step(with_value("w", 3, -1))
    (incident,) = RunLog(tmp_path).incidents
    report = incident.replay(run.model, lambda model, batch: model(batch["x"]).square().mean())
    assert report.ok
    assert "this replay does not. Check that loss_fn" in report.notes[0]
    report = incident.replay(run.model, lambda model, x: (model(x["x"]) * x["w"].log1p()).mean())
    assert report.faults[0].fix.startswith("The argument is -1 or less.")
