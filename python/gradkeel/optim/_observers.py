"""How a monitor shares BGEAdam's read of the gradients."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from gradkeel._backends import Table
from gradkeel.optim._driver import StepResult


class ObservedBatch(NamedTuple):
    """Some parameters of one step. The tables have a row for each, on the host or on their GPU.

    Attributes:
        table: All COLUMNS of the whole, unclipped gradients.
        applied: The APPLIED_COLUMNS that the step used, or NaN where it skipped a parameter.
    """

    params: list[Tensor]
    table: Table
    applied: Table


class Observer(Protocol):
    def wants_step(self) -> bool:
        """Whether the step that is starting should be observed. Asked once for each."""

    def see_gradient(self, param: Tensor) -> None:
        """Look at a gradient of a wanted step now, because it will be freed before ``see_step``."""

    def see_step(self, batches: Sequence[ObservedBatch]) -> None:
        """Take a step that was wanted, before the optimizer warns or raises about it."""


def observed_batches(result: StepResult) -> list[ObservedBatch]:
    return [
        ObservedBatch(batch.params(), summary.table, applied)
        for batch, summary, applied in zip(
            result.batches, result.summaries, result.applied, strict=True
        )
        if applied is not None and len(applied)
    ]
