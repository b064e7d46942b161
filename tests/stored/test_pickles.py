"""Pickles and a distributed checkpoint that the first release wrote."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradkeel
from tests.helpers import assert_identical, snapshot
from tests.stored.subjects import LATER_STEPS, make_model, make_optimizer, train

V1 = Path(__file__).with_name("v1")


def from_pickle():
    return pickle.loads((V1 / "optimizer.pkl").read_bytes())


def from_distributed_checkpoint():
    optimizer = make_optimizer(model := make_model())
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=V1 / "distributed")
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    return model, optimizer


def assert_resumes(load):
    reference = make_optimizer(twin := make_model())
    for name, part in {"model": twin, "optimizer": reference}.items():
        part.load_state_dict(torch.load(V1 / f"{name}.pt", weights_only=True))
    model, optimizer = load()
    # The files were written on different processors, which differ in the last bits.
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert [int(state["step"]) for state in snapshot(optimizer)] == [30, 30]
    train(model, optimizer, LATER_STEPS)
    train(twin, reference, LATER_STEPS)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert optimizer.entropy_stats().mean == pytest.approx(reference.entropy_stats().mean)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("load", [from_pickle, from_distributed_checkpoint])
def test_the_optimizer_resumes(load):
    assert_resumes(load)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_both_hold_the_same_state():
    assert_identical(snapshot(from_pickle()[1]), snapshot(from_distributed_checkpoint()[1]))
    assert from_pickle()[1].performance_stats().steps == 30


@pytest.fixture(scope="module")
def results():
    return pickle.loads((V1 / "results.pkl").read_bytes())


def test_pickled_results_print_convert_and_make_pages(results, tmp_path):
    printable = {name: result for name, result in results.items() if hasattr(result, "to_json")}
    assert len(printable) >= 12
    for result in printable.values():
        assert str(result)
        assert json.loads(result.to_json())
        if hasattr(result, "save_report"):
            result.save_report(tmp_path / "page.html")


def test_pickled_results_keep_their_meaning(results):
    assert results["memory_usage"].parameters == 17
    assert results["tensor_stats"].l1.tolist() == [6]
    assert (results["alert"].kind, results["alert"].step) == ("exploding", 25)
    assert results["monitor_results"]["wide"].norm > 0
    assert results["run_log"].steps.tolist() == list(range(30))
    assert results["run_log"].names == gradkeel.RunLog(V1 / "run").names
    assert results["loss_report"].faults[0].term == "root"
    assert results["loss_error"].report.faults[0].term == "root"
    assert gradkeel.analyze_graph(results["graph"]).flops == results["graph_analysis"].flops
    assert not results["model_audit"].ok
    assert results["function_audit"].status == "missing"
    # The auditor holds torch.add and bessel_j0, which has a gradient in newer versions of torch.
    has_gradient = torch.special.bessel_j0(torch.ones(1, requires_grad=True)).requires_grad
    assert results["audit_report"].coverage == 0.5
    assert results["auditor"].audit_all().coverage == (1 if has_gradient else 0.5)
    debugger = results["debugger"]
    assert debugger.check(lambda: {"sum": sum(p.sum() for p in debugger._model.parameters())}).ok
