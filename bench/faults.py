"""Faults planted in real training loops, and healthy loops beside them: `make faults`."""

import argparse
import itertools
import logging
import math
import statistics
import warnings
from collections import Counter

import torch
from torch import nn

from bench import training_runs
from bench.alerts import print_row
from bench.loops import Loop
from gradkeel import GradientMonitor

NEW_KINDS = {"uncleared", "stalled", "large_update", "loss", "activation", "replicas"}


class Fault(Loop):
    """It is named if an alert of this kind, from ``start`` on, has only layers in ``place``."""

    kinds, place, start, steps = (), "", 0, 250

    def names_it(self, alert):
        is_there = alert.layer.startswith(self.place)
        if alert.kind != "activation":  # Later blocks grow with the one that is blamed.
            is_there = all(layer.startswith(self.place) for layer in alert.layers)
        return alert.kind in self.kinds and alert.step >= self.start and is_there


class NeverCleared(Fault):
    """`zero_grad` is never called"""

    kinds = ("uncleared",)

    def clear(self):
        pass


class HeadNotCleared(Fault):
    """`zero_grad` misses the head, from step 110"""

    kinds, place, start = ("uncleared",), "head", 110

    def clear(self):
        for part in (self.model.stem, self.model.blocks) if self.step >= 110 else [self.model]:
            part.zero_grad()


class ClearedTooSoon(Fault):
    """`zero_grad` between backward and step"""

    kinds = ("no_flow",)

    def update(self):
        self.optimizer.zero_grad()
        self.optimizer.step()

    def names_it(self, alert):
        return super().names_it(alert) and "zero_grad" in alert.message


class NeverStepped(Fault):
    """`step` is never called"""

    kinds = ("stalled",)

    def update(self):
        pass


class IdleScheduler(Fault):
    """The scheduler is never stepped"""

    kinds = ("stalled",)

    def schedule(self, step):
        return min(step / 500, 1)

    def end_step(self):
        pass


class WarmUpByEpoch(Fault):
    """A warm-up is stepped once in 40 steps"""

    kinds = ("stalled",)

    def schedule(self, step):
        return min((step + 1) / 500, 1)

    def end_step(self):
        if self.step % 40 == 39:
            self.scheduler.step()


class RepeatedDecay(Fault):
    """A rate is multiplied by 0.8 at each step"""

    kinds = ("stalled",)

    def schedule(self, step):
        return 0.8**step


class ShortSchedule(Fault):
    """A decay reaches 0 at step 100"""

    kinds, start = ("stalled",), 100

    def schedule(self, step):
        return max(1 - step / 100, 0)


class RoundedAway(Fault):
    """bfloat16 weights at 1/200 of the rate"""

    kinds, optimizers, steps = ("stalled",), ("AdamW", "SGD"), 80  # BGEAdam loses no update.

    def adapt(self, model):
        return model.bfloat16()

    def groups(self):
        return [{"params": super().groups(), "lr": self.rate / 200}]

    def names_it(self, alert):
        return super().names_it(alert) and "round" in alert.message


class HotGroup(Fault):
    """One block has 300 times the rate"""

    kinds, place = ("large_update",), "blocks.1."

    def groups(self):
        hot = list(self.model.blocks[1].parameters())
        others = [x for x in self.model.parameters() if not any(x is y for y in hot)]
        return [{"params": others}, {"params": hot, "lr": 300 * self.rate}]


class RateJump(Fault):
    """The rate jumps 300 times at step 150"""

    kinds, start = ("large_update",), 150

    def schedule(self, step):
        return 300 if step >= 150 else 1


class BadBatch(Fault):
    """One batch has random labels"""

    kinds, start = ("loss",), 200

    def loss(self, inputs, labels):
        if self.step == self.start:
            labels = torch.randint_like(labels, self.model.head[-1].out_features)
        return super().loss(inputs, labels)


class ShuffledLabels(Fault):
    """Labels are shuffled from step 200"""

    kinds, start, steps = ("loss",), 200, 300

    def loss(self, inputs, labels):
        is_shuffled = self.step >= self.start
        return super().loss(inputs, labels[torch.randperm(len(labels))] if is_shuffled else labels)

    def names_it(self, alert):
        return super().names_it(alert) and alert.since is not None


class IgnoredLabels(Fault):
    """All labels of a batch are -100: a NaN loss"""

    kinds, start, steps = ("loss",), 60, 80

    def loss(self, inputs, labels):
        return super().loss(inputs, labels * 0 - 100 if self.step == self.start else labels)


class RuinedWeight(Fault):
    """A NaN is written to one weight"""

    kinds, place, start, steps = ("nonfinite",), "head", 60, 80

    def end_step(self):
        if self.step == self.start - 1:
            self.model.head[-1].weight.data[3, 5] = math.nan

    def names_it(self, alert):
        return super().names_it(alert) and "weights" in alert.message


class Detached(Fault):
    """The stem's output is detached"""

    kinds, place, steps = ("no_flow",), "stem", 30

    def adapt(self, model):
        model.stem.register_forward_hook(lambda module, args, output: output.detach())
        return model


class ForgottenHead(Fault):
    """The optimizer lacks the head"""

    kinds, place, steps = ("not_optimized",), "head", 30

    def groups(self):
        return [*self.model.stem.parameters(), *self.model.blocks.parameters()]


class SlowDivergence(Fault):
    """It also has a lead: how long before the loss had lost a quarter of its progress."""

    start, steps = 100, 700

    def lead(self, alert):
        losses = [x if math.isfinite(x) else math.inf for x in self.losses]
        levels = [statistics.median(losses[end - 21 : end]) for end in range(21, len(losses))]
        bests = itertools.accumulate(levels, min)
        rises = (4 * (x - best) > losses[0] - best for x, best in zip(levels, bests, strict=True))
        # The median of 21 steps shows a rise 10 steps late.
        return next((step + 10 - alert.step for step, has in enumerate(rises) if has), None)


class GrowingBlock(SlowDivergence):
    """One block's last weight grows 2% a step"""

    kinds, place = ("activation",), "blocks.1"

    def end_step(self):
        if self.step >= self.start:
            [*self.model.blocks[1].parameters()][-2].data *= 1.02


class GrowingLogits(SlowDivergence):
    """One block's queries and keys grow 1% a step"""

    kinds, place, architectures = ("activation",), "blocks.1", ("transformer",)

    def end_step(self):
        if self.step >= self.start:
            self.model.blocks[1][0].branch[1].qk.weight.data *= 1.01


class GrowingRate(SlowDivergence):
    """The rate grows 2% a step"""

    kinds = "large_update", "activation", "exploding", "loss"

    def schedule(self, step):
        return 1.02 ** max(step - self.start, 0)


class Plain(Loop):
    """Constant rate"""


class WarmUpAndDecay(Loop):
    """Warm-up from 0, cosine decay to 0"""

    def schedule(self, step):
        return min(step / 150, (1 + math.cos(math.pi * step / (self.steps - 1))) / 2)


class StepDecay(Loop):
    """Three decays by 10"""

    def schedule(self, step):
        return 0.1 ** (step // 150)


class PerLayerRates(Loop):
    """Layer-wise decay, by 10 from the head down"""

    def groups(self):
        parts = self.model.stem, *self.model.blocks, self.model.head
        factors = 0.0003, 0.003, 0.03, 0.3, 3
        pairs = zip(parts, factors, strict=True)
        return [{"params": part.parameters(), "lr": x * self.rate} for part, x in pairs]


class Accumulation(Loop):
    """Three micro-batches, zeroed in place"""

    steps = 300

    def clear(self):
        self.optimizer.zero_grad(set_to_none=False)

    def backward(self):
        for _ in range(3):
            super().backward(share=1 / 3)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class LoRA(Loop):
    """LoRA, and a head that starts at zero"""

    architectures = "MLP", "transformer"

    def adapt(self, model):
        model.requires_grad_(False).head.requires_grad_(True)
        nn.init.zeros_(model.head[-1].weight)
        for module in list(model.blocks.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.Linear):
                    setattr(module, name, LowRank(child))
        return model


class InBFloat16(Loop):
    """bfloat16 weights, with a decay to 0"""

    optimizers, steps = ("AdamW", "BGEAdam"), 300

    def adapt(self, model):
        return model.bfloat16()

    def schedule(self, step):
        return min(step / 50, 1 - step / self.steps)


def variants(kind, seed):
    pairs = itertools.product(kind.architectures, kind.optimizers)
    return ((pair, kind(*pair, seed)) for pair in pairs)


def subclasses(kind):
    return [y for x in kind.__subclasses__() for y in (subclasses(x) or [x])]


def describe(values):
    if not values:
        return ""
    spread = f" ({min(values)} to {max(values)})" if min(values) < max(values) else ""
    return f"{statistics.median(values):.0f}{spread}"


def print_faults(seed):
    print_row("Fault", "Kind", "Named", "Delay in steps", "Lead over the loss", "Missed")
    print_row(*["---"] * 6)
    named = runs = 0
    for fault in subclasses(Fault):
        delays, leads, missed = [], [], []
        for pair, loop in variants(fault, seed):
            if not (alert := next(filter(loop.names_it, loop.run()), None)):
                missed.append("/".join(pair))
                continue
            delays.append(alert.step - fault.start)
            if isinstance(loop, SlowDivergence) and (lead := loop.lead(alert)) is not None:
                leads.append(lead)
        named, runs = named + len(delays), runs + len(delays) + len(missed)
        share = f"{len(delays)} of {len(delays) + len(missed)}"
        kinds = " or ".join(fault.kinds)
        print_row(fault.__doc__, kinds, share, describe(delays), describe(leads), ", ".join(missed))
    print_row("**all**", "", f"{named / runs:.0%} of {runs}", "", "", "")


def run_recorded(run, seed):
    """Train a run of `make alerts`, with all that the monitor can watch."""
    model, optimizer, step = training_runs.start(run, seed)
    with GradientMonitor(model, optimizer, activations=True) as monitor:
        for _ in range(training_runs.STEPS):
            step(monitor)
    return monitor.alerts


def print_healthy(seed):
    def print_counts(title, runs):
        alerts = [alert for own, _ in runs for alert in own]
        new = Counter(alert.kind for alert in alerts if alert.kind in NEW_KINDS)
        worst = max(sum(x.severity == "critical" for x in own) / steps for own, steps in runs)
        told = ", ".join(f"{count} {kind}" for kind, count in new.items()) or 0
        print_row(title, len(runs), told, len(alerts) - new.total(), f"{1000 * worst:.1f}")

    print_row("Healthy loop", "Runs", "Alerts beyond gradients", "Others", "Most critical in 1,000")
    print_row(*["---"] * 5)
    for kind in Loop.__subclasses__():
        if kind is not Fault:
            print_counts(kind.__doc__, [(x.run(), x.steps) for _, x in variants(kind, seed)])
    for name, run in (training_runs.HEALTHY | training_runs.HELD_OUT).items():
        print_counts(name, [(run_recorded(run, seed), training_runs.STEPS)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("faults", "healthy"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gradkeel").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")  # Torch and BGEAdam warn of some of these faults too.
    if arguments.only != "healthy":
        print_faults(arguments.seed)
        print()
    if arguments.only != "faults":
        print_healthy(arguments.seed)
