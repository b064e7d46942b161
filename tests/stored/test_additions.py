"""Files with narrow state, Muon, losses, activations, incidents and an optimizer's memory."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradkeel
from tests.helpers import assert_identical
from tests.stored import additions
from tests.stored.subjects import LATER_STEPS, SAVED_STEPS

STORED = Path(__file__).with_name("v1-additions")


def from_state_dicts():
    model, optimizer = parts = additions.make_groups()
    for part, state in zip(parts, torch.load(STORED / "optimizer.pt"), strict=True):
        part.load_state_dict(state)
    return model, optimizer


def from_pickle():
    return pickle.loads((STORED / "optimizer.pkl").read_bytes())


def from_distributed_checkpoint():
    model, optimizer = additions.make_groups()
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=STORED / "distributed")
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    return model, optimizer


def later_movement(model, optimizer):
    before = copy.deepcopy(model.state_dict())
    additions.train_groups(model, optimizer, LATER_STEPS)
    return {name: value - before[name] for name, value in model.state_dict().items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("load", [from_state_dicts, from_pickle, from_distributed_checkpoint])
def test_the_optimizer_opens_whole_and_resumes(load):
    model, optimizer = load()
    weights, saved = torch.load(STORED / "optimizer.pt")
    assert {"seed", "previous_sums", "spike_state"} <= set().union(*saved["state"].values())
    assert_identical(dict(model.state_dict()), dict(weights))
    assert_identical(optimizer.state_dict()["state"], saved["state"])

    additions.train_groups(*(unbroken := additions.make_groups()), SAVED_STEPS)
    expected, found = later_movement(*unbroken), later_movement(model, optimizer)
    afresh = later_movement(*additions.make_groups())
    # Another processor rounds a few narrow moments the other way. Lost state does far more.
    for name, moved in expected.items():
        assert (found[name] - moved).norm() < 0.05 * (afresh[name] - moved).norm()


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_the_run_resumes_with_its_losses_and_activations(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "resumed")
    states = torch.load(STORED / "training.pt", weights_only=True)
    for name in "unbroken", "resumed":
        model, optimizer = additions.make_network()
        options = {"log_dir": tmp_path / name, "activations": True}
        with gradkeel.GradientMonitor(model, optimizer, **options) as monitor:
            if name == "resumed":
                for part, state in zip((model, optimizer, monitor), states, strict=True):
                    part.load_state_dict(state)
            else:
                additions.train_network(model, optimizer, monitor, SAVED_STEPS)
            additions.train_network(model, optimizer, monitor, LATER_STEPS)

    log, whole = (gradkeel.RunLog(tmp_path / name) for name in ("resumed", "unbroken"))
    assert (log.steps.tolist(), log.notes) == ([*SAVED_STEPS, *LATER_STEPS], [])
    assert [(x.step, x.kind) for x in log.alerts] == [(x.step, x.kind) for x in whole.alerts]
    assert {"loss/fit", "activation_rms/1"} <= set(log.scalars)
    for name in log.scalars:
        assert log[name] == pytest.approx(whole[name], rel=1e-4, nan_ok=True)


def test_the_incident_replays():
    (incident,) = gradkeel.RunLog(STORED / "run").incidents
    report = incident.replay(additions.make_network()[0], additions.loss_terms)
    assert (incident.step, report.rows) == (additions.BAD_STEP, (additions.BAD_ROW,))
    assert (report.faults[0].term, report.faults[0].op) == ("fit", "log")
    assert len(incident.weights) == 4


def test_the_graph_and_the_plan_keep_the_optimizers_memory():
    graph = gradkeel.Graph.load(STORED / "graph.json")
    assert json.loads(graph.to_json()) == json.loads((STORED / "graph.json").read_text())
    memory = gradkeel.analyze_graph(graph).memory
    assert memory.by_kind["optimizer_state"] == 3648
    plan = pickle.loads((STORED / "plan.pkl").read_bytes())
    assert (plan.fits, plan.peak) == (True, 7424)
    assert "fits" in str(plan)
