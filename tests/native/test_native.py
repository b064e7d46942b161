"""Builds and runs the C++ tests: under sanitizers, and on emulated processors."""

import platform

import pytest

from gradkeel._backends import cpu
from tests.helpers import run
from tests.native import builds
from tests.native.builds import build_sanitized, needs

CROSS_COMPILER = "aarch64-linux-gnu-g++"


def build(name, flags, *options):
    return builds.build(name, ["native_tests"], flags, *options) / "native/native_tests"


def passed(*command):
    return [line.removesuffix(" ok") for line in run(*command).splitlines()]


def test_under_address_sanitizer(tmp_path):
    folder = build_sanitized("address,undefined", ["native_tests"], tmp_path)
    assert passed(folder / "native/native_tests") == cpu.available_instruction_sets()


def test_under_thread_sanitizer(tmp_path):
    # Threads share out the work in the same way whatever the instruction set.
    best = cpu.available_instruction_sets()[0]
    folder = build_sanitized("thread", ["native_tests"], tmp_path)
    assert passed(folder / "native/native_tests", f"--only={best}") == [best]


@needs("qemu-aarch64", CROSS_COMPILER)
def test_neon_under_emulation():
    target = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    program = build("neon", "-O3 -static", *target, f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}")
    assert passed("qemu-aarch64", program, "--brief") == ["neon"]


@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_no_avx_reaches_a_processor_without_it():
    # Unoptimized, so that whatever the linker could share between instruction sets exists.
    program = build("unoptimized", "-O0")
    assert passed("qemu-x86_64", "-cpu", "qemu64", program, "--brief") == ["baseline"]
