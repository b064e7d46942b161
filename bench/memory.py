"""The peak memory that three steps add to GPT-2's weights and gradients: `python -m bench.memory`.

It is what Linux counts as resident, each in a new process, so the kernels' own is included.
"""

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
    "fused AdamW": partial(AdamW, fused=True),
    "foreach AdamW": partial(AdamW, foreach=True),
    "default AdamW": AdamW,
}


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def added_megabytes(name, dtype):
    OPTIMIZERS[name](parameters_of([(100,)], dtype)).step()  # It imports what it needs.
    params = parameters_of(GPT2, dtype)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, optimizer = peak_bytes(), OPTIMIZERS[name](params)
    for _ in range(3):
        optimizer.step()
    return (peak_bytes() - before) / 1e6


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or freed tensors would stay, and be reused.
    print("| Peak MB | " + " | ".join(OPTIMIZERS) + " |\n" + "|---" * (len(OPTIMIZERS) + 1) + "|")
    for dtype in (torch.float32, torch.bfloat16):
        cells = []
        for name in OPTIMIZERS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cells.append(f"{pool.submit(added_megabytes, name, dtype).result():,.0f}")
        print(f"| `{dtype}` | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
