"""The code, the commands and the links in the manual, and the examples in docstrings."""

import doctest
import re
import shlex
import sys

import pytest
import torch

import gradkeel
from gradkeel.cli import _main
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands with these are too slow to run again here, or stand for the user's own code.
ONLY_PARSED = ("package", "--torch", "demo", "train.py", "watch")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_the_code_and_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec("\n".join(blocks(page, "python")), {"__name__": "manual"})
    for line in re.findall(r"^gradkeel (.*)", "\n".join(blocks(page, "sh")), re.MULTILINE):
        arguments = shlex.split(line, comments=True)
        assert _main._parser().parse_args(arguments).command == arguments[0]
        if not any(word in argument for word in ONLY_PARSED for argument in arguments):
            assert _main.main(arguments) == 0


@each_page
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize(
    "name", [x for x in gradkeel.__all__ if ">>>" in getattr(gradkeel, x).__doc__]
)
def test_docstring_examples(name):
    names = {"torch": torch, name: getattr(gradkeel, name)}
    example = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
