"""Builds and runs the C++ tests: under sanitizers, and on emulated processors."""

import platform

import pytest

from gradkeel._backends import cpu
from tests.helpers import run
from tests.native import builds
from tests.native.builds import needs, sanitizing

CROSS_COMPILER = "aarch64-linux-gnu-g++"


def build(folder, flags, *options):
    # Nearly half of the time would go into the same headers. The kernels stay files of their own.
    options = "-DCMAKE_UNITY_BUILD=ON", *options
    return builds.build(folder, ["native_tests"], flags, *options) / "native/native_tests"


def passed(*command):
    return [line.removesuffix(" ok") for line in run(*command).splitlines()]


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(tmp_path, sanitizers):
    flags = sanitizing(sanitizers, tmp_path)
    assert passed(build(tmp_path, flags)) == cpu.available_instruction_sets()


@needs("qemu-aarch64", CROSS_COMPILER)
def test_neon_under_emulation(tmp_path):
    target = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    program = build(tmp_path, "-O3 -static", *target, f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}")
    assert passed("qemu-aarch64", program, "--brief") == ["neon"]


@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_no_avx_reaches_a_processor_without_it(tmp_path):
    # Unoptimized, so that whatever the linker could share between instruction sets exists.
    program = build(tmp_path, "-O0")
    assert passed("qemu-x86_64", "-cpu", "qemu64", program, "--brief") == ["baseline"]
