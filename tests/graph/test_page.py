"""The graph's page in a browser, and the places that it names."""

import sys

import pytest
import torch
from torch import nn

from gradkeel import Graph, analyze_graph, capture_graph
from gradkeel.cli import main
from gradkeel.graph import Node
from gradkeel.report import write_report
from tests.graph.models import Running, small_gpt2, tokens

WIDE = "a_feed_forward_network_with_a_long_name"
NO_CHART = {"memory": False}  # Plotly takes seconds to load.
ROWS = ".graph-modules tbody tr:visible"


@pytest.fixture(scope="module")
def graph():
    def block(width):
        layers = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 8, bias=False))
        return Running(lambda self, x: self.get_submodule(WIDE)(x), **{WIDE: layers})

    model = nn.Sequential(*(block(64 if index == 13 else 8 + index) for index in range(30)))
    return capture_graph(model, torch.ones(4, 8))


@pytest.fixture
def page(graph, browse, tmp_path):
    analyze_graph(graph, NO_CHART).save_report(tmp_path / "graph.html")
    return browse(tmp_path / "graph.html", width=640)


def paths(page):
    return page.locator(ROWS).evaluate_all("rows => rows.map(row => row.cells[0].title)")


def test_the_costliest_module_is_named_and_in_view_with_its_flops(graph, page):
    costliest = f"13.{WIDE}.0"
    assert f"{costliest}, whose own operators take" in str(analyze_graph(graph))
    assert f"{costliest}, whose own operators take" in page.inner_text("header")
    assert paths(page)[:4] == ["", "13", f"13.{WIDE}", costliest]
    assert page.inner_text(".graph-costliest td:nth-child(2)") == "4.35 k"


def test_the_modules_fold_and_sort(page):
    assert len(paths(page)) == 1 + 30 + 4
    page.get_by_role("button", name="13", exact=True).click()
    assert paths(page) == ["", "13", *(str(x) for x in range(29, -1, -1) if x != 13)]
    page.get_by_role("button", name="FLOPs").click()
    assert paths(page)[1:] == [*(str(x) for x in range(30) if x != 13), "13"]
    page.get_by_role("button", name="parameters").click()  # 1,152 is more than 693.
    assert paths(page)[1:3] == ["13", "29"]

    page.get_by_role("button", name="Open all").click()
    page.get_by_role("button", name="module").click()
    assert paths(page)[:7] == ["", "0", *(f"0.{WIDE}{x}" for x in ("", ".0", ".1", ".2")), "1"]
    assert len(paths(page)) == 151
    page.get_by_role("button", name="Close all").click()
    assert len(paths(page)) == 31


def test_the_whole_page_fits_640_pixels_and_follows_dark_mode(graph, browse, tmp_path):
    analyze_graph(graph).save_report(tmp_path / "graph.html")
    page = browse(tmp_path / "graph.html", width=640, color_scheme="dark")
    page.get_by_text("Open all").click()
    overflows = "frames => frames.map(x => x.scrollWidth - x.clientWidth)"
    assert set(page.locator(".scroll").evaluate_all(overflows)) == {0}
    assert page.evaluate("[typeof section, typeof fold, typeof draw]") == ["undefined"] * 3

    matches = """() => {
        const style = (name) => getComputedStyle(document.querySelector(name));
        return style(".main-svg").backgroundColor === style("body").backgroundColor
            && style(".xtick text").fill === style("body").color
            && style("body").color;
    }"""
    dark = page.wait_for_function(matches).json_value()
    page.emulate_media(color_scheme="light")
    assert page.wait_for_function(matches).json_value() != dark


def test_two_graphs_share_a_page(graph, browse, tmp_path):
    by_hand = Graph([Node(x, "custom", time=x, module=f"<b>{x}") for x in (1, 2)])
    write_report(
        [analyze_graph(x, NO_CHART) for x in (graph, by_hand)], None, tmp_path / "both.html"
    )
    page = browse(tmp_path / "both.html")
    assert paths(page)[-3:] == ["", "<b>2", "<b>1"]
    assert "<b>2, whose own operators take 66.7% of the time" in page.inner_text("#part-2 header")


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)


def test_a_model_of_torchs_is_placed_at_the_line_that_captured_it(browse, tmp_path):
    line = sys._getframe().f_lineno + 1
    graph = capture_graph(encoder(), torch.ones(2, 16, 8), backward=True)
    assert {(node.file, node.line) for node in graph} == {(__file__, line)}
    analyze_graph(graph, NO_CHART).save_report(tmp_path / "graph.html")
    places = browse(tmp_path / "graph.html").locator("details .quiet").all_text_contents()
    assert f"{__file__}:{line}, in layers.0.dropout1, 4 times" in places
    assert all(place.startswith(f"{__file__}:{line}, in layers.") for place in places)


def test_a_packages_line_comes_after_the_users():
    line = sys._getframe().f_lineno + 1
    model = Running(lambda self, x: self.inner(x).logits, inner=small_gpt2())
    graph = Graph.from_json(capture_graph(model, tokens(8)).to_json())
    findings = analyze_graph(graph).opportunities
    assert {(x.file, x.line) for x in findings} == {(__file__, line)}
    (gelu,) = (x for x in findings if x.module == "inner.transformer.h.0.mlp.act")
    assert gelu.place.startswith(f"{__file__}:{line}, through transformers/activations.py:")


def test_the_command_names_no_line_of_torchs_or_its_own(capsys):
    assert main(["graph", f"{__name__}:encoder", "--input", "2x16x8", "--train"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "(in layers.0.dropout1, 4 times)" in output
    assert ".py" not in output
