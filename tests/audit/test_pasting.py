"""A reproducer that cannot import its function says what to paste, and works once that is done."""

import importlib.util
import runpy
import sys

import pytest
import torch

from gradkeel import audit_function
from gradkeel.audit._function import source_code

QUICK = {"shapes": [], "dtypes": ["float64"], "second_order": False}
DEFINITIONS = """\
import functools, types, torch
SCALE = 1.01
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()
    @staticmethod
    def backward(ctx, grad):
        return SCALE * grad * ctx.saved_tensors[0].cos()
def square(x, options=None):
    return x * x.detach()
def closure(power):
    return lambda x: x * x.detach() ** power
def local_class():
    class Local(Sine):
        pass
    return Local
class Net(torch.nn.Linear):
    def forward(self, x):
        return square(super().forward(x))
"""


@pytest.fixture
def run_as_main(tmp_path):
    """Return a function that runs a script as a new process would: nothing is remembered."""

    def run(name, code):
        source_code._remembered.clear()
        (tmp_path / name).write_text(code)
        return runpy.run_path(str(tmp_path / name), run_name="__main__")

    return run


@pytest.mark.parametrize(
    ("arguments", "advice", "assignments"),
    [
        ("Sine.apply, x", r"definition of Sine from .*train.py:3, .* uses \(SCALE\)", ""),
        ("square, x", r"definition of square from .*train.py:11\.", ""),
        ("closure(2), x", r"lambda from .*train.py:14, .*\(power\), and set fn", "fn = closure(2)"),
        (
            "local_class(), x",
            r"of Local from .*train.py:16, .*\(Sine\), and set fn to Local.apply",
            "fn = local_class().apply",
        ),
        ("functools.partial(square), x", "definition of square", "fn = functools.partial(square)"),
        ("Net(3, 2), x", r"train.py:19, .*\(square\), and set fn to a Net", "fn = Net(3, 2)"),
        (
            "square, x, types.SimpleNamespace()",
            "set args to the tuple of example inputs",
            "fn, args = square, (torch.ones(3), types.SimpleNamespace())",
        ),
    ],
)
def test_a_script_says_what_to_paste(run_as_main, arguments, advice, assignments):
    auditing = f"""
import gradkeel, pytest
x = torch.randn(3)
failure = gradkeel.audit_function({arguments}, config={QUICK}).failures[0]
pytest.raises(AssertionError, failure.reproduce)  # Here, nothing needs to be pasted.
"""
    script = run_as_main("train.py", DEFINITIONS + auditing)["failure"].reproducer
    with pytest.raises(LookupError, match=advice):
        run_as_main("reproducer.py", script)

    pasted = script.replace("# PASTE HERE", DEFINITIONS + assignments)
    with pytest.raises(AssertionError, match="differences"):
        run_as_main("reproducer.py", pasted)
    mended = pasted.replace("SCALE = 1.01", "SCALE = 1").replace("x * x.detach()", "x * x")
    assert "measured" in run_as_main("reproducer.py", mended)


def test_a_module_under_another_name_than_its_files_is_not_imported(
    run_as_main, tmp_path, monkeypatch
):
    (tmp_path / "kernels.py").write_text(DEFINITIONS)
    spec = importlib.util.spec_from_file_location("plugin", tmp_path / "kernels.py")
    monkeypatch.setitem(sys.modules, "plugin", plugin := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(plugin)
    script = audit_function(plugin.square, torch.randn(3), config=QUICK).failures[0].reproducer
    with pytest.raises(LookupError, match=r"square from .*kernels.py:11"):
        run_as_main("reproducer.py", script)


def test_a_script_from_another_process_does_not_run_a_function_of_this_one():
    audit_function(lambda x: x * x.detach(), torch.randn(3), config=QUICK)
    number, _ = next(reversed(source_code._remembered))
    with pytest.raises(LookupError, match="paste another"):
        source_code.recall(number, "paste another")
    with pytest.raises(LookupError, match="no importable name"):
        source_code.recall(number)  # As the scripts of earlier releases call it.
