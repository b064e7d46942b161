"""The names that are promised, and what all results and errors have in common."""

import importlib
import inspect
import json
import pickle

import pytest
import torch
from torch import nn

import gradkeel

PUBLIC = {
    "": """Alert BGEAdam FormatError GradientAuditor GradientMonitor GradkeelError GradkeelWarning
        Graph LossDebugger NonFiniteGradientError NormTracker RunLog analyze_graph assert_gradients
        audit_function audit_model capture_graph get_auditor likelihood_terms tensor_stats""",
    ".audit": """AuditConfig AuditReport Failure FunctionAudit GradientAuditor ModelAudit
        ModelFinding assert_gradients audit_function audit_model get_auditor""",
    ".cli": "main",
    ".graph": """AnalysisConfig Graph GraphAnalysis MemoryPlan Node analyze_graph capture_graph
        measure_growth plan_memory register_formula""",
    ".integrations.lightning": "LossDebuggerCallback MonitorCallback StepInBackwardCallback",
    ".integrations.tensorboard": "write_to_tensorboard",
    ".integrations.transformers": "LossDebuggerCallback MonitorCallback bge_adam",
    ".integrations.wandb": "write_to_wandb",
    ".losses": "Fault LogEntry LossDebugger LossReport TermHealth likelihood_terms",
    ".monitor": """Alert GradientMonitor Incident LayerHealth MonitorResults NormTracker
        ReplayReport RunLog""",
    ".optim": "BGEAdam EntropyStats MemoryUsage PerformanceStats",
    ".stats": "TensorStats tensor_stats",
}
HOSTILE = "<script>\x1b[2J"


@pytest.mark.parametrize("package", PUBLIC)
def test_the_public_names(package):
    assert sorted(importlib.import_module(f"gradkeel{package}").__all__) == PUBLIC[package].split()


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_has_a_docstring(package):
    module, missing = importlib.import_module(f"gradkeel{package}"), []
    for name in module.__all__:
        public = getattr(module, name)
        # A dataclass without a docstring gets its signature as one.
        if not public.__doc__ or public.__doc__.startswith(f"{name}("):
            missing.append(name)
        for key, member in vars(public).items() if inspect.isclass(public) else ():
            is_method = inspect.isroutine(member) or isinstance(member, property)
            if is_method and not key.startswith("_") and not inspect.getdoc(getattr(public, key)):
                missing.append(f"{name}.{key}")
    assert missing == []


@pytest.fixture
def results():
    model = nn.ModuleDict({HOSTILE: (layer := nn.Linear(2, 1))})
    optimizer = gradkeel.BGEAdam(model.named_parameters())
    monitor = gradkeel.GradientMonitor(model, optimizer)
    auditor = gradkeel.GradientAuditor({"shapes": []}, built_ins=False)
    auditor.register(HOSTILE, torch.detach, [torch.ones(2)])

    def loss():
        return {HOSTILE: (layer(torch.ones(2)) * 0).sqrt()}

    loss()[HOSTILE].backward()
    with pytest.warns(gradkeel.GradkeelWarning, match="LossDebugger"):
        optimizer.step()
    assert "LossDebugger" in monitor.alerts[0].advice
    graph = gradkeel.capture_graph(lambda x: model[HOSTILE](x), torch.ones(2))
    analysis = gradkeel.analyze_graph(graph)
    return [
        gradkeel.LossDebugger(model, verbose=False).check(loss),
        gradkeel.audit_model(model, loss),
        auditor.audit_all(),
        analysis,
        *(analysis.flops, analysis.memory, analysis.data_flow, analysis.statistics),
        *(optimizer.entropy_stats(), optimizer.memory_usage(), optimizer.performance_stats()),
        *(monitor.results(), monitor.alerts[0], monitor.results()[f"{HOSTILE}.bias"]),
        auditor.audit_operation(HOSTILE),
        gradkeel.tensor_stats([torch.tensor([torch.nan])]),
    ]


def test_results_print_show_and_convert_alike(results, tmp_path):
    for result in results:
        assert 0 < len(str(result).splitlines()) < 50
        assert "\x1b" not in str(result)
        assert "<script" not in result._repr_html_()
        assert result._repr_mimebundle_() == {"text/plain": str(result)}
        strict = json.loads(result.to_json(), parse_constant=pytest.fail)
        assert strict.keys() == result.to_dict().keys()
        result.to_json(tmp_path / "result.json")
        assert (tmp_path / "result.json").read_text() == result.to_json()
        assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()


def test_pages_keep_text_as_text(results, tmp_path):
    for result in (*results[:3], results[-2]):
        result.save_report(tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text("utf-8")
        assert ("<script" in page, "&lt;script&gt;" in page) == (False, True)


def test_errors_are_one_family_and_still_pythons_own():
    assert issubclass(gradkeel.FormatError, ValueError)
    assert issubclass(gradkeel.NonFiniteGradientError, RuntimeError)
    (param := nn.Parameter(torch.ones(2))).grad = torch.full((2,), torch.nan)
    failures = (
        gradkeel.BGEAdam([param], nonfinite="raise").step,
        lambda: gradkeel.BGEAdam([param]).load_state_dict({}),
        lambda: gradkeel.Graph.from_json("{"),
        lambda: gradkeel.RunLog("absent"),
    )
    for fail in failures:
        with pytest.raises(gradkeel.GradkeelError):
            fail()
