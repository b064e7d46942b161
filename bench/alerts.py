"""How often each set of rules alerts falsely, what it catches, and what it says of sick runs."""

import logging
from collections import Counter

import torch

from bench.training_runs import HELD_OUT, SICK, start
from gradkeel import GradientMonitor
from tests.monitor.faults import FAULTS, HEAVY_TAILED, count_caught, false_alerts, load_runs

RULES = "robust", "classic"
TRIALS = dict(zip(FAULTS, (200, 50, 20, 20), strict=True))
SICK_STEPS = 300


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_healthy_runs():
    print_row("Run", "Tensors", "False alerts", "Critical", *FAULTS)
    print_row(*["---"] * (4 + len(FAULTS)))
    runs, totals = load_runs(), {rules: Counter() for rules in RULES}

    def cells(counts, repeats):
        yield " / ".join(f"{1000 * x['false'] / x['size']:.2f}" for x in counts)
        yield counts[0]["critical"]
        for fault, trials in TRIALS.items():
            yield " / ".join(f"{x[fault] / (trials * repeats):.0%}" for x in counts)

    def print_run(name):
        (names, norms), counts = runs[name], []
        for rules in RULES:
            caught = count_caught(names, norms, TRIALS, rules=rules)
            alerts = false_alerts(names, norms, rules=rules)
            critical = sum(alert.severity == "critical" for alert in alerts)
            counts.append(Counter(caught, false=len(alerts), critical=critical, size=norms.size))
            totals[rules].update(counts[-1])
        print_row(name + (" †" if name in HELD_OUT else ""), len(names), *cells(counts, 1))

    for name in (usual := [name for name in runs if name not in HEAVY_TAILED]):
        print_run(name)
    print_row("**all of the above**", "", *cells([*totals.values()], len(usual)))
    for name in HEAVY_TAILED:
        print_run(name)


def print_sick_runs():
    print_row("Run", "Loss", *RULES)
    print_row(*["---"] * (2 + len(RULES)))
    for name, run in SICK.items():
        model, optimizer, step = start(run)
        monitors = [GradientMonitor(model, optimizer, rules=rules) for rules in RULES]
        losses = [step() for _ in range(SICK_STEPS)]
        print_row(name, f"{losses[0]:.3g} to {losses[-1]:.3g}", *map(describe, monitors))


def describe(monitor):
    counts = Counter(alert.kind for alert in monitor.alerts)
    firsts = {alert.kind: alert.step for alert in reversed(monitor.alerts)}
    return ", ".join(f"{count} {kind} from step {firsts[kind]}" for kind, count in counts.items())


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("gradkeel").setLevel(logging.CRITICAL)
    print_sick_runs()
    print()
    print_healthy_runs()
