"""The demo's first part: the same model and batches under fused AdamW, BGEAdam and Muon."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from gradkeel.cli._demo.char_model import CharTransformer, Corpus
from gradkeel.monitor import GradientMonitor
from gradkeel.optim import BGEAdam

BATCH_SIZE = 16
MAX_GRAD_NORM = 1.0
_WIDTH, _DEPTH = 128, 3
# AdamW does worse at half and at twice its rate, in 200 steps on Python's documentation.
_ADAM_LEARNING_RATE, _MUON_LEARNING_RATE = 6e-3, 2e-2
_MUON_SHARE_OF_STEPS = 0.5


@dataclass
class TrainingRun:
    """One model and its optimizer, with a schedule that warms up and then decays to zero."""

    name: str
    model: CharTransformer
    optimizer: Optimizer
    steps: int
    record_loss: Callable[[Tensor], object] = lambda loss: None
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    total_seconds: float = 0.0

    def __post_init__(self) -> None:
        warm_up = math.ceil(self.steps / 20)
        self._scheduler = LambdaLR(
            self.optimizer,
            lambda step: min(
                (step + 1) / warm_up, (self.steps - step) / (self.steps - warm_up + 1)
            ),
        )

    def clip_and_step(self) -> None:
        if not isinstance(self.optimizer, BGEAdam):  # BGEAdam clips inside step().
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()

    def train_on(self, batch: Tensor) -> None:
        start = time.perf_counter()
        self.model.zero_grad()
        loss = self.model(batch)
        loss.backward()
        step_start = time.perf_counter()
        self.record_loss(loss)
        self.clip_and_step()
        end = time.perf_counter()
        self._scheduler.step()
        self.step_seconds.append(end - step_start)
        self.total_seconds += end - start
        self.losses.append(loss.item())

    @property
    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-10:])

    @torch.no_grad()
    def stats(self, validation: Tensor) -> dict[str, float]:
        return {
            "first_loss": self.losses[0],
            "last_loss": self.recent_loss,
            "validation_loss": self.model(validation).item(),
            "step_seconds": statistics.median(self.step_seconds),
            "steps": len(self.losses),
            "total_seconds": self.total_seconds,
        }


class Comparison:
    """Three runs that start from the same weights, and take turns on each batch."""

    def __init__(self, corpus: Corpus, steps: int) -> None:
        torch.manual_seed(0)
        model = CharTransformer(corpus.vocabulary, _WIDTH, _DEPTH)
        adamw_model, muon_model = copy.deepcopy(model), copy.deepcopy(model)
        self.optimizer = BGEAdam(
            model.named_parameters(),
            _ADAM_LEARNING_RATE,
            max_grad_norm=MAX_GRAD_NORM,
            backend="native",
        )
        self.monitor = GradientMonitor(model, self.optimizer, enable_real_time_monitoring=False)
        adamw = torch.optim.AdamW(adamw_model.parameters(), _ADAM_LEARNING_RATE, fused=True)
        muon = BGEAdam.with_muon(muon_model, lr=_MUON_LEARNING_RATE, max_grad_norm=MAX_GRAD_NORM)

        self.bge_adam = TrainingRun(
            "BGEAdam + monitor", model, self.optimizer, steps, self.monitor.record
        )
        self.adamw = TrainingRun("fused AdamW", adamw_model, adamw, steps)
        muon_steps = math.ceil(_MUON_SHARE_OF_STEPS * steps)
        self.muon = TrainingRun("BGEAdam.with_muon", muon_model, muon, muon_steps)
        self.runs = self.bge_adam, self.adamw, self.muon
        self._corpus, self._generator = corpus, torch.Generator().manual_seed(0)

    def next_batch(self) -> Tensor:
        return self._corpus.sample(BATCH_SIZE, self._generator)

    def train(self, console: Console) -> None:
        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[loss]}"))
        # The bar is drawn between steps, because a drawing thread would disturb the timings.
        with self.monitor, Progress(*columns, console=console, auto_refresh=False) as progress:
            task = progress.add_task("Training", total=self.adamw.steps, loss="")
            for step in range(self.adamw.steps):
                batch = self.next_batch()
                for run in self.runs if step % 2 else reversed(self.runs):
                    if step < run.steps:
                        run.train_on(batch)
                loss = f"loss {self.bge_adam.recent_loss:.3f}"
                progress.update(task, advance=1, loss=loss, refresh=True)
