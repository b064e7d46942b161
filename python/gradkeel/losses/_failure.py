"""Replaying a backward pass that went wrong, in step with the other ranks."""

import dataclasses
import math

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkeel._errors import warn
from gradkeel._tracing.data_parallel import bypassing, peers_of
from gradkeel._tracing.state import Snapshot
from gradkeel.losses._diagnosis import Diagnosis, diagnose, is_finite_at, kind_of, trainable
from gradkeel.losses._norms import norms_of
from gradkeel.losses._ranks import on_any_rank, shared_report
from gradkeel.losses._results import Fault, LossReport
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
    try:
        with bypassing(wrappers):
            if is_scaled and not on_any_rank(_is_bad_at_any_scale(model, terms), peers):
                return None
            diagnosis, why_untold = diagnose(model, terms), _NOT_REPEATED
    except Exception as error:  # Whatever it is, the step must stop, and no rank be left waiting.
        diagnosis, why_untold = Diagnosis(LossReport([], {}), {}, False), _failed(error)
    finally:
        now.restore()

    report = diagnosis.report
    if not on_any_rank(has_nonfinite(report), peers):
        if on_any_rank(diagnosis.is_scaled, peers):
            return None
        report = dataclasses.replace(report, faults=_untold(model, why_untold) + report.faults)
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


def _untold(model: nn.Module, why: str) -> list[Fault]:
    grads = {name: x.grad for name, x in trainable(model).items() if x.grad is not None}
    norms = zip(grads, norms_of(list(grads.values())).tolist(), strict=True)
    bad = {name: norm for name, norm in norms if not math.isfinite(norm)}
    return [Fault(None, kind_of(list(bad.values())), tuple(bad), message=why)] if bad else []
