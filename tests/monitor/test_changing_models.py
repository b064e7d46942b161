"""Models that change in mid-run, and the wrappers around them."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

from gradkeel import BGEAdam, FormatError, GradientMonitor, RunLog
from tests.monitor.helpers import assert_sees, assert_stats, grads_of, make_model, told, train
from tests.stored import subjects
from tests.stored.test_stored import V1, stored

both_optimizers = pytest.mark.parametrize("kind", [BGEAdam, optim.AdamW])
pytestmark = pytest.mark.filterwarnings("ignore:.*NaN or inf")


def grow(model, optimizer):
    model.append(nn.Linear(3, 3))
    optimizer.add_param_group({"params": model[-1].parameters()})


@both_optimizers
@pytest.mark.parametrize("has_log", [False, True])
def test_added_layers_are_watched_logged_and_reported(tmp_path, kind, has_log):
    optimizer = kind((model := make_model()).parameters())
    monitor = GradientMonitor(model, optimizer, log_dir=tmp_path if has_log else None)
    train(model, optimizer, 3)
    grow(model, optimizer)
    train(model, optimizer, 1)
    assert_sees(monitor, grads := grads_of(model))
    train(model, optimizer, 1, lambda: model[5].bias.grad.fill_(torch.nan))
    assert (told(monitor), monitor.results().ok) == ([("nonfinite", 4, "5.bias")], False)
    monitor.save_report(tmp_path / "page.html")
    assert "nonfinite in 5.bias" in (tmp_path / "page.html").read_text("utf-8")
    if has_log:
        log = RunLog(tmp_path)
        assert (log.names, log.notes, told(log)) == (tuple(grads), [], told(monitor))
        assert np.isnan(log["norm"][:3]).tolist() == [[False] * 6 + [True] * 2] * 3
        np.testing.assert_allclose(log["norm"][3], [x.norm() for x in grads.values()], rtol=1e-5)


@both_optimizers
def test_a_parameter_given_only_to_the_optimizer_is_watched_also_after_a_resume(kind):
    optimizer = kind((model := make_model()).parameters())
    with GradientMonitor(model, optimizer) as monitor:
        optimizer.add_param_group({"params": [temperature := nn.Parameter(torch.ones(2))]})
        temperature.grad = torch.tensor([3.0, 4.0])
        train(model, optimizer, 1)
    assert monitor.results()["param_groups[1][0]"].norm == 5

    resumed = GradientMonitor(model, optimizer)
    resumed.load_state_dict(monitor.state_dict())
    train(model, optimizer, 1, lambda: temperature.grad.fill_(torch.inf))
    assert told(resumed) == [("nonfinite", 1, "param_groups[1][0]")]


@both_optimizers
def test_replaced_removed_and_renamed_parameters(kind):
    optimizer = kind((model := make_model()).parameters())
    monitor = GradientMonitor(model, optimizer)
    train(model, optimizer, 25)
    model[4].weight = nn.Parameter(model[4].weight.detach().clone())
    model[2].bias = None
    prune.identity(model[0], "weight")
    train(model, optimizer, 12)
    assert_sees(monitor, grads_of(model))
    assert told(monitor) == [("not_optimized", 25, "4.weight")]
    # Twelve steps are too few for a threshold, so it came with the parameter.
    assert monitor.results()["0.weight_orig"].exploding_threshold > 0


@both_optimizers
def test_a_parameter_resized_in_place(kind):
    optimizer = kind((model := nn.Linear(2, 1, bias=False)).parameters())
    monitor = GradientMonitor(model, optimizer)
    for size in (2, 20, 4):
        optimizer.state.clear()
        model.weight.data, model.weight.grad = torch.ones(1, size), None
        model.weight.grad = (torch.arange(size) % 2).float()[None]
        optimizer.step()
        assert_stats(monitor.results()["weight"], model.weight.grad)


@pytest.mark.parametrize("rules", ["robust", "classic"])
def test_a_layer_that_joins_leaves_the_others_histories_alone(rules):
    states = []
    for is_early in (False, True):
        model = make_model()
        spare = nn.Parameter(torch.ones(1), requires_grad=False)
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        if is_early:
            model[4].spare = spare
        monitor = GradientMonitor(model, optimizer, rules=rules)
        train(model, optimizer, 30)
        model[4].spare = spare
        train(model, optimizer, 5)
        states.append(monitor.state_dict()["arrays"] | {"clock": torch.zeros(2)})
    late, early = states
    assert late["windows"].isfinite().sum() >= 6 * 35
    for key in ("windows", "fields.exploding_threshold", "fields.z_score", "fields.trend"):
        torch.testing.assert_close(late[key][..., :6], early[key][..., :6], equal_nan=True)
    torch.testing.assert_close(late["windows"], early["windows"], equal_nan=True)


@pytest.mark.parametrize("grows_first", [False, True])
@pytest.mark.parametrize("steps_after_growing", [0, 2])
def test_a_grown_run_resumes_with_its_log(tmp_path, grows_first, steps_after_growing):
    optimizer = BGEAdam((model := make_model()).parameters())
    with GradientMonitor(model, optimizer, log_dir=tmp_path) as monitor:
        train(model, optimizer, 3 - steps_after_growing)
        model[0].extra = nn.Parameter(torch.ones(1), requires_grad=False)  # not last in order
        grow(model, optimizer)
        train(model, optimizer, steps_after_growing)
        state = monitor.state_dict()

    optimizer = BGEAdam((model := make_model()).parameters())
    if grows_first:
        model[0].extra = nn.Parameter(torch.ones(1), requires_grad=False)
        grow(model, optimizer)
    with GradientMonitor(model, optimizer, log_dir=tmp_path) as resumed:
        resumed.load_state_dict(state)
        if not grows_first:
            grow(model, optimizer)
        train(model, optimizer, 1)
    log = RunLog(tmp_path)
    assert (log.steps.tolist(), log.notes) == ([0, 1, 2, 3], [])
    last = dict(zip(log.names, log["norm"][-1], strict=True))
    for name, param in model.named_parameters():
        if param.requires_grad:
            assert last[name] == pytest.approx(param.grad.norm().item(), rel=1e-5)


def test_the_state_of_another_model_is_still_refused():
    small, large = (GradientMonitor(make_model()[:size]) for size in (3, 5))
    for monitor, other, message in ((small, large, "also has"), (large, small, "lacks")):
        with pytest.raises(FormatError, match=f"other parameters: it {message} '4.weight'"):
            monitor.load_state_dict(other.state_dict())


def test_names_have_no_wrappers_prefixes_and_prefixed_ones_still_work():
    model = make_model()
    names = GradientMonitor(model).names
    model[2] = checkpoint_wrapper(model[2])
    wrapped = nn.DataParallel(model)
    assert GradientMonitor(wrapped).names == names
    for name_filter in (r"^0\.", r"^module\.0\.", lambda x: x[:8] not in ("module.2", "module.4")):
        assert GradientMonitor(wrapped, name_filter=name_filter).names == names[:2]
    assert GradientMonitor(nn.ModuleDict({"module": model[0]})).names[0] == "module.weight"

    monitor = GradientMonitor(wrapped, optimizer := optim.SGD(model.parameters()))
    train(model, optimizer, 1)
    assert monitor.results()["module.0.bias"].norm == monitor.results()["0.bias"].norm


@pytest.mark.parametrize("prefix", ["module.", "module._checkpoint_wrapped_module."])
def test_an_old_log_and_state_with_prefixes_resume_without_the_wrapper(tmp_path, prefix):
    def prefixed(text):
        return text.replace('"wide"', f'"{prefix}wide"').replace('"narrow"', f'"{prefix}narrow"')

    folder, state = shutil.copytree(V1 / "run", tmp_path / "run"), stored("monitor")
    for path in (folder / "run.json", folder / "alerts.jsonl"):
        path.write_text(prefixed(path.read_text()))
    state |= {key: json.loads(prefixed(json.dumps(state[key]))) for key in ("names", "alerts")}

    model = subjects.make_model()
    with GradientMonitor(model, log_dir=folder, history=folder) as monitor:
        monitor.load_state_dict(state)
        model["wide"].grad = torch.full((3, 4), torch.nan)
        monitor.update()
    assert told(monitor)[-2:] == [("exploding", 25, "wide"), ("nonfinite", 30, "wide")]
    log = RunLog(folder)
    assert (log.steps.tolist(), log.notes) == (list(range(31)), [])
    assert [alert.layer for alert in log.alerts] == [prefix + x.layer for x in monitor.alerts]
