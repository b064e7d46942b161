"""The package as users get it."""

import doctest
import re
import sys
import zipfile

import pytest

import gradkeel
from tests.helpers import ROOT, run


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = """
import sys, gradkeel
assert "rich" not in sys.modules
print(gradkeel.__file__, gradkeel._backends._cpu.__file__)
from gradkeel.cli import main
sys.exit(main(["doctor"]))
"""
    # Without -S, the hook of an editable install would find the checkout first.
    paths = [str(tmp_path / "site"), *(path for path in sys.path if "site-packages" in path)]
    output = run(sys.executable, "-S", "-c", script, cwd=tmp_path, PYTHONPATH=":".join(paths))
    assert output.count(str(tmp_path / "site")) == 2
    assert (tmp_path / "site/gradkeel/py.typed").exists()


@pytest.mark.parametrize("name", ["BGEAdam", "tensor_stats"])
def test_docstring_examples(name):
    names = {"torch": sys.modules["torch"], name: getattr(gradkeel, name)}
    example = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    "page", ["README.md", "docs/optimizer.md", "docs/tensor-stats.md", "docs/training-stacks.md"]
)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
