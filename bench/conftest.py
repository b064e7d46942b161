"""Interleaved timing, and the table of ratios at the end."""

import ctypes
import os
import random
import statistics
import subprocess
import time
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch

from gradkeel._backends import cpu

ROOT = Path(__file__).parents[1]
THREADS = 2
RESULTS = pytest.StashKey[dict]()


@pytest.fixture(autouse=True)
def _threads():
    torch.set_num_threads(THREADS)


@pytest.fixture
def race(benchmark, request):
    """Time ``ours`` against peers. Every round runs each once, the peers in a new order."""

    def run(table, case, ours, peers, rounds):
        seconds = defaultdict(list)
        shuffler = random.Random(0)

        def time_peers():
            for name in shuffler.sample(list(peers), len(peers)):
                start = time.perf_counter()
                peers[name]()
                seconds[name].append(time.perf_counter() - start)

        for contender in (ours, *peers.values()):
            contender()  # The first call allocates state.
        benchmark.group = table
        benchmark.pedantic(ours, setup=time_peers, rounds=rounds)
        medians = {name: statistics.median(seconds[name]) for name in peers}
        benchmark.extra_info["peer_medians"] = medians
        tables = request.config.stash.setdefault(RESULTS, defaultdict(dict))
        tables[table][case] = benchmark.stats["median"], medians

    return run


@pytest.fixture(scope="session")
def traffic(tmp_path_factory):
    """Return a maker of loops that move an optimizer's memory and compute nothing."""
    library = tmp_path_factory.mktemp("traffic") / "traffic.so"
    flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", f"-I{ROOT / 'csrc'}"]
    sources = [ROOT / "bench/traffic.cpp", ROOT / "csrc/cpu/threads.cpp"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library], check=True)
    loop = ctypes.CDLL(library).traffic
    pointer, number = ctypes.c_void_p, ctypes.c_int
    loop.argtypes = pointer, pointer, ctypes.c_int64, number, number, ctypes.c_bool, ctypes.c_bool

    def make(params, read_first=False, state_bits=32):
        dtype = {32: torch.float32, 16: torch.bfloat16, 8: torch.uint8}[state_bits]
        moments = [[torch.zeros_like(p, dtype=dtype) for _ in range(2)] for p in params]
        tensors = [t for p, own in zip(params, moments, strict=True) for t in (p, p.grad, *own)]
        pointers = (pointer * len(tensors))(*(t.data_ptr() for t in tensors))
        sizes = (ctypes.c_int64 * len(params))(*(p.numel() for p in params))

        def run(prefetches):
            widths = tensors[0].itemsize, dtype.itemsize
            loop(pointers, sizes, len(params), *widths, read_first, prefetches)

        loops = [partial(run, prefetches) for prefetches in (False, True)]
        times = [[timeit.timeit(each, number=1) for each in loops] for _ in range(7)]
        without, with_prefetching = map(statistics.median, zip(*times, strict=True))
        return loops[with_prefetching < without]

    return make


def pytest_terminal_summary(terminalreporter, config):
    write = terminalreporter.write_line
    write(f"torch {torch.__version__}, {cpu.instruction_set()}, {THREADS} threads")
    for table, cases in config.stash.get(RESULTS, {}).items():
        write(f"\n| {table} | " + " | ".join(cases) + " |")
        write("|---" * (1 + len(cases)) + "|")
        times = (f"{ours * 1000:.3g} ms" for ours, _ in cases.values())
        write("| median time | " + " | ".join(times) + " |")
        for peer in dict.fromkeys(peer for _, peers in cases.values() for peer in peers):
            ratios = (f"{x[peer] / ours:.2f}x" if peer in x else "" for ours, x in cases.values())
            write(f"| speed over {peer} | " + " | ".join(ratios) + " |")
