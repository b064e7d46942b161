import json
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradkeel import GradientAuditor, get_auditor
from gradkeel.audit import AuditReport
from gradkeel.cli import main
from tests.audit.backwards import WRONG, function, only_in, unimplemented
from tests.helpers import changed_somewhere

HOSTILE = "<script>alert(1)</script>\x1b[31m"


@pytest.fixture(scope="module")
def report():
    auditor, x = GradientAuditor({"shapes": []}, built_ins=False), torch.randn(2, 3)
    half = function(torch.sin, only_in(torch.float16, unimplemented, torch.cos))
    auditor.register("add", torch.add, [(x, x), (x, 2)], "sound")
    auditor.register("half", half, lambda: [torch.randn(3)], "sound")
    auditor.register(HOSTILE, WRONG["slightly off"][0], x, HOSTILE)
    auditor.register("detach", torch.detach, (x,))
    auditor.register("misfit", torch.mm, [x, x])
    auditor.register_non_differentiable("hash")
    return auditor.audit_all()


def test_totals_coverage_and_look_ups(report):
    assert set(report.totals.values()) == {1}
    assert report.coverage == 1.5 / 5
    assert [audit.name for audit in report.by_status("missing")] == ["detach"]
    assert [audit.name for audit in report.by_category("sound")] == ["add", "half"]
    assert "fails on its example inputs" in report["misfit"].failures[0].message
    assert "coverage 30.0%" in report.summary()
    assert "\x1b" not in f"{report}{report[HOSTILE]}"


def test_the_built_in_operations_are_run():
    report = GradientAuditor({"shapes": [], "dtypes": ["float64"]}).audit_all()
    flat = {x.name for x in report if x.category in ("comparison", "logical")}
    assert {x.name for x in report if x.status != "implemented"} == flat | {"argmax", "argmin"}
    assert (report.coverage, report.ok) == (1, True)


def test_single_operations():
    auditor = GradientAuditor()
    assert [auditor.has_gradient(name) for name in ("relu", "eq")] == [True, False]
    auditor.register("relu", torch.detach, [torch.randn(3)])
    assert not auditor.has_gradient("relu")
    auditor.register_non_differentiable("sign")
    assert auditor.audit_operation("sign").status == "not_applicable"
    with pytest.raises(ValueError, match="did you mean softmax"):
        auditor.has_gradient("softmx")
    with pytest.raises(ValueError, match="samples is empty"):
        auditor.register("sin", torch.sin, [])
    assert get_auditor() is get_auditor()
    assert get_auditor().has_gradient("relu")


def test_a_saved_report_opens_whole(report, tmp_path):
    report.save(tmp_path / "audit.json")
    assert AuditReport.load(tmp_path / "audit.json") == report


@given(st.data())
def test_a_file_with_any_field_changed_is_refused_or_works(report, data):
    try:
        loaded = AuditReport.from_json(changed_somewhere(data, json.loads(report.to_json())))
    except ValueError:
        return
    assert all(map(str, [loaded, *loaded, loaded.regressions(report)]))


def test_the_page_keeps_text_as_text(report, tmp_path):
    report.save_report(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page


def test_only_what_is_worse_is_a_regression(report):
    def renamed(**sources):
        operations = report.to_dict()["operations"]
        chosen = {name: operations[source] for name, source in sources.items()}
        return AuditReport.from_json(json.dumps(report.to_dict() | {"operations": chosen}))

    before = renamed(a="add", b="add", c="detach", d="detach", e=HOSTILE, f="half", i="add")
    now = renamed(a="half", b="add", c="half", d="detach", e="add", f="detach", g=HOSTILE, i="hash")
    assert [audit.name for audit in now.regressions(before)] == ["a", "f", "g", "i"]


KERNELS = """
import ctypes, os, time
import torch, gradkeel

auditor = gradkeel.GradientAuditor({"shapes": []})
x = [torch.ones(2)]
print("noise")
gradkeel.get_auditor().register("sound", torch.sin, x)
auditor.register("wrong", lambda x: x * x.detach(), x)
auditor.register("crashes", lambda x: os.kill(os.getpid(), 9), x)
auditor.register("hangs", lambda x: time.sleep(60), x)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "audited_kernels.py").write_text(KERNELS)
    return lambda line: (main(["audit", *line.split()]), *capsys.readouterr())


def test_the_command_survives_a_crash_and_a_hang(command):
    code, output, _ = command("audited_kernels --timeout 5 --jobs 2 --json")
    report = AuditReport.from_json(output)
    checks = {audit.name: [x.check for x in audit.failures][:1] for audit in report}
    assert checks == {"sound": [], "wrong": ["values"], "crashes": ["crash"], "hangs": ["timeout"]}
    assert code == 1
    with pytest.raises(AssertionError, match="differences"):
        report["wrong"].failures[0].reproduce()

    report.save("known.json")
    code, output, _ = command("audited_kernels.py --only wrong --baseline known.json")
    assert (code, "known.json: none" in output) == (0, True)


def test_the_command_finds_torchs_own_gaps(command):
    names = {"special.airy_ai": "missing", "igamma": "missing", "empty": "not_applicable"}
    names |= dict.fromkeys(("as_strided", "linalg.eigh", "bfloat16", "stft"), "implemented")
    code, _, _ = command("--torch --jobs 1 --json torch.json --only " + " --only ".join(names))
    assert {audit.name: audit.status for audit in AuditReport.load("torch.json")} == names
    assert code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent", "No module named 'absent'"),
        ("absent.py", "there is no file"),
        ("--baseline audited_kernels.py", "not a saved audit report"),
        ("audited_kernels.py --html audited_kernels.py", "a file of its own"),
    ],
)
def test_the_command_says_what_is_wrong(command, line, message):
    code, _, errors = command(line)
    assert (code, message in errors) == (2, True)
