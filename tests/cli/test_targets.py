"""What a command is pointed at is found whatever its name, and is never overwritten."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradkeel import GradientMonitor
from gradkeel._backends import cpu
from gradkeel.audit import AuditReport
from gradkeel.cli import main
from gradkeel.cli._loading import names_python_code

# A Linear(3, 5) has 20 parameters.
MODEL = "from torch import nn\n\ndef make():\n    return nn.Linear(3, 5)\n"


@pytest.fixture(autouse=True)
def _own_folder_and_imports(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def command(capsys):
    return lambda *arguments: (main(arguments), *capsys.readouterr())


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def parameters_of(command, target):
    code, output, errors = command("graph", "--input", "2x3", "--json", target)
    assert code == 0, errors
    return json.loads(output)["parameters"]


@pytest.mark.parametrize(
    "name",
    [
        *("model.v2.py", "my models/the model.py", "a:b/2-layers.py", "run.1/__init__.py"),
        *("dir/random.py", "dir/this.py", "dir/torch.py", "dir/gradkeel.py", "json.py"),
    ],
)
def test_a_model_file_may_have_any_name(command, name):
    write(name, MODEL)
    before = dict(sys.modules)
    assert parameters_of(command, f"{name}:make") == 20
    assert all(sys.modules[key] is module for key, module in before.items())


@pytest.mark.parametrize("name", ["random", "local_package.model"])
def test_a_module_may_be_in_the_current_folder(command, name):
    write(name.replace(".", "/") + ".py", MODEL)
    assert parameters_of(command, f"{name}:make") == 20


def test_two_files_of_one_name_are_kept_apart(command):
    write("a/model.py", MODEL)
    write("b/model.py", MODEL.replace("5", "6"))
    assert [parameters_of(command, f"{folder}/model.py:make") for folder in "aba"] == [20, 24, 20]


@pytest.mark.parametrize("neighbour", ["layers", ".layers"])
def test_a_file_imports_its_neighbours_and_the_standard_library(command, neighbour):
    write("dir/layers.py", MODEL)
    write("dir/tabnanny.py", "raise AssertionError('this hides the standard module')")
    write("dir/model.v2.py", f"import tabnanny\nfrom {neighbour} import make")
    assert parameters_of(command, "dir/model.v2.py:make") == 20


def test_a_file_imports_the_installed_package_that_it_is_named_after(command, monkeypatch):
    monkeypatch.delitem(sys.modules, "expecttest", raising=False)
    write("dir/expecttest.py", f"from expecttest import assert_expected_inline\n{MODEL}")
    assert parameters_of(command, "dir/expecttest.py:make") == 20


def test_a_file_does_not_see_the_commands_arguments(command, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gradkeel", "graph", "--input", "2x3"])
    parse = "argparse.ArgumentParser().parse_args()"
    write("model.py", f"import argparse\n{parse}\n" + MODEL.replace("return", f"{parse}; return"))
    assert parameters_of(command, "model.py:make") == 20
    assert sys.argv[1] == "graph"


@pytest.mark.parametrize(
    "text",
    [
        "sys.exit(0)",
        "make = lambda: sys.exit(0)",
        "class make(nn.Module): forward = lambda self, x: sys.exit(0)",
    ],
)
def test_code_that_exits_fails_the_command(command, text):
    write("model.py", f"import sys\nfrom torch import nn\n{text}\n")
    code, output, errors = command("graph", "model.py:make", "--input", "2x3")
    assert (code, output) == (2, "")
    assert "model.py:3 with RuntimeError: the code called sys.exit(0)" in errors


def test_a_file_without_a_factory_is_not_taken_for_a_saved_graph(command):
    write("model.py", MODEL)
    code, _, errors = command("graph", "model.py")
    assert (code, "as in model.py:make" in errors) == (2, True)


KERNELS = """
import argparse, torch, gradkeel
from neighbour import SAMPLE

argparse.ArgumentParser().parse_args()

def wrong(x):
    return x * x.detach()

auditor = gradkeel.GradientAuditor({"shapes": []})
auditor.register("wrong", wrong, [torch.tensor(SAMPLE)])
"""


def test_an_audit_loads_a_file_by_its_path(command):
    write("my kernels.v2/random.py", KERNELS)
    write("my kernels.v2/neighbour.py", "SAMPLE = [1.0, 2.0]")
    code, output, errors = command("audit", "--json", "my kernels.v2/random.py")
    assert code == 1, errors
    with pytest.raises(AssertionError, match="differences"):
        AuditReport.from_json(output)["wrong"].failures[0].reproduce()


def test_json_may_come_before_or_after_the_run(command):
    model = torch.nn.Linear(3, 5)
    optimizer = torch.optim.SGD(model.parameters())
    with GradientMonitor(model, optimizer, log_dir="run"):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    assert command("report", "run", "--json", "after.json")[0] == 0
    assert command("report", "--json", "before.json", "run")[0] == 0
    outputs = [Path(name).read_text() for name in ("after.json", "before.json")]
    outputs += command("report", "--json", "run")[1], command("report", "run", "--json")[1]
    first, *others = map(json.loads, outputs)
    assert others == [first] * 3


@pytest.mark.parametrize("arguments", [["report"], ["report", "--json"], ["graph", "--json"]])
def test_a_missing_target_is_a_usage_error(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "arguments are required" in capsys.readouterr().err


def test_a_module_after_json_is_told_from_an_output_file(command):
    write("kernels.py", "")
    write("out/fused.py", "")
    for name in "kernels.py", "kernels", "absent.py", "out.fused", "torch.nn.functional":
        assert names_python_code(name), name
    for name in "kernels.json", "results", "out.txt", "out/audit", "profile", "torch.txt":
        assert not names_python_code(name), name
    code, _, errors = command("audit", "--json", "absent.py")
    assert (code, "there is no file absent.py" in errors) == (2, True)


@pytest.mark.parametrize(
    "line",
    [
        "graph model:make --json model.py",
        "graph other.py:make --dot model.py",
        "graph 12:30.json --save 12:30.json",
        "graph --json 12:30.json 12:30.json",
        "audit model --json model.py",
        "audit --torch --json model.py",
        "demo --text 12:30.json --html 12:30.json",
    ],
)
def test_an_input_is_never_overwritten(command, line):
    files = {"model.py": MODEL, "other.py": "from model import make", "12:30.json": "{}"}
    for name, text in files.items():
        write(name, text)
    code, _, errors = command(*line.split())
    assert (code, "a file of its own" in errors or "not both" in errors) == (2, True)
    assert {name: Path(name).read_text() for name in files} == files


def test_any_output_has_standard_output_to_itself(command):
    write("model.py", MODEL)
    _, output, _ = command("graph", "model.py:make", "--input", "2x3", "--dot", "-")
    assert output.startswith("digraph")


def test_a_terminal_of_no_width_still_gets_the_text(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "0")
    write("model.py", MODEL)
    assert "Peak memory" in command("graph", "model.py:make", "--input", "2x3")[1]


def test_an_encoding_needs_a_text(command):
    code, _, errors = command("demo", "--encoding", "cp1250")
    assert (code, "needs --text" in errors) == (2, True)


@pytest.mark.parametrize("line", ["doctor --json", "demo", "report run", "graph a:b", "audit"])
def test_every_command_stops_at_an_unusable_instruction_set(command, monkeypatch, line):
    monkeypatch.setattr(cpu, "_isa_error", "the reason")
    assert command(*line.split()) == (2, "", f"gradkeel {line.split()[0]}: the reason\n")


def test_a_bad_instruction_set_is_one_line_from_the_shell():
    process = subprocess.run(
        [sys.executable, "-m", "gradkeel", "doctor"],
        env=os.environ | {"GRADKEEL_ISA": "avx9"},
        capture_output=True,
        text=True,
    )
    (line,) = process.stderr.splitlines()
    assert (process.returncode, line.startswith("gradkeel doctor: GRADKEEL_ISA")) == (2, True)
