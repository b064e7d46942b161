"""Builds each Fault and its message from what the tracer found."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gradkeel._text import some_of
from gradkeel._tracing import Cut, Site
from gradkeel.losses._debugger.blame import Blame, Origin
from gradkeel.losses._debugger.fixes import CUT, UNTRACED, fix_for
from gradkeel.losses._debugger.results import Fault, Kind


def nonfinite_fault(
    term: str,
    value: float,
    kind: Kind,
    params: Sequence[str],
    blames: Sequence[Blame],
    batch_size: int | None,
) -> Fault:
    """Return a fault that blames the earliest origin. Its message lists the other origins."""
    by_place: dict[object, Blame] = {}
    for blame in blames:
        by_place[blame.origin.place] = blame.merge(by_place.get(blame.origin.place, blame))
    if not by_place:
        message = "The debugger could not trace where the NaN or inf came from."
        return Fault(term, kind, tuple(params), message=message, fix=UNTRACED)
    first, *others = sorted(by_place.values(), key=lambda x: x.origin.precedence)
    origin = first.origin
    sentences = [_describe_origin(origin)]
    if cause := origin.cause:
        held = f"from {cause.source}" if cause.source else f"written by {cause.site.op}"
        sentences.append(f"That operation's input had {cause.value} {held}{_at(cause.site)}.")
    if first.became_nan and origin.value.lstrip("-") == "inf":
        where = "" if first.became_nan.user_line == origin.site.user_line else _at(first.became_nan)
        sentences.append(f"The infinity became NaN in {_operation(first.became_nan)}{where}.")
    if (site := origin.site).line != site.user_line:
        sentences.append(f"The operation itself is at {site.line}.")
    if others:
        rest = [_mention(x.origin) for x in others]
        sentences.append(f"More NaN or inf values come from {some_of(rest, 3)}.")
    rows = first.rows.indices if first.rows and first.rows.batch_size == batch_size else ()
    return Fault(
        term,
        kind,
        tuple(params),
        op=None if origin.phase == "input" else site.op.removesuffix("_forward"),
        phase=origin.phase,
        rows=tuple(sorted(rows)) or None,
        message=" ".join(sentences),
        fix=fix_for(first, math.isfinite(value)),
        rank=origin.rank,
        **_place(site),
    )


def kind_of_value(value: float) -> Kind:
    return "nan_value" if math.isnan(value) else "inf_value"


def cut_fault(term: str, cuts: Mapping[str, Cut]) -> Fault:
    if cut := next(iter(cuts.values()), None):
        message = f"The term was cut from the autograd graph by {cut.cause}."
        place = _place(cut.site)
    else:
        message, place = "The term does not depend on any trainable parameter of the model.", {}
    return Fault(term, "no_grad", tuple(cuts), phase="graph", message=message, fix=CUT, **place)


def _describe_origin(origin: Origin) -> str:
    if origin.phase != "input":
        return f"{origin.value} first appeared in {_operation(origin.site)}."
    used = f", and was first used by {origin.site.op}" if origin.site.op else ""
    return f"{origin.value} came from {origin.source}{used}."


def _mention(origin: Origin) -> str:
    rank = "" if origin.rank is None else f" on rank {origin.rank}"
    return f"{origin.source or _operation(origin.site)}{rank}{_at(origin.site)}"


def _operation(site: Site) -> str:
    phase = "backward" if site.is_backward else "forward"
    return f"the {phase} pass of {site.op.removesuffix('_forward')}"


def _at(site: Site) -> str:
    return f" ({site.user_line})" if site.user_line else ""


def _place(site: Site) -> dict[str, Any]:
    file, line = site.user_line or (None, None)
    return {"file": file, "line": line, "module": site.module}
