import html
import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradkeel import Graph, analyze_graph, capture_graph
from gradkeel.cli import main
from gradkeel.graph import Node
from gradkeel.graph._export import saved
from tests.graph.models import blocks, small_gpt2, tokens
from tests.helpers import changed_somewhere
from tests.native.builds import needs

HOSTILE = ['a" -> "b', "<b>bold</b>", "back\\n\\", "x:y &amp; {z}", "node", "</script>\x1b名"]


@pytest.fixture(scope="module")
def graph():
    return capture_graph(small_gpt2(), tokens(8), backward=True, profile=True)


def hostile_graph():
    return Graph(
        Node(name, "relu", HOSTILE[:index][-1:], shape=(2,), module=f"{name}.x")
        for index, name in enumerate(HOSTILE)
    )


def test_a_saved_graph_gives_the_same_analysis(graph, tmp_path):
    for each in (graph, hostile_graph(), Graph([(1, "add", [])]), Graph()):
        each.save(tmp_path / "graph.json")
        loaded = Graph.load(tmp_path / "graph.json")
        assert (loaded.nodes, loaded.values) == (each.nodes, each.values)
        assert analyze_graph(loaded).to_json() == analyze_graph(each).to_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_graph_may_be_typed_in(tmp_path, encoding):
    nodes = [["é", "relu", ["x"], [2]], {"id": "x", "type": "input", "shape": [2]}]
    text = json.dumps(
        {"format": "gradkeel-graph", "format_version": 1, "nodes": nodes}, ensure_ascii=False
    )
    (tmp_path / "graph.json").write_text(text, encoding)
    assert analyze_graph(Graph.load(tmp_path / "graph.json")).memory.peak == 16


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "{}", "not a saved graph"),
        (
            lambda text: text.replace('"format_version": 1', '"format_version": 2'),
            "upgrade gradkeel",
        ),
        (lambda text: text.replace('"reads": [', '"reads": [99999, '), "value that the graph"),
        (lambda text: text.replace('"birth": ', '"birth": 9999'), "impossible birth"),
    ],
)
def test_a_bad_file_is_refused(graph, tmp_path, damage, message):
    (path := tmp_path / "graph.json").write_text(damage(graph.to_json()))
    with pytest.raises(ValueError, match=f"graph.json: .*{message}"):
        Graph.load(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "graph.json", "wb") as file:
        file.truncate(saved.FORMAT.max_bytes + 1)
    with pytest.raises(ValueError, match="256 MiB"):
        Graph.load(tmp_path / "graph.json")


SMALL = capture_graph(blocks(2), torch.ones(512, 32), backward=True).to_json()


@given(st.data())
def test_a_file_with_any_field_changed_is_refused_or_works(data):
    try:
        graph = Graph.from_json(changed_somewhere(data, json.loads(SMALL)))
    except ValueError:
        return
    assert str(analyze_graph(graph))
    assert graph.to_dot(1)


def drawn(dot):
    svg = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    assert not svg.stderr
    groups = ElementTree.fromstring(svg.stdout).iterfind(".//{*}g[@class='node']")
    return {x.find("{*}text").text: x.find("*[@stroke]").attrib for x in groups}


@needs("dot")
def test_graphviz_shows_names_as_they_are():
    titles = [f"{name}: relu".replace("\x1b", "\\x1b") for name in HOSTILE]
    assert sorted(drawn(hostile_graph().to_dot())) == sorted(titles)


@needs("dot")
def test_dot_marks_types_and_the_critical_path():
    nodes = [("x", "input", [], (9, 9)), ("a", "relu", ["x"], (9, 9)), ("b", "mm", ["x"], (9, 9))]
    x, a, b = drawn(Graph(nodes).to_dot()).values()
    assert len({x["fill"], a["fill"], b["fill"]}) == 3
    assert x["stroke"] == b["stroke"] != a["stroke"]


@needs("dot")
def test_modules_close_and_open(graph):
    closed, opened = (drawn(graph.to_dot(3, expand=x)) for x in ([], "transformer.h.1"))
    assert {"transformer.h.0 GPT2Block", "transformer.h.1 GPT2Block"} <= set(closed)
    assert {"transformer.h.0 GPT2Block", "transformer.h.1.mlp GPT2MLP"} <= set(opened)
    assert (
        graph.to_dot().count("fillcolor")
        <= 90
        < graph.to_dot(None).count("fillcolor")
        == len(graph)
    )
    with pytest.raises(ValueError, match="'decoder'"):
        graph.to_dot(expand=["decoder"])


def test_the_table_adds_up_by_module(graph):
    analysis = analyze_graph(graph)
    rows = {line.split()[0]: line.split() for line in analysis.table(1).splitlines()}
    assert list(rows) == ["module", "(model)", "transformer", "lm_head"]
    assert rows["(model)"][1:3] == ["GPT2LMHeadModel", f"{analysis.parameters:,}"]
    by_module = analysis.flops.by_module
    assert by_module[""] == by_module["transformer"] + by_module["lm_head"]
    assert "\x1b" not in str(analyze_graph(hostile_graph()))


def test_the_page_keeps_the_peak_and_text_as_text(tmp_path):
    sizes = [1000 if index == 2345 else 1 for index in range(4001)]
    nodes = [(x, "relu", [x - 1] * (x > 0), (size,)) for x, size in enumerate(sizes)]
    analyze_graph(Graph([*nodes, *hostile_graph()])).save_report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    data = json.loads(re.search(r'id="graph-data">(.*?)</script>', page)[1])
    assert max(data["series"][0][1]) == 4004
    assert html.escape(HOSTILE[1]) in page
    assert HOSTILE[1] not in page


FACTORIES = """
from torch import nn
from tests.graph.models import small_gpt2 as language
vision = lambda: nn.Conv2d(3, 2, 1)
number = lambda: 3
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # So that the path is put back.
    (tmp_path / "factories.py").write_text(FACTORIES)

    def run(line):
        try:
            code = main(["graph", *line.split()])
        except SystemExit as error:
            code = error.code
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "line",
    [
        "factories:vision --input 1x3x4x4 --profile",
        "factories.py:language --input 1x8:int64 --backward",
        "factories:language --input input_ids=2x8:int:999 --fake --train --depth 1",
    ],
)
def test_the_command_writes_every_format(command, tmp_path, line):
    code, output = command(f"{line} --json a.json --html a.html --dot a.dot --save graph.json")
    assert (code, output.count("Wrote")) == (0, 4)
    analysis = json.loads((tmp_path / "a.json").read_text())
    assert f"{analysis['flops']['matmul']:,} in matrix products" in output
    code, again = command("graph.json" + " --depth 1" * ("depth" in line))
    assert (code, again in output) == (0, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("factories", "neither package.module:factory nor a saved graph"),
        ("nowhere:x", "No module named 'nowhere'"),
        ("factories:x", "has no 'x'"),
        ("factories:number", "must return a torch.nn.Module; got int"),
        ("factories:vision --input 1x5x4x4", "running the model on (1, 5, 4, 4)"),
        ("factories:vision --input 1by3", "cannot read '1by3' as an input"),
        ("factories:vision --input 1x3:real", "'real' is not a torch dtype"),
        ("factories.py:vision --dot factories.py", "a file of its own"),
        ("missing.json", "No such file"),
        ("missing.json --backward", "not run again"),
    ],
)
def test_the_command_says_what_is_wrong(command, line, message):
    code, output = command(line)
    assert (code, message in output, "Traceback" in output) == (2, True, False)
