"""The demo's training: the same batches for BGEAdam with its monitor, and for fused AdamW."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import Tensor, nn

from gradkeel.cli._char_model import CharTransformer, Corpus
from gradkeel.monitor import GradientMonitor
from gradkeel.optim import BGEAdam

BATCH_SIZE = 16
_WIDTH, _DEPTH = 128, 3
_LEARNING_RATE, _MAX_NORM = 3e-3, 1.0


@dataclass
class TrainingRun:
    """One model, and the function that clips its gradients and steps."""

    name: str
    model: CharTransformer
    step: Callable[[], object]
    record: Callable[[Tensor], object] = lambda loss: None
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)

    def train_on(self, batch: Tensor) -> None:
        self.model.zero_grad()
        loss = self.model(batch)
        loss.backward()
        start = time.perf_counter()
        self.record(loss)
        self.step()
        self.step_seconds.append(time.perf_counter() - start)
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
        }


class Comparison:
    def __init__(self, corpus: Corpus) -> None:
        torch.manual_seed(0)
        self.model = model = CharTransformer(corpus.vocabulary, _WIDTH, _DEPTH)
        self.optimizer = BGEAdam(
            model.named_parameters(), _LEARNING_RATE, max_grad_norm=_MAX_NORM, backend="native"
        )
        self.monitor = GradientMonitor(model, self.optimizer, enable_real_time_monitoring=False)

        model_copy = copy.deepcopy(model)
        fused = torch.optim.AdamW(
            params := list(model_copy.parameters()), _LEARNING_RATE, fused=True
        )

        def clip_and_step() -> None:
            nn.utils.clip_grad_norm_(params, _MAX_NORM)
            fused.step()

        self.ours = TrainingRun(
            "BGEAdam + monitor", model, self.optimizer.step, self.monitor.record
        )
        self.baseline = TrainingRun("fused AdamW", model_copy, clip_and_step)
        self._corpus, self._generator = corpus, torch.Generator().manual_seed(0)

    def next_batch(self) -> Tensor:
        return self._corpus.sample(BATCH_SIZE, self._generator)

    def train(self, console: Console, steps: int) -> None:
        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[loss]}"))
        # Drawn between steps: a drawing thread would disturb the timings.
        with Progress(*columns, console=console, auto_refresh=False) as progress:
            task = progress.add_task("Training", total=steps, loss="")
            for step in range(steps):
                batch = self.next_batch()
                for each in (self.ours, self.baseline) if step % 2 else (self.baseline, self.ours):
                    each.train_on(batch)
                loss = f"loss {self.ours.recent_loss:.3f}"
                progress.update(task, advance=1, loss=loss, refresh=True)
