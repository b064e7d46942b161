"""LossDebugger, and the helpers through which the trainer callbacks use it."""

import contextlib
import dataclasses
import math
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from gradkeel._arguments import check_count, check_flag
from gradkeel._compat.optimizers import run_eagerly
from gradkeel._compat.wrappers import Peers
from gradkeel._distributed import finish_reductions, whole
from gradkeel._errors import NonFiniteGradientError
from gradkeel._tracing import (
    Snapshot,
    add,
    all_ranks,
    bypassing,
    drop_unreduced_gradients,
    find_wrappers,
    held_gradients,
    optimized_params,
    peers_of,
    sharing_ranks,
)
from gradkeel.losses._debugger.diagnosis import Diagnosis, Gradients, diagnose, unattributed_fault
from gradkeel.losses._debugger.early_steps import EarlySteps
from gradkeel.losses._debugger.fixes import SUM_OVERFLOWS
from gradkeel.losses._debugger.log import add_entry, last_outputs, with_copies
from gradkeel.losses._debugger.norms import norms_of, share_of, total_norm, whole_norms
from gradkeel.losses._debugger.ranks.reports import (
    is_first_rank,
    norm_and_verdict,
    on_any_rank,
    shared_report,
)
from gradkeel.losses._debugger.replay import explain_failure, has_bad_gradient
from gradkeel.losses._debugger.results import LogEntry, LossReport
from gradkeel.losses._debugger.terms import Terms, TermsFunction, evaluate
from gradkeel.optim import screening_steps_in_backward


class LossDebugger:
    """Finds the loss term, the operation and the line that made a gradient NaN or infinite.

    :meth:`check` and :meth:`backward` both take a function, ``terms``, that runs the forward pass
    and returns a dict of scalar loss terms by name. Use None for a term that is absent from this
    batch. A single tensor counts as one term named ``"loss"``.

    Args:
        model: The model whose trainable parameters are checked. To check several models, put them
            in a ``ModuleDict``.
        keep_grads: If True, keep CPU copies of the gradients and of the model's outputs in
            ``logs``.
        stop_on_nonfinite: If True, ``backward`` raises after it has diagnosed a NaN or inf
            gradient. If False, it only reports the fault, and leaves the gradient in ``.grad``.
        verbose: If True, print each report that has a fault.
        scaler: The ``GradScaler`` of the training loop, if there is one. ``backward`` scales the
            loss with it, and does not report an overflow that a lower loss scale would avoid.
        max_logs: How many of the most recent entries ``logs`` keeps.

    Attributes:
        logs: One :class:`~gradkeel.losses.LogEntry` for each recent call of ``check`` or
            ``backward``.
        last_report: The report of the most recent diagnosis, or None if there has been none.

    Example:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> x = torch.tensor([[1.0, 2.0], [0.0, 0.0]])
        >>> terms = lambda: {"fit": model(x).sum(), "size": model(x).square().sqrt().sum()}
        >>> (fault,) = LossDebugger(model, verbose=False).check(terms).faults
        >>> fault.term, fault.kind, fault.op, fault.phase, fault.rows
        ('size', 'nan', 'sqrt', 'backward', (1,))
    """

    def __init__(
        self,
        model: nn.Module,
        keep_grads: bool = False,
        stop_on_nonfinite: bool = True,
        verbose: bool = True,
        *,
        scaler: GradScaler | None = None,
        max_logs: int = 100,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
        if next(model.parameters(), None) is None:
            raise ValueError("the model has no parameters, so there are no gradients to check")
        if not (scaler is None or isinstance(scaler, GradScaler)):
            raise TypeError(f"scaler must be a torch.amp.GradScaler; got {type(scaler).__name__}")
        check_flag("keep_grads", keep_grads)
        check_flag("stop_on_nonfinite", stop_on_nonfinite)
        check_flag("verbose", verbose)
        check_count("max_logs", max_logs, 1)
        self._model, self._scaler, self._max_logs = model, scaler, max_logs
        self._keep_grads, self._stops, self._verbose = keep_grads, stop_on_nonfinite, verbose
        self._wrappers: list[DistributedDataParallel] | None = None
        self.logs: list[LogEntry] = []
        self.last_report: LossReport | None = None

    @run_eagerly
    def check(
        self, terms: TermsFunction, *, step: int | None = None, epoch: int | None = None
    ) -> LossReport:
        """Diagnose one batch and return the report, without raising if there is a fault.

        Whatever ``terms`` changes is restored afterwards, including ``.grad`` and the random state.
        A warning names anything that cannot be restored.

        If the model is sharded, all ranks must call this together, and they all get the same
        faults. Otherwise one rank may call it alone.

        Args:
            terms: A function that runs the forward pass and returns the loss terms by name. It is
                called once.
            step: The step number for the entry in ``logs``. By default, the previous one plus 1.
            epoch: The epoch number for the entry in ``logs``.

        Returns:
            A :class:`~gradkeel.losses.LossReport` with the faults and each term's statistics.
        """
        return self._check(terms, step, epoch, sharing_ranks(self._model))

    @run_eagerly
    def backward(
        self, terms: TermsFunction, *, step: int | None = None, epoch: int | None = None
    ) -> Tensor:
        """Run the forward and backward passes, and diagnose them if anything is not finite.

        Use this in place of ``loss.backward()``: it adds the gradient of the sum of the terms to
        ``.grad``. Under DDP, FSDP2 or tensor parallelism, all ranks must call it together. It may
        be called inside ``BGEAdam.step_in_backward()``.

        Args:
            terms: A function that runs the forward pass and returns the loss terms by name. If a
                gradient or a term is not finite, it is called again from the same random state, so
                it must not fetch a new batch.
            step: The step number for the entry in ``logs``. By default, the previous one plus 1.
            epoch: The epoch number for the entry in ``logs``.

        Returns:
            The sum of the terms, detached.

        Raises:
            NonFiniteGradientError: On every rank, if a gradient has NaN or inf and
                ``stop_on_nonfinite`` is True. Its ``report`` is the diagnosis. A term whose value
                is NaN or inf but whose gradient is finite is reported, and does not raise.
            ValueError: If no term requires a gradient.
        """
        _check_arguments(terms, step, epoch)
        start = Snapshot(self._model)
        with last_outputs(self._model if self._keep_grads else None) as outputs:
            evaluated = evaluate(terms)
        if (loss := evaluated.total()) is None:
            raise ValueError(
                "no term has a gradient: every term is None or detached from the autograd graph, "
                "or gradients are disabled. Call LossDebugger.check(terms) to see which"
            )
        early = EarlySteps(self._model, evaluated, self._keep_grads)
        with screening_steps_in_backward(early.may_step):
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        self._review(terms, start, early, evaluated.values(), outputs, step, epoch)
        return loss.detach()

    def reset(self) -> None:
        """Clear ``logs`` and ``last_report``. Steps count from 0 again."""
        self.logs.clear()
        self.last_report = None

    def _review(
        self,
        terms: TermsFunction,
        start: Snapshot,
        early: EarlySteps,
        values: dict[str, float],
        outputs: list[Any],
        step: int | None,
        epoch: int | None,
    ) -> None:
        """Read the gradients after a backward pass, and replay it if it went wrong."""
        bad_values = {name: value for name, value in values.items() if not math.isfinite(value)}
        norm, has_fault, peers = self._read_gradients(early, bool(bad_values))
        diagnosis = None
        if has_fault:
            is_scaled = bool(self._scaler and self._scaler.is_enabled())
            wrappers = find_wrappers(self._model) if self._wrappers is None else self._wrappers
            diagnosis = explain_failure(
                self._model, terms, start, wrappers, peers, norm, bad_values, is_scaled=is_scaled
            )
        if diagnosis and (notes := early.notes()):
            report = dataclasses.replace(diagnosis.report, notes=diagnosis.report.notes + notes)
            diagnosis = diagnosis._replace(report=report)

        scale = self._scaler.get_scale() if self._scaler else 1.0
        named = optimized_params(self._model) if self._keep_grads else {}
        kept = {name: x.grad / scale for name, x in named.items() if x.grad is not None}
        kept |= early.grads
        entry = LogEntry(self._number(step), epoch, values, norm / scale)
        self._record(entry, diagnosis, kept, outputs, peers)
        if diagnosis:
            if self._stops and has_bad_gradient(diagnosis.report):
                # zero_grad() does not reach FSDP2's unreduced gradients, so the NaN would stay.
                drop_unreduced_gradients(self._model)
            self._stop_at(diagnosis.report)

    def _read_gradients(
        self, early: EarlySteps, has_bad_value: bool
    ) -> tuple[float, bool, Peers | None]:
        """Return the gradient norm, whether any rank has a fault, and the ranks that took part."""
        if peers := sharing_ranks(self._model):
            grads = finish_reductions([grad for _, grad in held_gradients(self._model)])
            norms = [*zip(grads, norms_of(grads).tolist(), strict=True), *early.norms()]
            ranks = dist.get_world_size(peers.group)
            share = total_norm([share_of(norm, tensor, ranks) for tensor, norm in norms])
            return *norm_and_verdict(share, has_bad_value, peers), peers
        grads = [param.grad for param in self._model.parameters() if param.grad is not None]
        norm = total_norm([*norms_of(grads).tolist(), *(own for _, own in early.norms())])
        # Searching for DDP wrappers is slow, so search again only after a bad gradient. If the
        # model has been wrapped since the first search, all ranks see that gradient together.
        if self._wrappers is None or not (self._wrappers or math.isfinite(norm)):
            self._wrappers = find_wrappers(self._model)
        peers = peers_of(self._wrappers)
        return norm, on_any_rank(has_bad_value or not math.isfinite(norm), peers), peers

    def _check(
        self, terms: TermsFunction, step: int | None, epoch: int | None, peers: Peers | None
    ) -> LossReport:
        _check_arguments(terms, step, epoch)
        with (
            last_outputs(self._model if self._keep_grads else None) as outputs,
            bypassing(find_wrappers(self._model)),
        ):
            diagnosis = diagnose(self._model, terms)
        total: Gradients = {}
        for grads in diagnosis.term_grads.values():
            total |= {name: add(total.get(name), grad) for name, grad in grads.items()}
        values = {name: term.value for name, term in diagnosis.report.terms.items()}
        norm = total_norm(whole_norms(list(total.values())).tolist())
        report = diagnosis.report
        if not has_bad_gradient(report):
            why = "Each term's gradient is finite, but the sum of these gradients overflows."
            overflow = unattributed_fault(total.items(), why, SUM_OVERFLOWS)
            report = dataclasses.replace(report, faults=overflow + report.faults)
        diagnosis = diagnosis._replace(report=shared_report(report, peers))
        entry = LogEntry(self._number(step), epoch, values, norm)
        self._record(entry, diagnosis, total, outputs, peers)
        return diagnosis.report

    def _number(self, step: int | None) -> int:
        following = self.logs[-1].step + 1 if self.logs else 0
        return following if step is None else int(step)

    def _record(
        self,
        entry: LogEntry,
        diagnosis: Diagnosis | None,
        grads: Gradients,
        outputs: list[Any],
        peers: Peers | None,
    ) -> None:
        term_grads = None
        if diagnosis:
            self.last_report, term_grads = diagnosis.report, diagnosis.term_grads
            entry = dataclasses.replace(entry, report=diagnosis.report)
        if self._keep_grads:
            output = outputs[0] if outputs else None
            entry = with_copies(entry, grads=grads, term_grads=term_grads, outputs=output)
        add_entry(self.logs, entry, self._max_logs)
        if self._verbose and entry.report and not entry.report.ok and is_first_rank(peers):
            print(f"LossDebugger, step {entry.step}:\n{entry.report}")

    def _stop_at(self, report: LossReport) -> None:
        if self._stops and has_bad_gradient(report):
            faults = "\n".join(str(fault) for fault in report.faults if fault._has_bad_gradient)
            error = NonFiniteGradientError(f"stopped at step {self.logs[-1].step}.\n{faults}")
            error.report = report
            raise error


class WatchedPass:
    """Does the work of ``LossDebugger.backward`` when a trainer runs the passes itself.

    Create it before the forward pass, and call ``review`` after the backward pass.
    """

    def __init__(self, debugger: LossDebugger, terms: TermsFunction) -> None:
        self._debugger, self._terms, self._start = debugger, terms, Snapshot(debugger._model)
        self._early = EarlySteps(debugger._model, Terms({}, ()), debugger._keep_grads)
        self._screening = contextlib.ExitStack()
        self._screening.enter_context(screening_steps_in_backward(self._early.may_step))

    def review(self, loss: Tensor, step: int, epoch: int) -> None:
        self.close()
        values = {"loss": whole(loss.detach()).float().mean().item()}
        self._debugger._review(self._terms, self._start, self._early, values, [], step, epoch)

    def close(self) -> None:
        self._screening.close()


def check_on_all_ranks(debugger: LossDebugger, terms: TermsFunction, step: int, epoch: int) -> None:
    """Check a batch on every rank, and stop them all if any finds a bad gradient."""
    peers = sharing_ranks(debugger._model) or all_ranks(debugger._model)
    debugger._stop_at(debugger._check(terms, step, epoch, peers))


def _check_arguments(terms: object, step: int | None, epoch: int | None) -> None:
    if not callable(terms):
        raise TypeError(
            "terms must be a function that runs the forward pass and returns the terms, so that "
            f"it can be replayed: pass lambda: {{...}}, not a {type(terms).__name__}"
        )
    for name, value in (("step", step), ("epoch", epoch)):
        if value is not None:
            check_count(name, value, 0)
