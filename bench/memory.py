"""The peak memory of steps on GPT-2's shapes, and of training GPT-2: `python -m bench.memory`.

It is what Linux counts as resident, each in a new process, so the kernels' own is included.
"""

import contextlib
import itertools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.optim import AdamW

from bench.shapes import GPT2, parameters_of
from gradkeel import BGEAdam

OPTIMIZERS = {
    "BGEAdam": BGEAdam,
    "with clipping": partial(BGEAdam, max_grad_norm=1.0),
    "16 bits": partial(BGEAdam, single_pass=True, state_bits=16),
    "8 bits": partial(BGEAdam, single_pass=True, state_bits=8),
    "fused AdamW": partial(AdamW, fused=True),
    "foreach AdamW": partial(AdamW, foreach=True),
    "default AdamW": AdamW,
}


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def added_megabytes(name, dtype, loads):
    OPTIMIZERS[name](parameters_of([(5000,)], dtype)).step()  # It imports what it needs.
    params = parameters_of(GPT2, dtype)
    if loads:
        source = BGEAdam(params)
        source.step()
        saved = source.state_dict()
    before, optimizer = reset_peak(), OPTIMIZERS[name](params)
    if loads:
        optimizer.load_state_dict(saved)
    for _ in range(3):
        optimizer.step()
    return (peak_bytes() - before) / 1e6


def bytes_per_parameter(name, in_backward, dtype, is_tied):
    """Return the peak of whole training steps, on so few tokens that activations do not count."""

    def train(**config):
        config = transformers.GPT2Config(**config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        optimizer, tokens = OPTIMIZERS[name](model.parameters()), torch.arange(4)[None]
        for _ in range(3):
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.num_parameters()

    transformers.logging.set_verbosity_error()
    train(n_layer=1, n_embd=24)  # It imports what it needs.
    before = reset_peak()
    parameters = train(tie_word_embeddings=is_tied)
    return (peak_bytes() - before) / parameters


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_training_table():
    columns = {"fused AdamW": ("fused AdamW", False)}
    for name in "BGEAdam", "16 bits", "8 bits":
        columns |= {name: (name, False), f"{name}, in backward": (name, True)}
    print("| Peak bytes for each parameter | " + " | ".join(columns) + " |")
    print("|---" * (len(columns) + 1) + "|")
    for dtype, is_tied in (torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False):
        peaks = (in_new_process(bytes_per_parameter, *x, dtype, is_tied) for x in columns.values())
        title = f"`{dtype}`" + ("" if is_tied else ", untied head")
        print(f"| {title} | " + " | ".join(f"{peak:.2f}" for peak in peaks) + " |", flush=True)


def print_step_table():
    print("| Peak MB | " + " | ".join(OPTIMIZERS) + " |\n" + "|---" * (len(OPTIMIZERS) + 1) + "|")
    for dtype, loads in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        cells = []
        for name in OPTIMIZERS:
            if loads and "AdamW" in name:  # It would use the loaded tensors, and copy nothing.
                cells.append("")
                continue
            cells.append(f"{in_new_process(added_megabytes, name, dtype, loads):,.0f}")
        title = f"`{dtype}`" + (", with loading 32-bit state" if loads else "")
        print(f"| {title} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or freed tensors would stay, and be reused.
    print_training_table()
    print()
    print_step_table()
