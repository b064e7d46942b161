"""The peak memory that three steps add to GPT-2's weights and gradients: `python -m bench.memory`.

It is what Linux counts as resident, each in a new process, so the kernels' own is included.
"""

import itertools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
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


def added_megabytes(name, dtype, loads):
    OPTIMIZERS[name](parameters_of([(5000,)], dtype)).step()  # It imports what it needs.
    params = parameters_of(GPT2, dtype)
    if loads:
        source = BGEAdam(params)
        source.step()
        saved = source.state_dict()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, optimizer = peak_bytes(), OPTIMIZERS[name](params)
    if loads:
        optimizer.load_state_dict(saved)
    for _ in range(3):
        optimizer.step()
    return (peak_bytes() - before) / 1e6


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or freed tensors would stay, and be reused.
    print("| Peak MB | " + " | ".join(OPTIMIZERS) + " |\n" + "|---" * (len(OPTIMIZERS) + 1) + "|")
    for dtype, loads in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        cells = []
        for name in OPTIMIZERS:
            if loads and "AdamW" in name:  # It would use the loaded tensors, and copy nothing.
                cells.append("")
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cells.append(f"{pool.submit(added_megabytes, name, dtype, loads).result():,.0f}")
        title = f"`{dtype}`" + (", with loading 32-bit state" if loads else "")
        print(f"| {title} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
