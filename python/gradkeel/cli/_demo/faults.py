"""The demo's third and fourth parts: a monitored loop with a silent fault, and then with a NaN."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from gradkeel._errors import GradkeelWarning
from gradkeel.cli._demo.char_model import CharTransformer
from gradkeel.cli._demo.training import MAX_GRAD_NORM
from gradkeel.monitor import GradientMonitor
from gradkeel.optim import BGEAdam

STEPS_WITHOUT_ZERO_GRAD, STEPS_WITH_TWO_TERMS = 10, 30
BAD_STEP, BAD_ROW = 33, 11


class FaultyLoop:
    """Further training of a model, under a monitor that keeps the batches behind its alerts."""

    def __init__(self, model: CharTransformer, next_batch: Callable[[], Tensor], log_dir: Path):
        self._model, self._next_batch = model, next_batch
        self.optimizer = BGEAdam(model.named_parameters(), 1e-3, max_grad_norm=MAX_GRAD_NORM)
        self.monitor = GradientMonitor(
            model,
            self.optimizer,
            log_dir=log_dir,
            keep_incidents=10,
            enable_real_time_monitoring=False,
        )

    def forget_zero_grad(self) -> list[float]:
        """Train without ``zero_grad()``, and return the losses."""
        losses = []
        for _ in range(STEPS_WITHOUT_ZERO_GRAD):
            loss = self._model(self._next_batch())
            self.monitor.record(loss=loss)
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def meet_a_bad_batch(self) -> tuple[Tensor, dict[str, float]]:
        """Train with the second loss term. Return the bad batch, and what its step did."""
        batches = [self._next_batch() for _ in range(STEPS_WITH_TWO_TERMS)]
        bad = BAD_STEP - STEPS_WITHOUT_ZERO_GRAD
        batches[bad][BAD_ROW] = 0
        outcomes = [
            step_with_two_terms(self._model, batch, self.optimizer.step, self.monitor)
            for batch in batches
        ]
        return batches[bad], outcomes[bad]


def step_with_two_terms(
    model: CharTransformer,
    batch: Tensor,
    step: Callable[[], object],
    monitor: GradientMonitor | None = None,
) -> dict[str, float]:
    """Take a training step. Return its loss, and how many weights have changed and are NaN."""
    params = list(model.parameters())
    before = [param.detach().clone() for param in params]
    model.zero_grad()
    loss = torch.stack(list(model.terms(batch).values())).sum()
    if monitor is not None:
        monitor.record(loss=loss, batch=batch)
    loss.backward()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GradkeelWarning)  # The demo prints the alert instead.
        step()
    return {
        "loss": loss.item(),
        "changed": sum(int((x != y).sum()) for x, y in zip(params, before, strict=True)),
        "nan": sum(int(param.isnan().sum()) for param in params),
    }
