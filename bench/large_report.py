"""Write a synthetic log of 1,000 layers and 100,000 steps (4.8 GB), and time its report."""

import argparse
import time
from pathlib import Path

import numpy as np

from gradkeel import Alert
from gradkeel.cli import main
from gradkeel.monitor._results import FIELDS
from gradkeel.monitor.log.writer import LogWriter

LAYERS, STEPS = 1000, 100_000
# Single steps of single layers, which the page must not lose.
SPIKES = {12_345: 17, 54_321: 503, 99_001: 998}


def write_log(folder):
    names = tuple(f"model.layers.{i // 8}.block.part_{i % 8}.weight" for i in range(LAYERS))
    generator, writer = np.random.default_rng(0), LogWriter(folder, names)
    levels = generator.lognormal(-3, 1, LAYERS)
    values = generator.random((len(FIELDS), LAYERS), np.float32)
    values[FIELDS.index("health")] = 0
    for step in range(STEPS):
        typical = levels * (1 + 3 / (1 + step / 5000))
        values[:3] = typical * generator.lognormal(0, 0.1, LAYERS), typical / 50, typical * 5
        alerts = []
        if (layer := SPIKES.get(step)) is not None:
            values[0, layer] *= 100
            norm, _, limit = values[:3, layer].tolist()
            name = names[layer]
            alerts = [Alert("exploding", name, step, norm, limit, (name,), "a planted spike")]
        writer.append(step, time.time(), values, alerts)
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the log")
    folder = parser.parse_args().folder
    write_log(folder)
    start = time.perf_counter()
    main(["report", str(folder)])
    size = (folder / "report.html").stat().st_size
    print(f"{time.perf_counter() - start:.0f} s for a page of {size / 1e6:.0f} MB")
