"""Validation loss under each kind of clipping, with and without bad batches: `make spikes`."""

import argparse
import statistics
from functools import partial

import torch

from bench.convergence import Characters, validation_loss
from gradkeel import BGEAdam

CLIPPING = {
    "none": {},
    "`spike_clip=2`": {"spike_clip": 2.0},
    "`spike_clip=1.1`": {"spike_clip": 1.1},
    "`max_grad_norm=1`": {"max_grad_norm": 1.0},
}


class WithBadBatches(Characters):
    """Every 50th batch is random tokens, and its loss counts 30 times."""

    def model(self):
        self.batches = 0
        return super().model()

    def sample(self, generator):
        batch, self.batches = super().sample(generator), self.batches + 1
        if self.batches % 50:
            return batch
        return torch.randint(self.corpus.vocabulary, batch.shape, generator=generator)

    def loss(self, model, batch):
        is_bad = batch is not self.validation and not self.batches % 50
        return model(batch) * (30 if is_bad else 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)  # Torch's own sums depend on the thread count.

    print(
        "| Validation loss | " + " | ".join(CLIPPING) + " |\n" + "|---" * (1 + len(CLIPPING)) + "|"
    )
    for rate in 3e-3, 1e-2:
        for name, task in {"clean": Characters(), "bad batches": WithBadBatches()}.items():
            losses = (
                statistics.mean(
                    validation_loss(task, partial(BGEAdam, **x), rate, y) for y in seeds
                )
                for x in CLIPPING.values()
            )
            cells = " | ".join(f"{loss:.3f}" for loss in losses)
            print(f"| {name}, lr {rate:g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
