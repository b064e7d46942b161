"""What an audit says of a wrong gradient, in text and on its page."""

import pytest
import torch

from gradkeel import GradientAuditor, LossDebugger, audit_function, audit_model
from gradkeel.audit import AuditReport, Failure, FunctionAudit
from tests.audit.backwards import function

QUICK = {"shapes": [()], "dtypes": ["float64"], "second_order": False}
HOSTILE = '<img src=x> "50%" #1'


def scaled_sine(factor):
    return function(torch.sin, lambda grad, x: factor * grad * x.cos())


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (scaled_sine(1.01), "is 1% too large"),
        (scaled_sine(1.002), "is 0.2% too large"),
        (scaled_sine(0.5), "is 50% too small"),
        (scaled_sine(2), "is 2 times what it should be"),
        (scaled_sine(-1), "has the wrong sign"),
        (scaled_sine(0), "is zero where it should not be"),
        (function(torch.sign, lambda grad, x: grad), "is not zero where it should be zero"),
        # The case shown is a scalar, in which this too is off by a factor.
        (function(torch.sin, lambda grad, x: grad * x.sin()), "is off by a varying amount"),
    ],
)
def test_a_message_says_how_wrong_the_gradient_is(fn, words):
    audit = audit_function(fn, torch.randn(4, 5), config=QUICK)
    assert str(audit).splitlines()[1].startswith(f"  values  The gradient of input 0 {words}")


def test_a_factor_is_found_in_float32_too():
    fn = function(lambda x: x.float().sin(), lambda grad, x: 1.05 * grad * x.cos())
    audit = audit_function(fn, torch.randn(4, 5), config=QUICK)
    assert "is 5% too large" in audit.failures[0].message


@pytest.mark.parametrize("subject", ["The gradient", "That tensor", "It"])
def test_the_banner_leaves_out_the_advice_of_new_and_saved_messages(subject):
    message = f"The backward pass overwrites input 0. {subject} is still needed"
    failure = Failure("overwrite", "", message, "")
    assert failure._gist() == "The backward pass overwrites input 0"


@pytest.fixture(scope="module")
def report():
    auditor, x = GradientAuditor(QUICK, built_ins=False), torch.linspace(-1, 2, 6)
    auditor.register("tanh", torch.tanh, x)
    auditor.register("cut", torch.detach, x)
    auditor.register("sine", scaled_sine(1.01), x)
    auditor.register(HOSTILE, scaled_sine(-1), x)
    auditor.register("misfit", torch.mm, (x, x))
    return auditor.audit_all()


VERDICT = f"sine and {HOSTILE} have wrong gradients; cut lacks a gradient; misfit could not be run"


def test_the_text_begins_with_the_faulty_operations(report):
    assert str(report).startswith(VERDICT)


@pytest.mark.parametrize(
    ("statuses", "verdict"),
    [
        (["implemented", "not_applicable"], "No gradient is wrong or missing."),
        (["partial", "inconclusive"], "a lacks a gradient in some cases; b could not be judged."),
        (["wrong"] * 5 + ["partial"], "a, b, c and 2 more have wrong gradients."),
    ],
)
def test_the_verdict_stays_short_and_admits_doubt(statuses, verdict):
    audits = {name: FunctionAudit(name, x) for name, x in zip("abcdef", statuses, strict=False)}
    assert str(AuditReport(audits)).splitlines()[0] == verdict


def test_the_banner_names_each_fault_and_leads_to_it(report, browse, tmp_path):
    AuditReport.from_json(report.to_json()).save_report(tmp_path / "audit.html")
    page = browse(tmp_path / "audit.html", width=640)
    assert page.inner_text("h1") == VERDICT
    assert "sine: The gradient of input 0 is 1% too large (float64" in page.inner_text("header")
    page.get_by_role("link", name=HOSTILE).click()
    assert "has the wrong sign" in page.inner_text(":target")
    assert page.eval_on_selector(".scroll", "x => x.scrollWidth <= x.clientWidth")


def test_the_pages_follow_dark_mode(report, browse, tmp_path):
    model, x = torch.nn.Linear(2, 1), torch.ones(3, 2)
    results = (
        report,
        audit_model(model, lambda: model(x).round().sum()),
        LossDebugger(model).check(lambda: {"root": (model(x) * 0).sqrt().sum()}),
    )
    # The mean of red, green and blue, for the paper, the banner and the banner's text.
    brightness = """() => {
        const style = (name) => getComputedStyle(document.querySelector(name));
        const [body, banner] = [style("body"), style("header")];
        const mean = (colour) => colour.match(/\\d+/g).reduce((sum, x) => sum + x / 3, 0);
        return [body.backgroundColor, banner.backgroundColor, banner.color].map(mean);
    }"""
    for result in results:
        result.save_report(tmp_path / "page.html")
        page = browse(tmp_path / "page.html", color_scheme="dark")
        assert [x > 128 for x in page.evaluate(brightness)] == [False, False, True]
        page.emulate_media(color_scheme="light")
        assert [x > 128 for x in page.evaluate(brightness)] == [True, True, False]
