"""How a monitor shares BGEAdam's read of the gradients."""

from typing import NamedTuple, Protocol

from torch import Tensor

from gradkeel._backends import Table
from gradkeel.optim._driver import StepResult


class ObservedBatch(NamedTuple):
    """Some parameters of one step. The tables have a row for each, on the host or on their GPU.

    Attributes:
        table: All COLUMNS of the whole, unclipped gradients.
        applied: The APPLIED_COLUMNS of the step.
    """

    params: list[Tensor]
    table: Table
    applied: Table


class ObservedStep(NamedTuple):
    """A step that has been taken. Its totals are numbers, or scalars on a GPU.

    Attributes:
        norm: The total norm of all gradients on all ranks, before clipping.
        factor: What ``max_grad_norm`` multiplied them by, or NaN if the whole step was skipped.
    """

    batches: list[ObservedBatch]
    norm: float | Tensor
    factor: float | Tensor


class Observer(Protocol):
    def wants_step(self) -> bool:
        """Whether the step that is starting should be observed. It is called once a step."""

    def see_gradient(self, param: Tensor) -> None:
        """Look at a gradient of a wanted step now, because it will be freed before ``see_step``."""

    def see_step(self, step: ObservedStep) -> None:
        """Receive a step that was wanted, before the optimizer warns or raises about it."""


def observed(result: StepResult) -> ObservedStep:
    batches = [
        ObservedBatch(batch.params(), summary.table, applied)
        for batch, summary, applied in zip(
            result.batches, result.summaries, result.applied, strict=True
        )
        if applied is not None and len(applied)
    ]
    return ObservedStep(batches, result.norm, result.factor)
