"""``gradkeel doctor``: what is installed, and whether the kernels are right on this machine."""

import argparse
import json
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkeel import __version__
from gradkeel._backends import (
    UPDATES,
    available_instruction_sets,
    describe_cuda_build,
    exact_weights,
    has_cuda_kernels,
    instruction_set,
    measure_in_place,
    measure_with_torch,
    thread_count,
    using_instruction_set,
    why_no_kernels_on,
)
from gradkeel._results import spell_nonfinite
from gradkeel._text import dtype_name, text_table
from gradkeel.cli._arguments import Terminal, add_json, check_outputs, text_writer
from gradkeel.optim import BGEAdam

SUMMARY = "show versions and back ends, and check each native kernel against plain PyTorch"

_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 1e-4, torch.float16: 1e-4}
# These sizes cover less than one SIMD vector, a partial last vector, and several threads.
_SIZES = (3, 1001, 70_001)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser, "the findings")


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    """Print the checks. Return 0 if every kernel agrees with plain PyTorch, and 1 otherwise."""
    check_outputs([args.json])
    facts = _facts()
    for name, value in facts.items():
        terminal.say(f"{name:<16} {value}")
    kernels, gpus = _check_kernels(terminal), _check_gpus(terminal)
    is_ok = all(row["ok"] for row in kernels + gpus)
    findings = {"ok": is_ok, "facts": facts, "kernels": kernels, "gpus": gpus}
    terminal.write((args.json, text_writer(lambda: json.dumps(spell_nonfinite(findings)))))
    return int(not is_ok)


def _facts() -> dict[str, str]:
    available = available_instruction_sets()
    return {
        "gradkeel": __version__,
        "torch": torch.__version__,
        "numpy": np.__version__,
        "Python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "back ends": "native (CPU, CUDA if built), torch (other devices)",
        "CUDA kernels": describe_cuda_build(),
        "instruction set": f"{instruction_set()} (available: {', '.join(available)})",
        "threads": f"{thread_count()} (torch has {torch.get_num_threads()})",
    }


def _check_kernels(terminal: Terminal) -> list[dict[str, Any]]:
    checks: dict[str, Callable[[torch.dtype], float]] = {
        "step": lambda dtype: float(np.max([_step_error(dtype, update=x) for x in UPDATES])),
        "clipped step": partial(_step_error, max_grad_norm=1.0, entropy_mode="absolute"),
        "tensor_stats": _stats_error,
        **{f"{x} bits": partial(_step_error, single_pass=True, state_bits=x) for x in (16, 8)},
    }
    table = [["kernels", "dtype", *checks]]
    rows: list[dict[str, Any]] = []
    for name in available_instruction_sets():
        for dtype, tolerance in _TOLERANCES.items():
            with using_instruction_set(name):
                errors = {title: check(dtype) for title, check in checks.items()}
            # With 16-bit or 8-bit state, the result has at most float32's precision.
            verdicts = {
                title: error <= (_TOLERANCES[torch.float32] if "bits" in title else tolerance)
                for title, error in errors.items()
            }
            kind, is_ok = dtype_name(dtype), all(verdicts.values())
            rows.append({"instruction_set": name, "dtype": kind, "ok": is_ok, "errors": errors})
            cells = (f"{'ok' if verdicts[x] else 'WRONG'} {errors[x]:.0e}" for x in checks)
            table.append([name, kind, *cells])
    title = "Largest difference from plain PyTorch (mean difference for 16-bit and 8-bit state):"
    for line in ["", title, *text_table(table, left_aligned=len(table[0]))]:
        terminal.say(line)
    terminal.say(
        "All kernels agree with plain PyTorch."
        if all(row["ok"] for row in rows)
        else "Some kernels give wrong results. Set the environment variable GRADKEEL_ISA to an "
        "instruction set whose rows are all ok, or pass backend='torch' to BGEAdam."
    )
    return rows


def _check_gpus(terminal: Terminal) -> list[dict[str, Any]]:
    """Print which back end each GPU uses. A build without CUDA kernels is slow, not a failure."""
    rows = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        reason = why_no_kernels_on(torch.device("cuda", index))
        verdict = (
            f"uses PyTorch operations instead of the CUDA kernels, because {reason}"
            if reason
            else "the CUDA kernels agree with plain PyTorch"
        )
        terminal.say(f"cuda:{index} ({(name := torch.cuda.get_device_name(index))}): {verdict}.")
        is_ok = reason is None or not has_cuda_kernels()
        rows.append({"name": name, "ok": is_ok, "why_no_kernels": reason})
    return rows


def _random_tensors(dtype: torch.dtype, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, 1, dtype=dtype, generator=generator) for size in _SIZES]


def _step_error(dtype: torch.dtype, **settings: Any) -> float:
    results, is_narrow = [], "state_bits" in settings
    for backend in ("native", "torch"):
        params = _random_tensors(dtype, seed=0)
        settings["backend"] = backend
        optimizer = BGEAdam(params, lr=0.1, **settings)
        for seed in range(1, 4):
            for param, grad in zip(params, _random_tensors(dtype, seed), strict=True):
                param.grad = grad
            optimizer.step()
        weights = torch.cat(params)
        if dtype.itemsize == 2 and not is_narrow:
            residuals = [optimizer.state[param]["residual"] for param in params]
            weights = exact_weights(weights, torch.cat(residuals))
        results.append(weights)
    # A difference in the last bit can change a stochastic rounding, so a few elements differ by a
    # whole step of the narrow format. The mean is not sensitive to those few.
    differences = (results[0] - results[1]).abs().double()
    return float(differences.mean() if is_narrow else differences.max())


def _stats_error(dtype: torch.dtype) -> float:
    tensors = _random_tensors(dtype, seed=0)
    table, _ = measure_in_place(tuple(tensors))
    expected = np.asarray(measure_with_torch(tensors, with_stats=True, stays_on_gpu=False))
    return float(np.max(np.abs(table - expected) / np.maximum(np.abs(expected), 1)))
