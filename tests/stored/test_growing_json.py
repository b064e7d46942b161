"""A later release, with more fields and a newer version, opens the first graph and audit report."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest

from gradkeel import FormatError, Graph, analyze_graph
from gradkeel._formats import migrate
from gradkeel.audit import AuditReport, FunctionAudit, _results
from gradkeel.graph import Node, _graph
from gradkeel.graph._export import saved

V1 = Path(__file__).with_name("v1")


@dataclasses.dataclass(frozen=True)
class LaterNode(Node):
    device: str = "cpu"
    stream: int = 0


@dataclasses.dataclass(frozen=True)
class LaterAudit(FunctionAudit):
    device: str = "cpu"
    seconds: float | None = None


def test_a_graph_gains_fields_and_a_version(monkeypatch):
    def add_streams(data):
        return data | {"nodes": [node | {"stream": 7} for node in data["nodes"]]}

    flops = analyze_graph(Graph.load(V1 / "graph.json")).flops.total
    defaults = {field.name: field.default for field in dataclasses.fields(LaterNode)}
    monkeypatch.setitem(saved._DEFAULTS, LaterNode, defaults)
    monkeypatch.setattr(saved, "Node", LaterNode)
    monkeypatch.setattr(_graph, "Node", LaterNode)
    monkeypatch.setattr(
        saved, "FORMAT", dataclasses.replace(saved.FORMAT, migrations=[add_streams])
    )

    graph = Graph.load(V1 / "graph.json")
    assert {(node.device, node.stream) for node in graph} == {("cpu", 7)}
    assert analyze_graph(graph).flops.total == flops
    assert graph.to_dict()["format_version"] == 2
    text = graph.to_json()
    assert '"device"' not in text
    assert Graph.from_json(text) == graph
    monkeypatch.undo()
    with pytest.raises(FormatError, match=r"version 2.*upgrade gradkeel"):
        Graph.from_json(text)


def test_an_audit_report_gains_fields_and_a_version(monkeypatch):
    def add_seconds(data):
        audits = {name: x | {"seconds": 0.5} for name, x in data["operations"].items()}
        return data | {"operations": audits}

    later = dataclasses.replace(_results.FORMAT, migrations=[add_seconds])
    monkeypatch.setattr(_results, "FunctionAudit", LaterAudit)
    monkeypatch.setattr(_results, "FORMAT", later)

    report = AuditReport.load(V1 / "audit.json")
    assert {(audit.device, audit.seconds) for audit in report} == {("cpu", 0.5)}
    assert (report.coverage, report.to_dict()["format_version"]) == (0.5, 2)
    text = report.to_json()
    assert AuditReport.from_json(text) == report
    monkeypatch.undo()
    with pytest.raises(FormatError, match=r"version 2.*upgrade gradkeel"):
        AuditReport.from_json(text)


@pytest.mark.parametrize(("version", "steps"), [(1, "ab"), (2, "b"), (3, "")])
def test_only_the_later_migrations_run(version, steps):
    migrations = [lambda data, step=step: {"steps": data["steps"] + step} for step in "ab"]
    assert migrate({"steps": ""}, version, migrations, "graph") == {"steps": steps}


@pytest.mark.parametrize("version", [None, 0, -1, "1", True, 1.5])
def test_what_is_no_version_is_damage_and_no_reason_to_upgrade(version):
    with pytest.raises(ValueError, match="damaged") as caught:
        migrate({}, version, [], "graph")
    assert "upgrade" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"failurs": []}, " has an unknown field, 'failurs'"),
        ({"status": "fine"}, ": status must be one of 'implemented'.*; got 'fine'"),
        ({"coverage": 2}, ": coverage must be a share, from 0 to 1; got 2"),
        ({"missing_dtypes": ["nn"]}, r": missing_dtypes must be a list.*; got \['nn'\]"),
        ({"failing_shapes": ["wide"]}, ": failing_shapes must be a list.*'broadcast'"),
        ({"failures": [{"check": "values"}]}, ": failures must be a list.*reproducer"),
    ],
)
def test_an_error_names_the_operation_the_field_and_the_cause(change, message):
    data = json.loads((V1 / "audit.json").read_text())
    data["operations"]["add"] |= change
    with pytest.raises(FormatError, match=f"operation 'add'{message}"):
        AuditReport.from_json(json.dumps(data))


@pytest.mark.parametrize(
    "place",
    [
        "audit._catalogs:catalog_of",
        "audit._model_results:ModelFinding",
        "audit._spelling:recall",
        "graph._data_flow:SharedBuffer",
        "graph._growth:Growth",
        "graph._growth:PowerLaw",
        "graph._paths:Branches",
    ],
)
def test_what_pickles_and_reproducers_import_is_still_found(place):
    module, name = place.split(":")
    assert pickle.loads(f"cgradkeel.{module}\n{name}\n.".encode()).__name__ == name
