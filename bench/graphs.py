"""The graph analyzer beside its peers, against the allocator, and on large graphs."""

import logging
import random
import resource
import statistics
import time
import warnings

import torch
import torchinfo
import transformers
from fvcore.nn import FlopCountAnalysis
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from gradkeel import Graph, analyze_graph, capture_graph
from gradkeel.graph import plan_memory
from tests.graph.models import REFERENCE
from tests.graph.plans import Job


class FirstOutput(nn.Module):
    """fvcore traces the model, and so takes tensors only."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        output = self.model(x)
        return output if isinstance(output, torch.Tensor) else output[0]


def ours(model, x, backward):
    return analyze_graph(capture_graph(model, x, backward=backward)).flops.matmul


def flop_counter(model, x, backward):
    with FlopCounterMode(display=False) as counter:
        output = model(x)
        if backward:
            output.sum().backward()
    model.zero_grad()
    return counter.get_total_flops()


def fvcore(model, x, _):
    counts = FlopCountAnalysis(model, x).by_operator()
    return 2 * sum(count for op, count in counts.items() if "norm" not in op and "pool" not in op)


def summary(model, x, _):
    return 2 * torchinfo.summary(model, input_data=x, verbose=0).total_mult_adds


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def models():
    for name, (make_model, make_input, figures) in REFERENCE.items():
        if figures[0] < 10**9:
            yield name, FirstOutput(make_model()).eval(), make_input(), figures


def counts():
    counters = {
        "gradkeel": ours,
        "FlopCounterMode": flop_counter,
        "fvcore": fvcore,
        "torchinfo": summary,
    }
    header("Count over the true one (time over gradkeel's)", *counters)
    for name, model, x, (_, forward, both) in models():
        for backward, truth in ((False, forward), (True, both)):
            found, seconds = {}, {key: [] for key in list(counters)[: 2 if backward else None]}
            for _ in range(3):
                for key, own in seconds.items():
                    start = time.perf_counter()
                    with torch.set_grad_enabled(backward):
                        found[key] = counters[key](model, x, backward)
                    own.append(time.perf_counter() - start)
            times = {key: statistics.median(own) for key, own in seconds.items()}
            cells = {
                key: f"{found[key] / truth:.4f} ({times[key] / times['gradkeel']:.1f}x)"
                for key in found
            }
            row(name + ", with backward" * backward, *(cells.get(key, "none") for key in counters))


def memory():
    header(
        "Peak over the allocator's (without what is resident)",
        "no_grad",
        "forward",
        "with backward",
    )
    for name, model, x, _ in models():
        cells = []
        for records, backward in ((False, False), (True, False), (True, True)):
            with torch.set_grad_enabled(records):
                found = analyze_graph(
                    capture_graph(model, x, backward=backward, profile=True)
                ).memory
            own = (found.peak - found.resident) / (found.measured_peak - found.resident)
            cells.append(f"{found.peak / found.measured_peak:.3f} ({own:.3f})")
        row(name, *cells)


def llama():
    make_model, make_input, (*_, both) = REFERENCE["Llama 7B"]
    with torch.device("meta"):
        model = make_model().eval()
    start = time.perf_counter()
    assert ours(model, make_input(), backward=True) == both
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"Llama 7B, fake, with backward: {time.perf_counter() - start:.1f} s, {megabytes:.0f} MB")
    tokens, optimizer = make_input().repeat(8, 1), torch.optim.AdamW(model.train().parameters())
    start = time.perf_counter()
    plan = plan_memory(model, tokens, {"labels": tokens}, budget="24GB", optimizer=optimizer)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    changes = ", ".join(change.kind for change in plan.changes)
    print(
        f"Its plan for 24 GB ({changes}): {time.perf_counter() - start:.1f} s, {megabytes:.0f} MB"
    )


def plans():
    """Follow the plans for two budgets each, on one device."""
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 8}
    tokens, images = (
        (torch.randint(32000, (4, 256)),) * 2,
        (torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))),
    )
    jobs = {
        "GPT-2": (REFERENCE["GPT-2"][0], tokens),
        "Llama of 58M": (
            lambda: transformers.LlamaForCausalLM(
                transformers.LlamaConfig(num_attention_heads=8, **sizes)
            ),
            tokens,
        ),
        "ResNet-50": (REFERENCE["ResNet-50"][0], images),
    }
    header("Model", "peak", "budget", "changes", "planned", "measured")
    for name, (make_model, batch) in jobs.items():
        for share in 0.7, 0.4:
            job = Job(make_model, 1)
            job.batch = batch
            plan = job.plan(share * job.plan("1TB").peak, max_ranks=1)
            changes = ", ".join(f"`{change.kind}`" for change in plan.changes)
            peaks = plan.peak, plan.budget, plan.planned_peak, job.measured_peak(plan)
            cells = [f"{size / 1e6:,.0f} MB" for size in peaks]
            row(name, *cells[:2], changes, *cells[2:])


def scale():
    header("Nodes", "building", "analysis")
    for count in (10_000, 100_000, 300_000):
        draw, ops = random.Random(0), ("add", "matmul", "relu", "sum")
        nodes = [
            (
                x,
                draw.choice(ops),
                draw.sample(range(max(x - 50, 0), x), min(x, 2)),
                (8, draw.randrange(999)),
            )
            for x in range(count)
        ]
        start, graph, built = time.perf_counter(), Graph(nodes), time.perf_counter()
        analyze_graph(graph)
        row(f"{count:,}", f"{built - start:.1f} s", f"{time.perf_counter() - built:.1f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    llama()  # First, while the process's peak is its own.
    counts()
    memory()
    plans()
    scale()
