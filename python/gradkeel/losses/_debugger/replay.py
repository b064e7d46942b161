"""Replaying a backward pass that went wrong, in step with the other ranks."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradkeel._compat.wrappers import Peers
from gradkeel._errors import warn
from gradkeel._text import some_of
from gradkeel._tracing import Snapshot, bypassing, named_tensors, peers_of, trainable
from gradkeel.losses._debugger.blame import OTHER_RANK
from gradkeel.losses._debugger.diagnosis import (
    Diagnosis,
    diagnose,
    is_finite_at,
    unattributed_fault,
)
from gradkeel.losses._debugger.faults import kind_of_value
from gradkeel.losses._debugger.fixes import UNTRACED
from gradkeel.losses._debugger.results import Fault, LossReport
from gradkeel.losses._debugger.terms import TermsFunction

# A gradient that is finite at this loss scale is one that a GradScaler will bring into range.
_SMALL_SCALE = 2.0**-10

_NOT_REPEATED = (
    "Each term's gradient was finite in the replay. Either .grad was bad before this call, or "
    "only the sum overflows, or compiled code differs from eager, or terms() does not repeat "
    "itself: it must not draw a new batch, or use a random generator of its own."
)
_VALUE_NOT_REPEATED = (
    "The replay gave another result. Either compiled code differs from eager, or terms() does not "
    "repeat itself."
)


def explain_failure(
    model: nn.Module,
    terms: TermsFunction,
    start: Snapshot,
    wrappers: list[DistributedDataParallel],
    grad_norm: float,
    bad_values: dict[str, float],
    *,
    is_scaled: bool,
) -> Diagnosis | None:
    """Return the diagnosis that all ranks share, or None for a scaler's ordinary overflow.

    ``grad_norm`` and ``bad_values``, the terms that were not finite, are from the real pass.
    """
    now, peers = Snapshot(model), peers_of(model, wrappers)
    is_gradient_bad = on_any_rank(not math.isfinite(grad_norm), peers)
    is_value_bad = on_any_rank(bool(bad_values), peers)
    start.restore()
    uncopied, notes = set(map(id, start.uncopied)), tuple[str, ...]()
    large = {name: x for name, x in named_tensors(model, buffers=True).items() if id(x) in uncopied}
    try:
        with bypassing(wrappers), _without_nans(large) as notes:
            if is_gradient_bad and is_scaled:
                is_gradient_bad = on_any_rank(_is_bad_at_any_scale(model, terms), peers)
            if not (is_gradient_bad or is_value_bad):
                return None
            diagnosis, failure = diagnose(model, terms, is_replay=True), None
    except Exception as error:  # Whatever it is, the step must stop, and no rank be left waiting.
        diagnosis, failure = Diagnosis(LossReport([], {}), {}, False), _failed(error)
    finally:
        now.restore()

    faults = diagnosis.report.faults
    if not is_gradient_bad:  # Whatever the replay found, the real gradient is no reason to stop.
        faults = [fault for fault in faults if not fault._has_bad_gradient]
    elif not on_any_rank(has_bad_gradient(diagnosis.report), peers):
        if not on_any_rank(diagnosis.is_scaled, peers):
            grads = {name: x.grad for name, x in trainable(model).items() if x.grad is not None}
            why = " ".join((failure or _NOT_REPEATED, *notes))
            faults = unattributed_fault(grads, why, UNTRACED) + faults
        elif not is_value_bad:
            return None
    if not any(fault.term is None for fault in faults):
        explained, why = {fault.term for fault in faults}, failure or _VALUE_NOT_REPEATED
        if faults:  # A trainer tells only of the sum of the terms that the replay has seen.
            explained |= bad_values.keys() - diagnosis.report.terms.keys()
        faults = faults + [
            Fault(name, kind_of_value(value), (), message=why, fix=UNTRACED)
            for name, value in bad_values.items()
            if name not in explained
        ]
    notes = diagnosis.report.notes + notes
    report = dataclasses.replace(diagnosis.report, faults=faults, notes=notes)
    return diagnosis._replace(report=shared_report(report, peers))


def has_bad_gradient(report: LossReport) -> bool:
    return any(fault._has_bad_gradient for fault in report.faults)


def _is_bad_at_any_scale(model: nn.Module, terms: TermsFunction) -> bool:
    try:
        return not is_finite_at(_SMALL_SCALE, model, terms)
    except Exception as error:  # A scaler overflows on purpose, so do not stop on a guess.
        warn(f"a gradient that is not finite was left to the GradScaler. {_failed(error)}")
        return False


def _failed(error: Exception) -> str:
    return f"The replay failed with {type(error).__name__}: {error}"


@contextlib.contextmanager
def _without_nans(buffers: dict[str, Tensor]) -> Iterator[tuple[str, ...]]:
    """Zero the NaNs in buffers that were too large to copy, and yield a note if there are any."""
    floats = {name: x.data for name, x in buffers.items() if x.is_floating_point()}
    masks = {name: mask for name, x in floats.items() if (mask := x.isnan()).any()}
    try:
        for name, mask in masks.items():
            floats[name].masked_fill_(mask, 0)
        note = (
            f"The replay took the NaNs in {some_of(list(masks))} as 0: they may be from this step."
        )
        yield (note,) if masks else ()
    finally:
        for name, mask in masks.items():
            floats[name].masked_fill_(mask, math.nan)


def on_any_rank(condition: bool, peers: Peers | None) -> bool:
    if peers is None:
        return condition
    flag = torch.tensor(int(condition), device=peers.device)
    dist.all_reduce(flag, dist.ReduceOp.MAX, group=peers.group)
    return bool(flag)


def shared_report(report: LossReport, peers: Peers | None) -> LossReport:
    """Return every rank's faults, with the statistics of the first rank that has one."""
    if peers is None or not on_any_rank(not report.ok, peers):
        return report
    reports = [report] * dist.get_world_size(peers.group)
    dist.all_gather_object(reports, report, group=peers.group)
    ranks = dist.get_process_group_ranks(peers.group)
    faults = [
        dataclasses.replace(fault, rank=rank)
        for rank, each in zip(ranks, reports, strict=True)
        for fault in each.faults
    ]
    # A rank that only received the bad values is not the one to look at.
    faults = [x for x in faults if f"came in with {OTHER_RANK}" not in x.message] or faults
    first = min(faults, key=lambda fault: (not fault._has_bad_gradient, fault.kind == "no_grad"))
    shown = reports[ranks.index(first.rank or 0)]
    notes = (*shown.notes, f"The figures are those of rank {first.rank}.")
    return dataclasses.replace(shown, faults=faults, notes=notes)


def is_first_rank(peers: Peers | None) -> bool:
    return peers is None or dist.get_rank(peers.group) == 0
