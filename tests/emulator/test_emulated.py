"""Builds the CUDA sources for the host, and runs them under sanitizers and under torch."""

import platform
import re
import subprocess
import sys

import pybind11
import pytest
import torch

from scripts.check_gpu import SANITIZED_TESTS
from tests.emulator.device import BUILD_VARIABLE
from tests.helpers import ROOT, run
from tests.native.builds import build, build_sanitized

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)

# What each build must say about the faults in faulty_kernels.cpp.
FINDINGS = {
    "address,undefined": {
        "off by one": "heap-buffer-overflow",
        "divergent barrier": "not all warps",
        "misaligned load": "misaligned address",
    },
    "thread": {"missing barrier": "data race", "missing release": "data race"},
}


@pytest.mark.parametrize("sanitizers", FINDINGS)
def test_the_kernels_under_sanitizers(tmp_path, sanitizers):
    targets = "emulated_tests", "faulty_kernels"
    programs = build_sanitized(sanitizers, targets, tmp_path) / "emulator"
    assert run(programs / "emulated_tests") == "emulated ok\n"

    run(programs / "faulty_kernels", "none")
    for fault, finding in FINDINGS[sanitizers].items():
        result = subprocess.run(
            [programs / "faulty_kernels", fault], capture_output=True, text=True
        )
        assert result.returncode
        assert finding in result.stderr


def run_gpu_tests(*arguments):
    if torch.__version__ < "2.11":
        pytest.skip("torch 2.10 crashes when it makes a tensor on an emulated GPU")
    options = [
        f"-DTORCH_DIR={torch.__path__[0]}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    folder = build("emulated-gpus", ["_cuda", "device_guard"], "-O1", *options) / "emulator"
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu"
    return run(*command, *arguments, cwd=ROOT, **{BUILD_VARIABLE: str(folder)})


def test_the_gpu_tests_on_emulated_gpus():
    # Only the test that needs 32 GiB may be left out.
    assert " passed, 1 skipped" in run_gpu_tests()


def test_the_tests_that_check_gpu_sanitizes_launch_every_kernel():
    kernels = set(re.findall(r"\b\w+_kernel(?=\()", (ROOT / "csrc/cuda/kernels.h").read_text()))
    assert f"{len(kernels)} kernels were launched" in run_gpu_tests("-k", SANITIZED_TESTS)
