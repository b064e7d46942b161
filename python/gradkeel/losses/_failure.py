"""Replaying a backward pass that went wrong, in step with the other ranks."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradkeel._errors import warn
from gradkeel._text import some_of
from gradkeel._tracing.data_parallel import bypassing, peers_of
from gradkeel._tracing.names import named_tensors, trainable
from gradkeel._tracing.snapshots import Snapshot
from gradkeel.losses._diagnosis import Diagnosis, diagnose, fault_of_no_term, is_finite_at
from gradkeel.losses._ranks import on_any_rank, shared_report
from gradkeel.losses._results import LossReport
from gradkeel.losses._terms import TermsFunction

# Copied before each forward pass, which may spoil running statistics that its replay reads.
_REPLAYED_BUFFER_BYTES = 4 << 20
# A gradient that is finite at this loss scale is one that a GradScaler will bring into range.
_SMALL_SCALE = 2.0**-10

_NOT_REPEATED = (
    "Each term's gradient was finite in the replay. Either .grad was bad before this call, or "
    "only the sum overflows, or compiled code differs from eager, or terms() does not repeat "
    "itself: it must not draw a new batch, or use a random generator of its own."
)


def starting_point(model: nn.Module) -> Snapshot:
    return Snapshot(model, _REPLAYED_BUFFER_BYTES)


def explain_failure(
    model: nn.Module,
    terms: TermsFunction,
    start: Snapshot,
    is_scaled: bool,
    wrappers: list[DistributedDataParallel],
) -> Diagnosis | None:
    """Return the diagnosis that all ranks share, or None for a scaler's ordinary overflow."""
    now, peers = starting_point(model), peers_of(model, wrappers)
    start.restore()
    uncopied, notes = set(map(id, start.uncopied)), tuple[str, ...]()
    large = {name: x for name, x in named_tensors(model, buffers=True).items() if id(x) in uncopied}
    try:
        with bypassing(wrappers), _without_nans(large) as notes:
            if is_scaled and not on_any_rank(_is_bad_at_any_scale(model, terms), peers):
                return None
            diagnosis, why_untold = diagnose(model, terms), _NOT_REPEATED
    except Exception as error:  # Whatever it is, the step must stop, and no rank be left waiting.
        diagnosis, why_untold = Diagnosis(LossReport([], {}), {}, False), _failed(error)
    finally:
        now.restore()

    report = dataclasses.replace(diagnosis.report, notes=diagnosis.report.notes + notes)
    if not on_any_rank(has_nonfinite(report), peers):
        if on_any_rank(diagnosis.is_scaled, peers):
            return None
        grads = {name: x.grad for name, x in trainable(model).items() if x.grad is not None}
        faults = fault_of_no_term(grads, " ".join((why_untold, *notes))) + report.faults
        report = dataclasses.replace(report, faults=faults)
    return diagnosis._replace(report=shared_report(report, peers))


def has_nonfinite(report: LossReport) -> bool:
    return any(fault.kind != "no_grad" for fault in report.faults)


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
