"""Write a synthetic log, which takes 72 bytes for each layer and step, and time its report."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

from gradkeel import Alert
from gradkeel.cli import main
from gradkeel.monitor._results import FIELDS
from gradkeel.monitor.log.writer import LogWriter

# Single steps of single layers, as shares of the run and the model, which the page must not lose.
SPIKES = {0.12345: 0.017, 0.54321: 0.503, 0.99001: 0.998}


def write_log(folder, layers, steps):
    names = tuple(f"model.layers.{i // 8}.block.part_{i % 8}.weight" for i in range(layers))
    spikes = {int(when * steps): int(where * layers) for when, where in SPIKES.items()}
    generator, writer = np.random.default_rng(0), LogWriter(folder, names)
    levels = generator.lognormal(-3, 1, layers)
    for step in range(steps):
        # Every field is noise, which is the hardest to pack.
        values = generator.random((len(FIELDS), layers), np.float32)
        values[FIELDS.index("health")] = 0
        typical = levels * (1 + 3 / (1 + 20 * step / steps))
        values[:3] = typical * generator.lognormal(0, 0.1, layers), typical / 50, typical * 5
        alerts = []
        if (layer := spikes.get(step)) is not None:
            values[0, layer] *= 100
            values[FIELDS.index("health"), layer] = 2
            norm, _, limit = values[:3, layer].tolist()
            name = names[layer]
            alerts = [Alert("exploding", name, step, norm, limit, (name,), "a planted spike")]
        scalars = {"loss": 10 * typical[0], "global_norm": float(np.linalg.norm(values[0]))}
        writer.append(step, time.time(), values, scalars, alerts)
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the log")
    parser.add_argument("--layers", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    write_log(args.folder, args.layers, args.steps)
    for copies, page in (1, "report.html"), (2, "comparison.html"):
        start = time.process_time()
        main(["report", *[str(args.folder)] * copies])
        seconds, size = time.process_time() - start, (args.folder / page).stat().st_size
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"{page}: {size / 1e6:.1f} MB, {seconds:.0f} s of CPU, {memory / 1e6:.0f} MB at most")
