"""The steps and the time that Muon needs to reach tuned AdamW's validation loss: `make muon`."""

import argparse
import functools
import math
import statistics
import sysconfig
import time
from pathlib import Path

import torch
import transformers

from bench.convergence import Characters, DigitClassifier
from bench.quality import Tuning
from gradkeel import BGEAdam

SEEDS = (0, 1, 2)
# The shares of AdamW's steps that Muon is given. The search for the smallest starts at 0.7.
SHARES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.0)


class LongerCharacters(Characters):
    steps = 1000


class Llama:
    """A Llama of 0.9M parameters, on the bytes of the source code of Python's standard library."""

    name = "Llama on source code"
    steps = 600

    def __init__(self):
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = bytearray(b"".join(path.read_bytes() for path in files))
        windows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, 64, 64)
        order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
        self.validation, self.training = windows[order[:512]], windows[order[512:]]

    def model(self):
        sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4}
        config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
        return transformers.LlamaForCausalLM(config)

    def sample(self, generator):
        return self.training[torch.randint(len(self.training), (16,), generator=generator)]

    def loss(self, model, batch):
        return model(batch, labels=batch, use_cache=False).loss


# Each with the rate at which the sweeps start.
TASKS = {
    "characters": (LongerCharacters, 8e-3),
    "llama": (Llama, 1e-3),
    "classifier": (DigitClassifier, 16e-3),
    "distilgpt2": (Tuning, 2e-4),
}


class ClippedAdamW(torch.optim.AdamW):
    def __init__(self, model, lr, beta2=0.999):
        super().__init__(model.parameters(), lr, betas=(0.9, beta2), fused=True)

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


OPTIMIZERS = {
    "AdamW": ClippedAdamW,
    "AdamW, beta2 0.95": functools.partial(ClippedAdamW, beta2=0.95),
    "Muon": functools.partial(BGEAdam.with_muon, max_grad_norm=1.0),
}


def final_loss(task, optimizer_name, rate, steps, seed):
    """Train with a schedule of the run's own length: 5% of warm-up, then a line down to zero."""
    torch.manual_seed(seed)
    model = task.model()
    optimizer = OPTIMIZERS[optimizer_name](model, rate)
    warm_up = math.ceil(steps / 20)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up))
    )
    batches = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        task.loss(model, task.sample(batches)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        loss = task.loss(model, task.validation).item()
    return loss if math.isfinite(loss) else math.inf


@functools.cache
def mean_loss(task, optimizer_name, rate, steps):
    losses = [final_loss(task, optimizer_name, rate, steps, seed) for seed in SEEDS]
    mean, each = statistics.mean(losses), ", ".join(f"{loss:#.4g}" for loss in losses)
    print(f"  {optimizer_name}, {steps} steps, lr {rate:g}: {mean:#.4g} ({each})", flush=True)
    return mean


def best_rate(task, optimizer_name, rate, steps):
    """Double or halve the rate until both of its neighbours are worse."""
    for factor in 2, 1 / 2:
        while mean_loss(task, optimizer_name, rate, steps) > mean_loss(
            task, optimizer_name, factor * rate, steps
        ):
            rate *= factor
    return rate


def share_of_steps(task, first_rate):
    """Return the smallest of SHARES with which Muon reaches AdamW's loss, or None."""
    rate = best_rate(task, "AdamW", first_rate, task.steps)
    goal = min(mean_loss(task, name, rate, task.steps) for name in OPTIMIZERS if name != "Muon")
    rate = best_rate(task, "Muon", 2 * rate, round(0.7 * task.steps))

    def reaches(share):
        return mean_loss(task, "Muon", rate, round(share * task.steps)) <= goal

    if not reaches(0.7):
        return next(filter(reaches, SHARES[SHARES.index(0.7) + 1 :]), None)
    index = SHARES.index(0.7)
    while index > 0 and reaches(SHARES[index - 1]):
        index -= 1
    return SHARES[index]


def seconds_for_a_step(task, batch, rounds):
    """Return the median times of a whole training step with AdamW and with Muon, taking turns."""
    models = {name: task.model() for name in ("AdamW", "Muon")}
    optimizers = {name: OPTIMIZERS[name](model, 1e-4) for name, model in models.items()}
    times = {name: [] for name in models}
    for _ in range(rounds + 1):
        for name, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.zero_grad()
            task.loss(models[name], batch).backward()
            optimizer.step()
            times[name].append(time.perf_counter() - start)
    return [statistics.median(each[1:]) for each in times.values()]


def compare_times(task, share):
    """Print the time to AdamW's loss for several batch sizes, if the share of steps holds there."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.cat([task.sample(generator) for _ in range(16)])
    own_size, rounds = len(pool) // 16, 5 if isinstance(task, Tuning) else 60
    for size in (2**power for power in range(int(math.log2(len(pool))) + 1)):
        adamw, muon = seconds_for_a_step(task, pool[:size], rounds)
        print(
            f"  batch {size}{' (as trained)' * (size == own_size)}: a step takes "
            f"{adamw * 1e3:.3g} ms with AdamW and {muon * 1e3:.3g} ms with Muon, which needs "
            f"{share * muon / adamw:.2f} of AdamW's time",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--share", type=float, help="skip the sweeps, and time this share of steps")
    parser.add_argument("--no-times", action="store_true", help="for a machine that is not idle")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Torch's own sums depend on the thread count.
    transformers.logging.disable_progress_bar()
    for make_task, first_rate in map(TASKS.get, arguments.tasks):
        task = make_task()
        print(task.name, flush=True)
        share = arguments.share or share_of_steps(task, first_rate)
        print(f"  Muon needs {share:.0%} of the steps" if share else "  Muon does not get there")
        if share and not arguments.no_times:
            compare_times(task, share)


if __name__ == "__main__":
    main()
