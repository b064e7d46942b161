#!/usr/bin/env python3
"""Build gradkeel, then test, sanitize and time it on this machine's GPU. Prints one table.

It needs no network, and installs nothing into the environment. It needs torch with CUDA, and nvcc,
compute-sanitizer, cmake and ninja on the PATH. If Python packages are missing, it lists them and
stops.

Each stage writes one log, eight in all: to --logs, or else to $OUT, or else to build/gpu.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
PACKAGES = (
    *("numpy", "rich", "chardet", "msgspec", "graphviz"),  # gradkeel and its commands import these.
    *("scikit_build_core", "pybind11", "pytest", "pytest_benchmark", "hypothesis"),
)
# The stages run in turn, and these add up to less than 8 minutes.
SECONDS = {"build": 120, "doctor": 20, "tests": 120, "sanitizers": 110, "benchmark": 90}

SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck", "initcheck"
# Together they launch every kernel, which tests/emulator checks.
SANITIZED_TESTS = (
    "(every_type and native and centered) or (any_layout and native) or more_tensors"
    " or types_layouts or nonfinite_values or (round_as_on_the_cpu and native and single_pass)"
    " or (muon_follows and native) or (updates_and_the_loss and native)"
    " or (spikes_and_a_lasting and native) or (beside_adam and native)"
)
# Speed over the peer on an H100, for the two large models.
TARGETS = {"float32 step": 0.9, "clipped step": 1.2, "float32 single pass, 32 bits": 1.0}
TARGET_CASES = "GPT-2 124M", "1B transformer"


class Row(NamedTuple):
    check: str
    verdict: str
    detail: str


class Runner:
    def __init__(self, site: Path, logs: Path) -> None:
        self.site, self.logs = site, logs

    def run(self, name: str, seconds: int, *command: str | Path, **variables: str) -> Row:
        """Run a command on the fresh build, and keep its output in a log."""
        paths = filter(None, [str(self.site), os.environ.get("PYTHONPATH")])
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables
        log, start = self.logs / f"{name}.log", time.monotonic()
        with log.open("w") as output:
            process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=output, stderr=output, start_new_session=True
            )
            try:
                verdict = "FAILED" if process.wait(seconds) else "ok"
            except subprocess.TimeoutExpired:
                verdict = "TIMED OUT"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        last_line = ["", *log.read_text(errors="replace").strip().splitlines()][-1].strip("= ")
        return Row(name, verdict, f"{time.monotonic() - start:.0f} s; {last_line[:70]}")

    def build(self) -> Row:
        offline = "--no-index", "--no-deps", "--no-build-isolation", "--root-user-action=ignore"
        pip = sys.executable, "-m", "pip", "install", "--verbose", *offline
        return self.run(
            "build", SECONDS["build"], *pip, "--target", self.site, ROOT, GRADKEEL_CUDA="ON"
        )

    def doctor(self) -> Row:
        script = f"""
import sys, gradkeel.cli
if not gradkeel.__file__.startswith({str(self.site)!r}):
    sys.exit("an editable install of gradkeel hides this build: uninstall it")
sys.exit(gradkeel.cli.main(["doctor"]))"""
        return self.run("doctor", SECONDS["doctor"], sys.executable, "-c", script)

    def test(self) -> Row:
        return self.run("tests", SECONDS["tests"], *PYTEST, "--tb=short", "tests/gpu")

    def sanitize(self, tool: str) -> Row:
        if not shutil.which("compute-sanitizer"):
            return Row(tool, "NOT RUN", "compute-sanitizer is not on the PATH")
        # initcheck has to see torch's kernels write.
        only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=gradkeel"]
        sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *only_ours
        tests = *PYTEST, "tests/gpu", "-k", SANITIZED_TESTS
        # In torch's cache, an access out of bounds would land in a neighbour.
        return self.run(
            tool, SECONDS["sanitizers"], *sanitizer, *tests, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
        )

    def benchmark(self) -> list[Row]:
        results = self.site / "benchmark.json"
        options = "--benchmark-quiet", f"--benchmark-json={results}", "bench/test_gpu_speed.py"
        row = self.run("benchmark", SECONDS["benchmark"], *PYTEST, *options)
        timings = json.loads((results.read_text() if results.exists() else "") or "{}")
        # The timings end this stage's log, since a ninth file may be more than $OUT takes.
        with (self.logs / "benchmark.log").open("a") as log:
            print(f"\n{json.dumps(timings)}", file=log)
        return [row, *map(speed_row, timings.get("benchmarks", []))]


def speed_row(timing: dict) -> Row:
    table, case, seconds = timing["group"], timing["params"]["name"], timing["stats"]["median"]
    ((peer, peer_seconds),) = timing["extra_info"]["peer_medians"].items()
    ratio = peer_seconds / seconds
    verdict, detail = "timed", f"{ratio:.2f}x {peer}; {seconds * 1000:.3g} ms"
    for ending, target in TARGETS.items():
        if table.endswith(ending) and case in TARGET_CASES:
            verdict, detail = "met" if ratio >= target else "missed", f"{detail}; target {target}x"
    return Row(f"{table.removeprefix('GPU, ')}: {case}", verdict, detail)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default_logs = os.environ.get("OUT") or ROOT / "build/gpu"
    parser.add_argument("--logs", type=Path, default=default_logs, help="a folder for logs")
    logs = parser.parse_args().logs.resolve()

    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so there is nothing to check.")
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        sys.exit(f"Install the missing packages first: pip install {' '.join(missing)}")
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        runner = Runner(Path(site), logs)
        rows = [runner.build()]
        if rows[0].verdict == "ok":
            rows += runner.doctor(), runner.test()
            with ThreadPoolExecutor(len(SANITIZER_TOOLS)) as pool:
                rows += pool.map(runner.sanitize, SANITIZER_TOOLS)
            rows += runner.benchmark()

    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}; logs are in {logs}\n")
    for row in [("Check", "Verdict", "Detail"), ("---",) * 3, *rows]:
        print("| {:<38} | {:<9} | {} |".format(*row))
    # A missed target is a finding, not a fault.
    return int(any(row.verdict.isupper() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
