"""Builds and runs the C++ tests: under sanitizers, and on emulated processors."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from gradkeel._backends import native
from tests.helpers import ROOT, run

CROSS_COMPILER = "aarch64-linux-gnu-g++"


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def build(folder, flags, *options):
    configure = ["-G", "Ninja", "-DGRADKEEL_NATIVE_TESTS=ON", f"-DCMAKE_CXX_FLAGS={flags} -Werror"]
    run("cmake", "-S", ROOT, "-B", folder, *configure, *options)
    run("cmake", "--build", folder)
    return Path(folder, "tests/native/native_tests")


def passed(*command):
    return [line.removesuffix(" ok") for line in run(*command).splitlines()]


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(tmp_path, sanitizers):
    flags = f"-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    probe = f"${{CXX:-c++}} {flags} -xc++ - -o probe && ./probe"
    if subprocess.run(probe, shell=True, cwd=tmp_path, input=b"int main() {}").returncode:
        pytest.skip(f"-fsanitize={sanitizers} does not work on this system")
    assert passed(build(tmp_path, flags)) == native.available_instruction_sets()


@needs("qemu-aarch64", CROSS_COMPILER)
def test_neon_under_emulation(tmp_path):
    target = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    program = build(tmp_path, "-O3 -static", *target, f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}")
    assert passed("qemu-aarch64", program) == ["neon"]


@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_no_avx_reaches_a_processor_without_it(tmp_path):
    # Unoptimized, so that whatever the linker could share between instruction sets exists.
    assert passed("qemu-x86_64", "-cpu", "qemu64", build(tmp_path, "-O0")) == ["baseline"]
