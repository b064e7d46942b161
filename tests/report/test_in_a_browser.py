"""The pages of a run and of a comparison, as a reader uses them."""

from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from gradkeel import Alert
from gradkeel.cli import main
from tests.monitor.test_log import Run
from tests.report.runs import (
    BROKEN,
    FADING,
    HOSTILE,
    NAMES,
    SPIKED,
    lora_run,
    noisy_summary,
    troubled_run,
)

CHARTS = ".chart:not([hidden])"
# A click on the heat map waits for 400 ms, in case it is half of a double-click.
LONGER_THAN_A_DOUBLE_CLICK = 600


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    troubled_run().save_report(path := tmp_path_factory.mktemp("troubled") / "page.html")
    return path


@pytest.fixture(scope="module")
def tab(chromium):
    """A new tab and a load take seconds, so the tests share them."""
    page = chromium.new_page(offline=True)
    yield page
    page.close()


@pytest.fixture
def visit(tab):
    """Return a function that shows a page with nothing chosen. An error or a request fails."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "request": lambda x: x.url.startswith(("http", "ws")) and faults.append(x.url),
    }

    def show(path):
        tab.set_viewport_size({"width": 1200, "height": 900})
        tab.goto(f"{path.as_uri()}#")
        return drawn(tab)

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults


def drawn(page):
    page.wait_for_selector("#run[aria-busy=false]")
    return page


def chosen(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def trace(page, chart, name):
    """Return a chart's values by step."""
    traces = page.locator(f"#{chart}").evaluate("chart => chart.data")
    found = [x for x in traces if x.get("name") == name][-1]
    return dict(zip(found["x"], found["y"], strict=True))


def zooms(page):
    ranges = page.locator(CHARTS).evaluate_all("all => all.map(x => x.layout.xaxis.range)")
    return set(map(tuple, ranges))


def heat_map_point(page, step, row):
    """Bring the heat map into view, and return the middle of a cell."""
    page.locator("#heat-map").scroll_into_view_if_needed()
    box = page.locator("#heat-map .nsewdrag").bounding_box()
    layout = page.locator("#heat-map").evaluate("chart => chart.layout")
    (left, right), (bottom, top) = layout["xaxis"]["range"], layout["yaxis"]["range"]
    x, y = (step - left) / (right - left), (row - top) / (bottom - top)
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def click_heat_map(page, step, row):
    before = page.evaluate("location.hash")
    page.mouse.click(*heat_map_point(page, step, row))
    page.wait_for_function("before => location.hash !== before", arg=before)


def column(page, number):
    return page.locator(f"#alerts tbody td:nth-child({number})").all_inner_texts()


def test_the_banner_leads_to_each_event_and_the_choice_outlasts_a_reload(visit, troubled):
    page = visit(troubled)
    assert page.inner_text("h1") == f"Gradients in {BROKEN} became NaN or inf at step 900"
    banner = page.inner_text("header")
    assert "What to do: Look for a log" in banner
    assert "gradients in 15 parameter tensors spiked at step 400" in banner
    assert f"gradients in {FADING} faded from step 1,2" in banner
    expect(page.locator("header #loss .main-svg").first).to_be_in_viewport(ratio=1)

    page.click("h1 a")
    assert page.input_value("#layer-choice") == BROKEN
    chart, advice = (page.locator(x).bounding_box() for x in ("#norms", "#advice"))
    assert 0 <= advice["y"] < chart["y"] + chart["height"] < 900
    assert advice["x"] >= chart["x"] + chart["width"]
    assert "Look for a log" in page.inner_text("#advice")
    # A NaN breaks its line, and its cross is on an axis that has no values.
    for chart, name in ("norms", "norm"), ("global_norm", "before clipping"):
        line = trace(page, chart, name)
        assert ([*line], line[900], line[899] > 0) == ([*range(868, 933)], None, True)
        assert [*trace(page, chart, "NaN or inf")] == [900]

    page.click("#other-events >> text=faded")
    before = chosen(page), zooms(page), page.inner_text("#advice")
    assert (before[0]["layer"], before[0]["kind"]) == (FADING, "vanishing")
    assert int(before[0]["from"]) <= 1200 < int(before[0]["step"]) <= int(before[0]["to"])
    page.reload()
    assert drawn(page).input_value("#layer-choice") == FADING
    assert (chosen(page), zooms(page), page.inner_text("#advice")) == before
    page.go_back()
    expect(page.locator("#layer-choice")).to_have_value(BROKEN)


def test_alerts_show_their_size_and_sort_filter_and_open(visit, troubled):
    page = visit(troubled)
    page.click("th[data-order=size]")
    assert column(page, 2) == ["nonfinite", "exploding", "vanishing", "loss"]
    assert column(page, 3)[0] == "NaN or inf"
    assert float(column(page, 3)[1].strip()[:-1]) == pytest.approx(200, rel=0.2)
    assert column(page, 3)[2].startswith("1/")
    spike, fade, loss = (bar.bounding_box()["width"] for bar in page.locator("#alerts .bar").all())
    assert spike > fade > loss > 0
    page.click("th[data-order=step]")
    assert column(page, 1)[:3] == ["400", "400", "900"]
    page.click("th[data-order=step]")
    assert column(page, 1)[1:] == ["900", "400", "400"]

    page.select_option("#alert-kind", "loss")
    assert (column(page, 2), page.inner_text("#alert-count")) == (["loss"], "1 of 4 alerts")
    page.click("#alerts td.name a")
    assert page.inner_text("#focus-title") == "The loss"
    expect(page.locator("#entropy")).to_be_hidden()
    assert trace(page, "norms", "loss")[400] == pytest.approx(30.5, abs=0.1)
    page.select_option("#alert-kind", "")
    page.select_option("#alert-severity", "warning")
    assert "nonfinite" not in column(page, 2)
    page.select_option("#alert-severity", "")
    page.fill("#alert-text", SPIKED[13].upper())
    assert column(page, 1) == ["400"]

    page.click("text=and 14 more")
    expect(page.locator("#alerts li a")).to_have_count(14)
    name = (link := page.locator("#alerts li a").last).inner_text()
    link.click()
    assert page.input_value("#layer-choice") == name
    assert trace(page, "norms", "norm")[400] > 100


def test_zoom_is_shared_and_finer_and_clicks_land_where_they_are_aimed(visit, troubled):
    page = visit(troubled)
    everything, coarse = zooms(page), trace(page, "norms", "norm")
    page.mouse.move(*heat_map_point(page, 350, 5))
    page.mouse.down()
    page.mouse.move(*heat_map_point(page, 450, 5), steps=3)
    page.mouse.up()
    expect(page.locator("#zoom")).to_be_visible()
    ((start, end),) = zooms(page)
    assert (start, end) == pytest.approx((350, 450), abs=4)
    steps = set(range(360, 440))
    assert steps <= trace(page, "norms", "norm").keys() & trace(page, "loss", "loss").keys()
    assert len(steps & coarse.keys()) < len(steps) / 2

    point, scrolled = heat_map_point(page, 380, 3), page.evaluate("scrollY")
    page.mouse.dblclick(*point)
    expect(page.locator("#zoom")).to_be_hidden()
    page.wait_for_timeout(LONGER_THAN_A_DOUBLE_CLICK)
    assert (zooms(page), page.evaluate("scrollY")) == (everything, scrolled)
    assert page.input_value("#layer-choice") == BROKEN

    # This is just inside the row under the NaN's ring.
    click_heat_map(page, 900, NAMES.index(BROKEN) + 0.65)
    assert chosen(page) == {"layer": NAMES[NAMES.index(BROKEN) + 1]}
    click_heat_map(page, 900, NAMES.index(BROKEN))
    assert chosen(page) == {"layer": BROKEN, "step": "900", "kind": "nonfinite"}


def test_charts_follow_the_window_and_the_colour_scheme(visit, troubled):
    def sizes():
        pictures = page.locator(f"{CHARTS} .main-svg:first-child").all()
        return [picture.bounding_box() for picture in pictures]

    def brightness(selector, style):
        colour = page.locator(selector).first.evaluate(f"x => getComputedStyle(x).{style}")
        return float(colour.split(",")[1])

    page = visit(troubled)
    page.emulate_media(color_scheme="dark")
    page.select_option("#layer-choice", FADING)
    heights = [box["height"] for box in sizes()]
    for width in 400, 1000:
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(
            f"[...document.querySelectorAll('{CHARTS}')]"
            ".every(chart => chart.layout.width === chart.clientWidth)"
        )
        assert [box["height"] for box in sizes()] == heights
        table = page.locator("#alerts").bounding_box()
        assert all(x["y"] + x["height"] <= table["y"] and x["width"] > 300 for x in sizes())
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    inks = ("#norms .xtick text", "fill"), ("#loss .js-line", "stroke"), ("body", "color")
    assert brightness("body", "backgroundColor") < 50 < 200 < min(brightness(*x) for x in inks)
    page.emulate_media(color_scheme="light")
    expect(page.locator("#norms .xtick text").first).to_have_css("fill", "rgb(28, 36, 48)")
    assert max(brightness(*x) for x in inks) < 50 < 200 < brightness("body", "backgroundColor")


def test_names_stay_text_and_no_button_uploads_a_chart(visit, troubled):
    page = visit(troubled)
    page.click(f"#layers a:text-is('{HOSTILE[1]}')")
    assert page.input_value("#layer-choice") == HOSTILE[1]
    assert set(HOSTILE[:2]) < set(page.locator("#layers a").all_inner_texts())
    assert HOSTILE[1] in page.locator("#heat-map .ytick").all_text_contents()
    assert page.locator("img, a[href=x]").count() == 0
    titles = page.locator("#norms .modebar-btn").evaluate_all("x => x.map(y => y.dataset.title)")
    assert titles[1:] == ["Zoom", "Pan", "Zoom in", "Zoom out"]
    assert titles[0].startswith("Download")


def test_frozen_parameters_are_counted_apart_and_a_trainable_one_is_shown_first(visit, tmp_path):
    lora_run(None, blocks=8).steps(1, 1).save_report(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert "24 trainable parameter tensors (152 frozen), grouped" in page.inner_text("#module-path")
    assert page.input_value("#layer-choice") == "block0.lora_a"
    first_module = page.inner_text("#layers button >> nth=0")
    assert first_module == "block0: 3 trainable parameter tensors (19 frozen)"
    page.fill("#layer-text", "block0.base0")
    assert page.inner_text("#layers td:nth-child(2)") == "frozen"


@pytest.mark.parametrize(
    ("message", "shown"),
    [("a swing", "A swing."), ("zero_grad() is missing", "zero_grad() is missing.")],
)
def test_a_message_gets_a_capital_unless_it_starts_with_code(visit, tmp_path, message, shown):
    alert = Alert("uncleared", "weight", 5, 1, None, ("weight",), message)
    noisy_summary(("weight",), 10, {}, [alert]).save_report(path := tmp_path / "page.html")
    page = visit(path)
    page.click("h1 a")
    expect(page.locator("#advice p").first).to_have_text(shown)


def test_10_000_layers_open_by_module_down_to_the_single_step(visit, tmp_path):
    names = tuple(
        f"model.layers.{block}.mlp.experts.{expert}.projection.weight"
        for block in range(50)
        for expert in range(200)
    )
    of_all = Alert("oscillating", names[0], 20, 1, None, names, "a swing")
    summary = noisy_summary(names, 340, {301: 7777}, [of_all])
    summary.overview.last_values[0, -1] = np.nan
    summary.save_report(path := tmp_path / "page.html")
    assert path.stat().st_size < 15e6
    page = visit(path)
    assert "model.layers.2.mlp.experts" in page.locator("#heat-map .ytick").all_text_contents()
    assert page.locator("#layers tbody tr").count() == 50

    click_heat_map(page, 301, 38)
    assert chosen(page) == {"module": "model.layers.38.mlp.experts", "layer": names[7777]}
    page.click("#module-path >> text=All parameters")
    assert "module" not in chosen(page)
    assert 301 not in trace(page, "norms", "norm")
    page.click("h1 a")
    assert [step for step, norm in trace(page, "norms", "norm").items() if norm > 100] == [301]

    page.click("#layers button >> nth=0")
    assert page.locator("#layers tbody tr").count() == 100
    page.fill("#layer-text", "layers.49.mlp.experts.199.")
    assert page.locator("#layers a").all_inner_texts() == [names[-1]]
    assert page.inner_text("#layers td:nth-child(4)") == "NaN"


def test_a_comparison_overlays_the_runs_and_opens_the_parting(visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = HOSTILE[1]
    for folder, names, count in ("a", ("x", name), 200), ("<b>", (name, "own"), 150):
        run = Run(folder, names)
        for step in range(count):
            run.monitor.record(loss=2.0)
            run.steps(3 if folder != "a" and step >= 100 else 1)
    assert main(["report", "a", "<b>"]) == 0
    page = visit(tmp_path / "a/comparison.html")
    headline = f"<b> first differs from a at step 100, in the gradient norm of {name}"
    assert page.inner_text("h1") == headline
    assert page.locator("#loss .legendtext").all_text_contents() == ["a", "<b>", "first difference"]
    page.click("h1 a")
    assert page.input_value("#layer-choice") == name
    assert zooms(page) == {(67.5, 132.5)}
    assert [trace(page, "norm", run)[100] for run in ("a", "&#60;b&#62;")] == [1, 3]
    page.select_option("#layer-choice", "own")
    assert page.locator("#norm .legendtext").all_text_contents() == ["<b>", "first difference"]
