"""What the trainers' callbacks for the loss debugger share."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from gradkeel._arguments import check_count
from gradkeel._tracing import refuse_shards
from gradkeel.losses import LossDebugger, TermsFunction, check_on_all_ranks


class ProbeCallback:
    """Checks a probe batch from time to time. Each trainer's subclass says when, and how."""

    def __init__(
        self,
        terms: Callable[[Any, Any], Any],
        batch: Any,
        *,
        every: int | None = None,
        **settings: Any,
    ) -> None:
        if not callable(terms):
            raise TypeError(f"terms must be a function of the model and a batch; got {terms!r}")
        if every is not None:
            check_count("every", every, 1)
        inspect.signature(LossDebugger).bind(None, **settings)
        self._terms, self._batch, self._every, self._settings = terms, batch, every, settings
        self.debugger: LossDebugger | None = None
        self._last_step = 0

    def _begin(self, model: nn.Module, step: int) -> None:
        refuse_shards(model)  # Now, and not an epoch later.
        self.debugger, self._last_step = LossDebugger(model, **self._settings), step

    def _is_due(self, step: int) -> bool:
        """Several batches may make one step, and with several optimizers one batch makes many."""
        last, self._last_step = self._last_step, step
        return self._every is not None and step // self._every > last // self._every

    def _check(self, terms: TermsFunction, step: int, epoch: int) -> None:
        assert self.debugger
        check_on_all_ranks(self.debugger, terms, step, epoch)
