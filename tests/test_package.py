"""The package as users get it."""

import os
import re
import shutil
import sys
import zipfile

import pytest

from tests.helpers import ROOT, run
from tests.native.builds import needs

HAS_ALL_ARCHITECTURES = "ALL_CUDA_ARCHITECTURES" in os.environ


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A folder with the unpacked wheel in site/, and what its build printed."""
    folder = tmp_path_factory.mktemp("package")
    # To save minutes, the C++ is not optimized, and the CUDA module has one architecture unless
    # ALL_CUDA_ARCHITECTURES is set.
    command = "-m", "build", "--no-isolation", "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    output = run(
        *(sys.executable, *command, "--outdir", folder, ROOT),
        GRADKEEL_CUDA="AUTO",
        **({} if HAS_ALL_ARCHITECTURES else {"CUDAARCHS": "90-real"}),
        CUDAFLAGS="--resource-usage --Werror=all-warnings",
    )
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder, output


@needs("nvcc")
def test_no_cuda_kernel_spills_registers(package):
    _, output = package
    usage = r"entry function '\w*?\d+([a-z_]+_kernel)\w*' for '(sm_\d+)'.*?(\d+) bytes stack frame"
    stack_bytes = {(name, sm): int(size) for name, sm, size in re.findall(usage, output, re.DOTALL)}
    kernels = set(re.findall(r"\b\w+_kernel(?=\()", (ROOT / "csrc/cuda/kernels.h").read_text()))
    assert {name for name, sm in stack_bytes if sm == "sm_90"} == kernels
    assert {where: size for where, size in stack_bytes.items() if size} == {}
    assert set(re.findall(r"(\d+) bytes spill", output)) == {"0"}


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(package):
    tmp_path, _ = package
    script = """
import sys, gradkeel
assert not {"rich", "plotly", "jinja2"} & sys.modules.keys()
gradkeel.GradientMonitor(sys.modules["torch"].nn.Linear(1, 1)).save_report("page.html")
print(gradkeel.__file__, gradkeel._backends._cpu.__file__)
from gradkeel.cli import main
sys.exit(main(["doctor"]))
"""
    # Without -S, the hook of an editable install would find the checkout first.
    paths = [str(tmp_path / "site"), *(path for path in sys.path if "site-packages" in path)]
    output = run(sys.executable, "-S", "-c", script, cwd=tmp_path, PYTHONPATH=":".join(paths))
    assert output.count(str(tmp_path / "site")) == 2
    assert (tmp_path / "site/gradkeel/py.typed").exists()
    if shutil.which("nvcc"):  # The module imports even where there is no driver.
        targets = r"sm_\d+ .*compute_\d+" if HAS_ALL_ARCHITECTURES else "90-real"
        assert re.search(rf"CUDA kernels +CUDA \S+ for {targets}", output, re.DOTALL)
