"""A later gradkeel, with a new setting and format version, opens the first release's files."""

import shutil
import sys
from pathlib import Path

import gradkeel
from gradkeel._backends import _cpu
from tests.helpers import ROOT, run

EDITS = {
    "_backends/rule.py": ("    maximize: _Flag = False\n", "    cautious: _Flag = False\n"),
    "optim/_bge_adam.py": (
        "        maximize: bool = False,\n",
        "        cautious: bool = False,\n",
    ),
    "optim/_checkpoints/saved.py": (
        "_MIGRATIONS: list[Migration] = []\n",
        "_MIGRATIONS.append(dict)\n",
    ),
}
SCRIPT = """
import pytest, torch, gradkeel
from tests.stored import test_pickles as stored

def saved(*groups, **settings):
    groups = [{"params": [torch.ones(1)], **group} for group in groups]
    return gradkeel.BGEAdam(groups, **settings).state_dict()["param_groups"]

assert saved({})[0]["format_version"] == 2
assert ["cautious" in x for x in saved({}, {"cautious": False}, {"cautious": True})] == [0, 0, 1]
assert [x["cautious"] for x in saved({}, {"cautious": False}, cautious=True)] == [True, False]
with pytest.raises(ValueError, match="cautious must be True or False"):
    saved({}, cautious="yes")
stored.assert_resumes(stored.from_pickle)
stored.assert_resumes(stored.from_distributed_checkpoint)
print("resumed")
"""


def test_a_new_setting_and_version_leave_old_checkpoints_working(tmp_path):
    package = shutil.copytree(Path(gradkeel.__file__).parent, tmp_path / "gradkeel")
    shutil.copy(_cpu.__file__, package / "_backends")
    for name, (line, addition) in EDITS.items():
        source = (package / name).read_text()
        assert source.count(line) == 1
        (package / name).write_text(source.replace(line, line + addition))
    # Without -S, the hook of an editable install would find the checkout first.
    paths = [str(tmp_path), str(ROOT), *(path for path in sys.path if "site-packages" in path)]
    output = run(sys.executable, "-S", "-c", SCRIPT, cwd=tmp_path, PYTHONPATH=":".join(paths))
    assert output == "resumed\n"
