"""`gradkeel report` with several runs."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from gradkeel import BGEAdam, GradientMonitor
from gradkeel.cli import main
from gradkeel.monitor import Step
from gradkeel.monitor._results import FIELDS
from gradkeel.monitor.summary.comparison.differences import Matcher
from gradkeel.monitor.summary.comparison.parting import find_partings
from tests.helpers import ROOT
from tests.monitor.test_log import Run
from tests.report.runs import lora_run


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(folder, change=None, steps=14, kind=torch.optim.AdamW, **settings):
    """Train the same way each time, but for a change to the model or the batch before step 10."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    optimizer = kind(model.parameters(), lr=1e-3)
    with GradientMonitor(model, optimizer, log_dir=folder, **settings) as monitor:
        for step, batch in enumerate(torch.randn(20, 8, 4)[:steps]):
            if change and step == 10:
                with torch.no_grad():
                    change(model, optimizer.param_groups[0], batch)
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            monitor.record(loss=loss)
            optimizer.step()


@pytest.fixture
def compare(capsys):
    """Return a function that gives the JSON of the first comparison, and the text."""

    def run(*arguments):
        assert main(["report", *(arguments or ("a", "b", "--json"))]) == 0
        output, text = capsys.readouterr()
        return json.loads(output)["comparisons"][0], text

    return run


def upstream(comparison, which="first_difference"):
    found = comparison[which]["differences"][0]
    return comparison[which]["step"], found["statistic"], found["layer"]


def double_backward(model, *_):
    def hook(module, inputs, output):
        output.register_hook(lambda gradient: 2 * gradient)

    model[3].register_forward_hook(hook)


def poison(model, *_):
    model[2].weight.register_hook(lambda gradient: gradient * torch.nan)


CHANGES = {
    "rate": (lambda _, group, __: group.update(lr=0.01), "lr", "0.weight", "the scheduler"),
    "batch": (lambda _, __, batch: batch.mul_(2), "loss", None, "Check the batch"),
    "backward": (double_backward, "norm", "2.bias", "in 4 of 6 trainable parameter tensors"),
    "nan": (poison, "norm", "2.weight", "NaN in b"),
    "frozen": (lambda x, *_: x[2].bias.requires_grad_(False), "trained", "2.bias", "frozen"),
    "weights": (lambda x, *_: x[2].weight.mul_(2), "earlier_weight_norm", "2.weight", "the seed"),
    "decay": (lambda _, x, __: x.update(weight_decay=5), "update_norm", ..., "gradients agree"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_names_the_cause_and_not_its_effects(compare, name):
    change, statistic, layer, words = CHANGES[name]
    train("a"), train("b", change)
    found, text = compare()
    assert upstream(found)[:2] == (10, statistic)
    assert layer in (..., upstream(found)[2])
    assert text.startswith("b first differs from a at step 10, in the ")
    assert words in text
    assert "identical through step 9." in text


def test_activations_name_the_first_module_that_differs(compare):
    def shift(model, *_):
        model[2].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)

    train("a", activations=True), train("b", shift, activations=True)
    assert upstream(compare()[0]) == (10, "activation_rms", "2")


@pytest.mark.parametrize(
    ("settings", "steps", "layers", "note"),
    [
        ({"steps": 12}, 12, 6, "a has 2 steps that the other lacks."),
        ({"update_frequency": 4}, 4, 6, "a has 10 steps that the other lacks."),
        ({"name_filter": "weight"}, 14, 3, "Only a has 0.bias, 2.bias, 4.bias."),
    ],
)
def test_the_same_training_is_identical_however_it_was_watched(
    compare, settings, steps, layers, note
):
    train("a"), train("b", **settings)
    found, text = compare()
    assert (found["identical"], found["notes"]) == (True, [note])
    shared = f"{steps} steps and {layers} trainable parameter tensors"
    assert text.startswith(f"b is identical to a in the {shared}")


def test_frozen_parameters_are_counted_apart(compare):
    lora_run("a").steps(1, 1), lora_run("b").steps(1, 1), lora_run("c").steps(1, 2)
    found, text = compare()
    assert text.startswith("b is identical to a in the 2 steps and 12 trainable parameter tensors")
    assert re.search(r"Trainable parameter tensors +12 +12\nFrozen parameter tensors +76 +76", text)
    assert found["shared_layers"] == 88
    assert "differs in 12 of 12 trainable parameter tensors." in compare("a", "c", "--json")[1]


def test_between_sampled_steps_the_rate_is_still_the_cause(compare):
    train("a", kind=BGEAdam), train("b", CHANGES["rate"][0], kind=BGEAdam, update_frequency=4)
    found, text = compare()
    assert upstream(found)[:2] == (12, "lr")
    assert "identical through step 8, and the cause may lie in the steps between" in text


def test_rounding_is_told_from_a_real_gap(compare):
    Run("a").steps(1, torch.nan, 1, 1, 1), Run("b").steps(1, torch.nan, 1 + 1e-6, 1.001, 1.5)
    found, text = compare()
    assert (upstream(found)[0], upstream(found, "first_clear_difference")[0]) == (2, 4)
    assert " is 1 in a and 1.000001 in b" in text
    assert "as small as rounding" in text
    assert "first more than 1% apart at step 4" in text


def test_a_gradient_that_is_all_rounding_makes_no_real_gap(compare):
    for folder, noise in ("a", 1e-9), ("b", 3e-9):
        run = Run(folder, ("weight", "bias"))
        run.model.weight.grad, run.model.bias.grad = torch.tensor([[1.0], [noise]]).double()
        run.monitor.update()
    found, text = compare()
    assert (upstream(found), found["first_clear_difference"]) == ((0, "norm", "bias"), None)
    assert "The runs stay within 1%" in text


def test_layers_are_matched_by_name_whatever_their_order_and_wrappers(compare):
    Run("a", ("x", "y")).steps(1, 2), Run("b", ("_orig_mod.y", "_orig_mod.x")).steps(1, 2)
    found, _ = compare()
    assert (found["identical"], found["shared_layers"], found["notes"]) == (True, 2, [])


@pytest.mark.parametrize(("names", "norms", "what"), [("xy", [1], "parameter"), ("ab", [], "step")])
def test_runs_with_nothing_in_common_are_not_called_identical(compare, names, norms, what):
    Run("a").steps(1), Run("b", names).steps(*norms)
    found, text = compare()
    assert not found["identical"]
    assert text.startswith(f"b and a have no {what} in common")


def test_a_log_of_the_first_release_is_compared_in_what_it_has(compare):
    for folder in "a", "b":
        shutil.copytree(ROOT / "tests/stored/v1/run", folder)
    assert compare()[0]["identical"]
    Run("c", ("narrow", "wide")).steps(123)
    found, _ = compare("a", "c", "--json")
    assert upstream(found)[:2] == (0, "norm")


def test_steps_are_not_held_in_memory():
    names = tuple(map(str, range(2000)))

    def steps(last_norm):
        for step in range(300):
            values = np.full((len(FIELDS), len(names)), last_norm if step == 299 else 1, "f4")
            yield Step(step, 0, names, dict(zip(FIELDS, values, strict=True)), {}, [])

    tracemalloc.start()
    first, _ = find_partings(steps(1), steps(2), Matcher(names, names))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert first.step == 299
    assert peak < 5e6  # The steps of one run take 43 MB.


@pytest.mark.parametrize("line", ["--json a b c", "a b --json c", "a b c --json"])
def test_json_may_stand_anywhere_among_the_runs(capsys, line):
    for folder in "abc":
        Run(folder).steps(1)
    assert main(["report", *line.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [x["runs"] for x in found["comparisons"]] == [["a", "b"], ["a", "c"]]
    assert [x["steps"] for x in found["runs"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a absent", "absent is not a monitor's log_dir"),
        ("a b --csv out.csv", "--csv exports one run, and 2 were given"),
        ("a b --tensorboard events", "--tensorboard exports one run"),
        ("a b --json b/run.json", "part of the log"),
    ],
)
def test_the_command_names_what_is_wrong(capsys, line, message):
    Run("a").steps(1), Run("b").steps(1)
    assert main(["report", *line.split()]) == 2
    assert message in capsys.readouterr().err
