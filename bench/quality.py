"""Validation loss with a single pass and narrow state, beside the default's: `make quality`."""

import argparse
import math
import statistics
from functools import partial

import torch
import transformers

from bench.convergence import Characters, DigitAutoencoder, DigitClassifier, validation_loss
from gradkeel import BGEAdam
from gradkeel.cli._text import python_documentation

OPTIONS = {
    "single pass": {"single_pass": True},
    "16 bits": {"state_bits": 16},
    "8 bits": {"state_bits": 8},
    "both, 16 bits": {"single_pass": True, "state_bits": 16},
    "both, 8 bits": {"single_pass": True, "state_bits": 8},
}


class Tuning:
    """The task of examples/finetune_distilgpt2.py, in a plain loop at a constant rate."""

    name = "distilgpt2"
    steps = 40

    def __init__(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        tokens = torch.tensor(tokenizer(python_documentation().content, verbose=False).input_ids)
        windows = tokens.unfold(0, 64, 64)
        self.training, self.validation = windows[:-32], windows[-32:]

    def model(self):
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def sample(self, generator):
        return self.training[torch.randint(len(self.training), (2,), generator=generator)]

    def loss(self, model, batch):
        return model(batch, labels=batch).loss


TASKS = {
    "characters": (Characters, 3e-3),
    "classifier": (DigitClassifier, 3e-3),
    "autoencoder": (DigitAutoencoder, 3e-3),
    "distilgpt2": (Tuning, 1e-4),
}


class InBFloat16:
    """Keeps the weights and gradients in bfloat16, and gives the model float32 copies.

    So the options are compared on the rounding that they change, at float32's speed on any CPU.
    """

    def __init__(self, params, **settings):
        self.params = list(params)
        self.weights = [param.detach().bfloat16() for param in self.params]
        self.optimizer = BGEAdam(self.weights, **settings)
        self.share_weights()

    def share_weights(self):
        for param, weight in zip(self.params, self.weights, strict=True):
            param.detach().copy_(weight)

    def zero_grad(self):
        for param in self.params:
            param.grad = None

    def step(self):
        for param, weight in zip(self.params, self.weights, strict=True):
            weight.grad = param.grad.bfloat16()
        self.optimizer.step()
        self.share_weights()


WEIGHTS = {"float32": BGEAdam, "bfloat16": InBFloat16}


def describe(losses, defaults):
    """Return the change in the mean loss, with the standard error of the seeds' changes."""
    changes = [(a - b) / statistics.mean(defaults) for a, b in zip(losses, defaults, strict=True)]
    error = statistics.stdev(changes) / math.sqrt(len(changes))
    return f"{statistics.mean(changes):+.2%} ± {100 * error:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Torch's own sums depend on the thread count.
    transformers.logging.disable_progress_bar()

    print("| Task | Weights | Default | " + " | ".join(OPTIONS) + " |")
    print("|---" * (3 + len(OPTIONS)) + "|")
    for make_task, rate in map(TASKS.get, arguments.tasks):
        task = make_task()
        for weights in arguments.weights:
            defaults, *others = (
                [
                    validation_loss(task, partial(WEIGHTS[weights], **options), rate, seed)
                    for seed in range(arguments.seeds)
                ]
                for options in ({}, *OPTIONS.values())
            )
            cells = " | ".join(describe(losses, defaults) for losses in others)
            mean = statistics.mean(defaults)
            print(f"| {task.name} | {weights} | {mean:#.4g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
