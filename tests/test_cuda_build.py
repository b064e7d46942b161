"""What the build does when nvcc is missing, broken, or not wanted."""

import shutil
import sys

import pybind11
import pytest

from tests.helpers import ROOT, run
from tests.native.builds import needs

WORKING = f'exec {shutil.which("nvcc")} "$@"'
# The bindings are slow to compile, and no test here gets as far as linking them.
EMPTY_OBJECT = 'until [ "$1" = -o ]; do shift; done; touch "$2"'


def executable(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def install_cuda_part(folder, nvcc_script, choice="AUTO"):
    """Return the output, and the folder that would hold the module. The CPU's is not built."""
    nvcc = executable(folder / "nvcc", nvcc_script)
    script = """
cmake -S "$1" -B build -G Ninja -DGRADKEEL_CUDA=$2 -Dpybind11_DIR="$3" -DPython_EXECUTABLE="$4" \\
  -DCMAKE_CXX_COMPILER_LAUNCHER="$5" 2>&1
cmake --install build --component cuda --prefix site 2>&1"""
    launcher = executable(folder / "launcher", EMPTY_OBJECT)
    arguments = ROOT, choice, pybind11.get_cmake_dir(), sys.executable, launcher
    output = run("sh", "-ec", script, "sh", *arguments, cwd=folder, CUDACXX=str(nvcc))
    return output, folder / "site/gradkeel/_backends"


@pytest.mark.parametrize(
    ("script", "choice", "reason"),
    [
        ("exit 1", "off", "GRADKEEL_CUDA was OFF"),
        ("echo release 11.8", "AUTO", "is not nvcc 12.1 or newer"),
        ('[ "$1" = --version ] && echo release 13.0', "AUTO", "cannot compile a test program"),
        pytest.param(
            f'case "$*" in *launch.cu*) exit 1;; esac; {WORKING}',
            "AUTO",
            "could not build the kernels",
            marks=needs("nvcc"),
        ),
    ],
    ids=["off", "old", "broken", "broken for the kernels"],
)
def test_it_leaves_a_note_in_place_of_the_module(tmp_path, script, choice, reason):
    output, installed = install_cuda_part(tmp_path, script, choice)
    assert "building for the CPU only" in output
    failures = [line for line in output.splitlines() if line.startswith("FAILED")]
    assert ["launch.cu" in line for line in failures] == [True] * ("launch.cu" in script)
    assert [path.name for path in installed.iterdir()] == ["no_cuda.txt"]
    assert reason in (installed / "no_cuda.txt").read_text()


@pytest.mark.parametrize(
    ("choice", "message"), [("ON", "is ON, but"), ("maybe", "ON, OFF or AUTO")]
)
def test_a_demand_that_cannot_be_met_stops_the_build(tmp_path, choice, message):
    with pytest.raises(AssertionError, match=message):
        install_cuda_part(tmp_path, "exit 1", choice)
