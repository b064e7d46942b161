"""Replaying a backward pass that went wrong, in step with the other ranks."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradkeel._compat.wrappers import Peers
from gradkeel._errors import warn
from gradkeel._text import some_of
from gradkeel._tracing import (
    OutOfStepError,
    Snapshot,
    bypassing,
    held_gradients,
    named_tensors,
)
from gradkeel.losses._debugger.diagnosis import (
    Diagnosis,
    diagnose,
    is_finite_at,
    unattributed_fault,
)
from gradkeel.losses._debugger.faults import kind_of_value
from gradkeel.losses._debugger.fixes import UNTRACED
from gradkeel.losses._debugger.ranks.reports import first_of_any_rank, on_any_rank, shared_report
from gradkeel.losses._debugger.results import Fault, LossReport
from gradkeel.losses._debugger.terms import TermsFunction

# A gradient that is finite at this loss scale is one that a GradScaler will bring into range.
_SMALL_SCALE = 2.0**-10

_NOT_REPEATED = (
    "Each term's gradient was finite in the replay of this batch. There are four possible causes: "
    ".grad already had NaN or inf before this call; only the sum of the gradients overflows; "
    "compiled code differs from eager code; or terms() does not repeat the same computation, "
    "because it fetches a new batch or uses a random generator of its own."
)
_VALUE_NOT_REPEATED = (
    "The term had a different value in the replay of this batch. Either compiled code differs "
    "from eager code, or terms() does not repeat the same computation on every call."
)


def explain_failure(
    model: nn.Module,
    terms: TermsFunction,
    start: Snapshot,
    wrappers: list[DistributedDataParallel],
    peers: Peers | None,
    grad_norm: float,
    bad_values: dict[str, float],
    *,
    is_scaled: bool,
) -> Diagnosis | None:
    """Return the diagnosis that all ranks share, or None for a scaler's ordinary overflow.

    ``grad_norm`` and ``bad_values``, the terms that were not finite, are from the real pass.
    """
    now = Snapshot(model)
    is_gradient_bad = on_any_rank(not math.isfinite(grad_norm), peers)
    is_value_bad = on_any_rank(bool(bad_values), peers)
    start.restore()
    uncopied, notes = set(map(id, start.uncopied)), tuple[str, ...]()
    large = {name: x for name, x in named_tensors(model, buffers=True).items() if id(x) in uncopied}
    diagnosis, failure, stop = Diagnosis(LossReport([], {}), {}, False), None, None
    try:
        with bypassing(wrappers), _without_nans(large) as notes:
            if is_gradient_bad and is_scaled:
                is_gradient_bad = _is_bad_at_any_scale(model, terms, peers)
            if not (is_gradient_bad or is_value_bad):
                return None
            diagnosis = diagnose(model, terms, is_replay=True)
    except OutOfStepError as error:
        stop = _failed(error)
    except Exception as error:  # Whatever it is, the step must stop, and no rank be left waiting.
        failure = _failed(error)
    finally:
        now.restore()

    faults = diagnosis.report.faults
    failure = first_of_any_rank(failure, peers) or stop
    if not is_gradient_bad:  # Whatever the replay found, the real gradient is no reason to stop.
        faults = [fault for fault in faults if not fault._has_bad_gradient]
    elif not on_any_rank(has_bad_gradient(diagnosis.report), peers):
        if not on_any_rank(diagnosis.is_scaled, peers):
            why = " ".join((failure or _NOT_REPEATED, *notes))
            faults = unattributed_fault(held_gradients(model), why, UNTRACED) + faults
        elif not is_value_bad:
            return None
    if not any(fault.term is None for fault in faults):
        explained, why = {fault.term for fault in faults}, failure or _VALUE_NOT_REPEATED
        if faults:  # A trainer reports only the total loss, which the terms' faults explain.
            explained |= bad_values.keys() - diagnosis.report.terms.keys()
        faults = faults + [
            Fault(name, kind_of_value(value), (), message=why, fix=UNTRACED)
            for name, value in bad_values.items()
            if name not in explained
        ]
    if failure and not any(failure in fault.message for fault in faults):
        notes += (failure,)  # The rank that has failed may have had a fault of its own.
    notes = diagnosis.report.notes + notes
    report = dataclasses.replace(diagnosis.report, faults=faults, notes=notes)
    return diagnosis._replace(report=shared_report(report, peers))


def has_bad_gradient(report: LossReport) -> bool:
    return any(fault._has_bad_gradient for fault in report.faults)


def _is_bad_at_any_scale(model: nn.Module, terms: TermsFunction, peers: Peers | None) -> bool:
    try:
        is_bad, failure = not is_finite_at(_SMALL_SCALE, model, terms), None
    except Exception as error:  # A scaler overflows on purpose, so do not stop on a guess.
        is_bad, failure = False, _failed(error)
    if on_any_rank(is_bad, peers):
        return True
    # A warnings filter may turn this into an error, so all ranks warn, after the last collective.
    if failure := first_of_any_rank(failure, peers):
        warn(
            "a gradient has NaN or inf, and LossDebugger could not check whether the loss scale "
            f"caused it, so the step was left to the GradScaler. {failure}"
        )
    return False


def _failed(error: Exception) -> str:
    if isinstance(error, OutOfStepError):
        return f"The replay could not go on, because {error}"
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
            f"The replay treated the NaNs in {some_of(list(masks))} as 0. These buffers were too "
            "large to copy before the forward pass, which may have written the NaNs itself."
        )
        yield (note,) if masks else ()
    finally:
        for name, mask in masks.items():
            floats[name].masked_fill_(mask, math.nan)
