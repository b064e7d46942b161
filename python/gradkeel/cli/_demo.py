"""``gradkeel demo``: the same training run with BGEAdam and with fused AdamW."""

import argparse
import copy
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.progress import Progress, TextColumn
from rich.table import Column, Table
from torch import Tensor, nn

from gradkeel.cli._arguments import Terminal, add_json, whole_number
from gradkeel.cli._char_model import MIN_CHARACTERS, CharTransformer, Corpus
from gradkeel.cli._text import MAX_BYTES, UnusableText, python_documentation, read_text
from gradkeel.optim import BGEAdam

SUMMARY = "train a small character transformer with BGEAdam and with fused AdamW"

_WIDTH = 128
_DEPTH = 3
_BATCH_SIZE = 16
_LEARNING_RATE = 3e-3


@dataclass
class _Run:
    name: str
    model: nn.Module
    optimizer: torch.optim.Optimizer
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)

    def train_on(self, batch: Tensor) -> None:
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        start = time.perf_counter()
        self.optimizer.step()
        self.step_seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    @property
    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-10:])

    @property
    def step_ms(self) -> float:
        return 1000 * statistics.median(self.step_seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    limit = f"up to {MAX_BYTES >> 20} MiB (default: Python's own documentation)"
    add("--text", type=Path, metavar="FILE", help=f"text to learn, {limit}")
    add("--encoding", help="that of FILE, such as cp1251 (default: detect it)")
    add("--steps", type=whole_number(1), default=200, help="default: %(default)s")
    add_json(parser, "the results")


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    """Train two copies of one model on the same batches, and print how each did."""
    console, path, encoding, steps = terminal.console, args.text, args.encoding, args.steps
    text = python_documentation() if path is None else read_text(path, encoding)
    if len(text.content) < MIN_CHARACTERS:
        raise UnusableText(
            f"{text.source} is too short: it has {len(text.content)} characters, and the demo "
            f"needs {MIN_CHARACTERS}"
        )
    corpus = Corpus(text.content)
    torch.manual_seed(0)
    model = CharTransformer(corpus.vocabulary, _WIDTH, _DEPTH)
    twin = copy.deepcopy(model)
    optimizer = BGEAdam(model.named_parameters(), _LEARNING_RATE, backend="native")
    ours = _Run("BGEAdam", model, optimizer)
    peer = _Run(
        "fused AdamW", twin, torch.optim.AdamW(twin.parameters(), _LEARNING_RATE, fused=True)
    )

    kernels = optimizer.performance_stats()
    parameters = sum(param.numel() for param in model.parameters())
    console.print(f"Text:    {text.source}, {len(text.content):,} characters", soft_wrap=True)
    console.print(f"Model:   a character transformer of {parameters:,} parameters")
    console.print(f"Kernels: native, {kernels.instruction_set}, {kernels.threads} threads")

    batches = torch.Generator().manual_seed(0)
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[loss]}"))
    # Drawn between steps: a drawing thread would disturb the timings.
    with Progress(*columns, console=console, auto_refresh=False) as progress:
        task = progress.add_task("Training", total=steps, loss="")
        for step in range(steps):
            batch = corpus.sample(_BATCH_SIZE, batches)
            for turn in (ours, peer) if step % 2 else (peer, ours):
                turn.train_on(batch)
            progress.update(task, advance=1, loss=f"loss {ours.recent_loss:.3f}", refresh=True)

    console.print(_results(corpus, (ours, peer)))
    console.print(
        f"BGEAdam's step() ran at {peer.step_ms / ours.step_ms:.2f}x the speed of fused AdamW's "
        f"(medians of {steps} steps)."
    )
    return 0


@torch.no_grad()
def _results(corpus: Corpus, runs: tuple[_Run, ...]) -> Table:
    headers = ("first loss", "last loss", "validation loss", "step time")
    table = Table("optimizer", *(Column(header, justify="right") for header in headers))
    for each in runs:
        losses = (each.losses[0], each.recent_loss, each.model(corpus.validation).item())
        table.add_row(each.name, *(f"{loss:.3f}" for loss in losses), f"{each.step_ms:.2f} ms")
    return table
