"""Running a saved step again."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkeel._text import some_of
from gradkeel._tracing import (
    RandomState,
    keeping_random_state,
    map_tensors,
    named_modules,
    named_tensors,
    swapping_tensors,
)
from gradkeel.losses import LossDebugger, LossReport, TermsFunction
from gradkeel.monitor._names import match_names
from gradkeel.monitor.incidents.inputs import entries_of
from gradkeel.monitor.incidents.rows import outstanding_rows, row_weights

_States = tuple[dict[str, Any], dict[str, Any] | None]


class SavedStep(NamedTuple):
    """Each micro-batch comes with the random states at its start and at the model's call."""

    micro_batches: list[tuple[Any, _States]]
    weights: dict[str, Tensor] | None
    eval_modules: list[str]
    notes: tuple[str, ...]
    was_nonfinite: bool


@dataclasses.dataclass(frozen=True)
class ReplayReport(LossReport):
    """The loss debugger's report on the micro-batch that is most responsible for an incident.

    It has all fields of :class:`LossReport`, and two more.

    Attributes:
        micro_batch: The index of that micro-batch within the step.
        rows: The indices of the samples in the micro-batch that produced a NaN or inf. For a finite
            spike, the indices of the samples with unusually large gradients.
    """

    micro_batch: int = 0
    rows: tuple[int, ...] = ()


def replay(step: SavedStep, model: nn.Module, loss_fn: Callable[..., Any]) -> ReplayReport:
    debugger = LossDebugger(model, verbose=False)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the model and a batch; got {loss_fn!r}")
    notes = list(step.notes)
    if step.weights is None:
        notes.append("The replay used the model's current weights.")
    with _as_it_was(model, step), keeping_random_state(model.parameters()):
        passes = [_terms_of(model, loss_fn, *each) for each in step.micro_batches]
        reports = list(map(debugger.check, passes))
        faulty = [(i, x) for i, report in enumerate(reports) for x in report.faults]
        if faulty := [(index, fault) for index, fault in faulty if fault.kind != "no_grad"]:
            index, fault = min(faulty, key=lambda pair: pair[1].kind not in ("nan", "inf"))
            rows = fault.rows or ()
        else:
            batches = (batch for batch, _ in step.micro_batches)
            weights = [row_weights(model, *pair) for pair in zip(passes, batches, strict=True)]
            norms = [math.hypot(*(x.grad_norm for x in each.terms.values())) for each in reports]
            index, rows, share = outstanding_rows(weights, norms)
            notes.insert(0, _describe_rows(rows, share, len(weights[index])))
            if step.was_nonfinite:
                notes[0] = (
                    "The run had a NaN or inf at this step, and this replay does not. Check that "
                    "loss_fn computes what the training code did, with the same autocast."
                )
    if len(reports) > 1:
        notes.insert(
            0, f"This is micro-batch {index} of the step's {len(reports)}, counted from 0."
        )
    found: dict[str, Any] = vars(reports[index]) | {"notes": (*notes, *reports[index].notes)}
    return ReplayReport(**found, micro_batch=index, rows=rows)


def _describe_rows(rows: tuple[int, ...], share: float, size: int) -> str:
    if not size:
        return "The gradient could not be attributed to individual rows of the batch."
    if not rows:
        return "No row stands out. Check the batch as a whole, the weights and the learning rate."
    subject = f"Row {rows[0]} carries" if len(rows) == 1 else f"Rows {some_of(rows, 20)} carry"
    return f"{subject} about {share:.0%} of the step's squared gradient norm."


def _terms_of(
    model: nn.Module, loss_fn: Callable[..., Any], batch: Any, states: _States
) -> TermsFunction:
    device = next(model.parameters()).device
    needed = [x for x in inspect.signature(loss_fn).parameters.values() if x.default is x.empty]
    is_unary = len(needed) == 1 and needed[0].kind is not needed[0].VAR_POSITIONAL
    start, at_forward = (saved and RandomState.from_saved(saved, device) for saved in states)

    def terms() -> Any:
        own = map_tensors(lambda tensor: tensor.to(device, copy=True), batch)
        with contextlib.ExitStack() as hooks:

            def restore(*_: object) -> None:
                assert at_forward
                at_forward.restore()
                hooks.close()

            for module in entries_of(model) if at_forward else ():
                hooks.enter_context(module.register_forward_pre_hook(restore))
            assert start
            start.restore()
            return loss_fn(own) if is_unary else loss_fn(model, own)

    return terms


@contextlib.contextmanager
def _as_it_was(model: nn.Module, step: SavedStep) -> Iterator[None]:
    """Give the model the step's weights and modes, without a write to its own tensors."""
    stand_ins = _stand_ins(model, step.weights or {})
    modes = {module: module.training for _, module in named_modules(model)}
    try:
        for name, module in named_modules(model):
            module.training = name not in step.eval_modules
        with swapping_tensors(model, lambda own: stand_ins.get(id(own), own)):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _stand_ins(model: nn.Module, weights: dict[str, Tensor]) -> dict[int, Tensor]:
    tensors, stand_ins = named_tensors(model) | named_tensors(model, buffers=True), {}
    for name, saved in zip(match_names(list(weights), tensors), weights.values(), strict=True):
        if (own := tensors.get(name)) is None or own.shape != saved.shape:
            has = "none" if own is None else f"shape {tuple(own.shape)}"
            raise ValueError(
                f"the incident was saved from another model: it has {name!r} of shape "
                f"{tuple(saved.shape)}, and this model has {has}"
            )
        value = torch.empty_like(own).copy_(saved)
        stand_ins[id(own)] = nn.Parameter(value) if isinstance(own, nn.Parameter) else value
    return stand_ins
