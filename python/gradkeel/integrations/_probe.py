"""What the trainers' callbacks for the loss debugger share."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradkeel._arguments import check_count
from gradkeel._tracing import refuse_fsdp1
from gradkeel.losses import LossDebugger, TermsFunction, WatchedPass, check_on_all_ranks


class ProbeCallback:
    """Checks a probe batch from time to time, or else watches each training batch.

    Each trainer's subclass says when, and how.
    """

    def __init__(
        self,
        terms: Callable[[Any, Any], Any] | None = None,
        batch: Any = ...,
        *,
        every: int | None = None,
        **settings: Any,
    ) -> None:
        self._has_probe = batch is not ...  # None is a probe too, for terms that need no batch.
        if not callable(terms) and (terms is not None or self._has_probe):
            raise TypeError(f"terms must be a function of the model and a batch; got {terms!r}")
        if every is not None:
            check_count("every", every, 1)
            if not self._has_probe:
                raise ValueError("every is for a probe batch. Without one, each step is checked")
        inspect.signature(LossDebugger).bind(None, **settings)
        self._terms, self._batch, self._every, self._settings = terms, batch, every, settings
        self.debugger: LossDebugger | None = None
        self._last_step = 0
        self._watched: WatchedPass | None = None
        self._failed_step: int | None = None

    def _begin(self, model: nn.Module, step: int, scaler: Any = None) -> None:
        refuse_fsdp1(model)  # Now, and not an epoch later.
        settings = {"scaler": scaler} | self._settings
        self.debugger, self._last_step = LossDebugger(model, **settings), step
        self._failed_step = None

    @property
    def _probes_at_epoch_end(self) -> bool:
        return self._has_probe and self._every is None

    def _watch(self, terms: TermsFunction, step: int) -> None:
        """After one micro-batch has spoilt a step's gradients, the later ones would be blamed."""
        assert self.debugger
        self._stop_watching()
        if step != self._failed_step:
            self._watched = WatchedPass(self.debugger, terms)

    def _review(self, loss: Tensor, step: int, epoch: int) -> None:
        if self._watched and self.debugger:
            self._watched.review(loss, step, epoch)
            report = self.debugger.logs[-1].report
            if report and any(fault.kind in ("nan", "inf") for fault in report.faults):
                self._failed_step, self._watched = step, None

    def _stop_watching(self) -> None:
        if self._watched:
            self._watched.close()
        self._watched = None

    def _is_due(self, step: int) -> bool:
        """Several batches may make one step, and with several optimizers one batch makes many."""
        last, self._last_step = self._last_step, step
        return self._every is not None and step // self._every > last // self._every

    def _check(self, terms: TermsFunction, step: int, epoch: int) -> None:
        assert self.debugger
        check_on_all_ranks(self.debugger, terms, step, epoch)
