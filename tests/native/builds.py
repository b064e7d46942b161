"""Building the C++ tests."""

import fcntl
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, run


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def build(name, targets, flags, *options):
    """Build in a folder that is shared between tests and kept, so that only changes compile."""
    folder = ROOT / "build/tests" / name
    folder.mkdir(parents=True, exist_ok=True)
    configure = ["-G", "Ninja", "-DGRADKEEL_NATIVE_TESTS=ON", f"-DCMAKE_CXX_FLAGS={flags} -Werror"]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Nearly half of the time would go into the same headers, without a unity build.
        run("cmake", "-S", ROOT, "-B", folder, "-DCMAKE_UNITY_BUILD=ON", *configure, *options)
        run("cmake", "--build", folder, "--parallel", "2", "--target", *targets)
    return folder / "tests"


def build_sanitized(sanitizers, targets, folder):
    """Build with these sanitizers, or skip the test if they do not work in ``folder``."""
    flags = f"-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all -DGK_ONE_LOOP"
    probe = f"${{CXX:-c++}} {flags} -xc++ - -o probe && ./probe"
    if subprocess.run(probe, shell=True, cwd=folder, input=b"int main() {}").returncode:
        pytest.skip(f"-fsanitize={sanitizers} does not work on this system")
    return build(sanitizers.replace(",", "-"), targets, flags)
