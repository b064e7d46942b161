"""What the trainers' callbacks for the loss debugger share."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradkeel._arguments import check_count
from gradkeel._tracing import refuse_fsdp1
from gradkeel.losses import LossDebugger, TermsFunction, WatchedPass, check_on_all_ranks


class ProbeCallback:
    """Checks a fixed probe batch periodically or, without one, checks every training batch.

    Each trainer has a subclass that calls these methods from the trainer's hooks.
    """

    def __init__(
        self,
        terms: Callable[[Any, Any], Any] | None = None,
        batch: Any = ...,
        *,
        every: int | None = None,
        **settings: Any,
    ) -> None:
        # batch=None counts as a probe batch, for terms that need no data.
        self._has_probe = batch is not ...
        if not callable(terms) and (terms is not None or self._has_probe):
            raise TypeError(f"terms must be a function of the model and a batch; got {terms!r}")
        if every is not None:
            check_count("every", every, 1)
            if not self._has_probe:
                raise ValueError(
                    f"every={every} only applies to a probe batch. Pass batch= as well, or remove "
                    "every= to check each training batch"
                )
        inspect.signature(LossDebugger).bind(None, **settings)
        self._terms, self._batch, self._every, self._settings = terms, batch, every, settings
        self.debugger: LossDebugger | None = None
        self._last_step = 0
        self._watched: WatchedPass | None = None
        self._failed_step: int | None = None

    def _begin(self, model: nn.Module, step: int, scaler: Any = None) -> None:
        refuse_fsdp1(model)  # Fail now, instead of at the first check.
        settings = {"scaler": scaler} | self._settings
        self.debugger, self._last_step = LossDebugger(model, **settings), step
        self._failed_step = None

    @property
    def _probes_at_epoch_end(self) -> bool:
        return self._has_probe and self._every is None

    def _watch(self, terms: TermsFunction, step: int) -> None:
        """Watch the next backward pass, unless this step has already failed.

        Once a micro-batch has put NaN or inf in ``.grad``, the later ones would be blamed wrongly.
        """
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
        """Whether the step count has passed a multiple of ``every`` since the last call.

        The count stays the same under gradient accumulation, and jumps with several optimizers.
        """
        last, self._last_step = self._last_step, step
        return self._every is not None and step // self._every > last // self._every

    def _check(self, terms: TermsFunction, step: int, epoch: int) -> None:
        assert self.debugger
        check_on_all_ranks(self.debugger, terms, step, epoch)
