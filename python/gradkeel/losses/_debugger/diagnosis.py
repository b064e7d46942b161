"""One traced forward pass, and a traced backward pass for each term."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkeel._text import some_of
from gradkeel._tracing import (
    Call,
    Cut,
    Journal,
    Lineage,
    Locator,
    Shards,
    intercepting,
    is_reentrant,
    leaves_among,
    leaving_unchanged,
    nodes_behind,
    running_on_shards,
    sharing_ranks,
    trainable,
)
from gradkeel.losses._debugger.faults import cut_fault, kind_of_value, nonfinite_fault
from gradkeel.losses._debugger.norms import cosine, norms_of, total_norm, whole_norms
from gradkeel.losses._debugger.ranks.reports import shared_report
from gradkeel.losses._debugger.ranks.uneven_terms import UnevenTerms
from gradkeel.losses._debugger.results import Fault, Kind, LossReport, TermHealth
from gradkeel.losses._debugger.stacked_terms import StackedTerms
from gradkeel.losses._debugger.terms import Terms, TermsFunction, evaluate
from gradkeel.losses._debugger.tracer import NonFiniteTracer

Gradients = dict[str, Tensor]


class Diagnosis(NamedTuple):
    report: LossReport
    term_grads: dict[str, Gradients]
    is_scaled: bool  # Whether terms() used a GradScaler, whose factor was left out.


def diagnose(model: nn.Module, terms: TermsFunction, *, is_replay: bool = False) -> Diagnosis:
    """Return each term's gradients and faults, and restore whatever the passes changed.

    A replay restores only the model, because the real pass has already changed the other objects
    that ``terms`` refers to.

    All ranks must diagnose a sharded model together. If one rank raises, all do, except that in a
    replay the ranks that do not need the failed rank continue.
    """
    with (
        running_on_shards(model, terms) as shards,
        _undoing(model, None if is_replay else terms) as journal,
    ):
        diagnosis = _TracedPasses(model, journal, Locator(model), shards).run(terms)
    if not is_replay:
        shards.raise_if_any_failed()
    return diagnosis


def shared_faults(model: nn.Module, terms: TermsFunction) -> list[Fault]:
    """Run a diagnosis and return its faults, from all ranks if the model is sharded."""
    return shared_report(diagnose(model, terms).report, sharing_ranks(model)).faults


def is_finite_at(scale: float, model: nn.Module, terms: TermsFunction) -> bool:
    """Return whether the gradient of the terms' sum is finite under this loss scale."""
    with (
        running_on_shards(model, terms) as shards,
        _undoing(model, None) as journal,
        intercepting(journal.run, distributed=True),
    ):
        if (total := evaluate(partial(shards.call, terms)).total()) is None:
            return True
        reentrant = any(map(is_reentrant, nodes_behind(total.grad_fn)))
        grads = shards.gradients(total * scale, trainable(model), journal.leaves, reentrant)
    return math.isfinite(norms_of(list(grads.values())).max(initial=0))


def unattributed_fault(grads: Collection[tuple[str, Tensor]], why: str, fix: str) -> list[Fault]:
    """Return a fault that names no term, if any of these (name, gradient) pairs is not finite."""
    norms = zip(grads, norms_of([grad for _, grad in grads]).tolist(), strict=True)
    bad = {name: norm for (name, _), norm in norms if not math.isfinite(norm)}
    kind = _kind_of(list(bad.values()))
    return [Fault(None, kind, tuple(bad), message=why, fix=fix)] if bad else []


def _kind_of(norms: list[float]) -> Kind:
    return "nan" if any(map(math.isnan, norms)) else "inf"


@contextlib.contextmanager
def _undoing(model: nn.Module, terms: TermsFunction | None) -> Iterator[Journal]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        leaving_unchanged(model, terms=terms) as journal,
    ):
        yield journal


class _TracedPasses:
    def __init__(self, model: nn.Module, journal: Journal, locator: Locator, shards: Shards):
        self._params = trainable(model)
        self._journal, self._locator, self._shards = journal, locator, shards
        self._tracer = NonFiniteTracer(model, self._locator, shards)
        self._lineage = Lineage(self._params, shards.twins(self._params))
        self._is_scaled = False

    def run(self, function: TermsFunction) -> Diagnosis:
        with intercepting(self._handle, distributed=True):
            terms = evaluate(partial(self._shards.call, function)).as_plain_tensors()
        tensors = {name: x for name, x in terms.present.items() if isinstance(x, Tensor)}
        tracked = {name: x for name, x in tensors.items() if x.requires_grad}
        grads = self._term_gradients(tracked)
        grads |= {name: {} for name in terms.present if name not in grads}
        # A term that only another rank has may still have put NaN in this rank's gradients.
        values = dict.fromkeys(grads, 0.0) | terms.values()
        health = _health(values, grads)
        faults = []
        for name in dict.fromkeys([*terms.present, *grads]):
            term = terms.present.get(name, 0.0)
            if fault := self._nonfinite_fault(name, term, health[name], grads[name]):
                faults.append(fault)
            elif name in terms.present and not (
                name in tracked and (grads[name] or _trains_another_model(tracked[name]))
            ):
                faults.append(cut_fault(name, self._cuts_behind(term, values[name])))
        health = {name: health[name] for name in terms.present}
        unreached = tuple(x for x in self._params if all(x not in own for own in grads.values()))
        report = LossReport(faults, health, terms.absent, unreached, self._notes(terms, unreached))
        return Diagnosis(report, grads, self._is_scaled)

    def _term_gradients(self, terms: dict[str, Tensor]) -> dict[str, Gradients]:
        uneven = UnevenTerms(terms, self._params, self._shards)
        if uneven.is_needed:
            return {name: uneven.gradients(name, self._differentiate) for name in uneven.names}
        stacks, grads = StackedTerms(terms.values(), self._differentiate), {}
        for name, scalar in terms.items():
            with stacks.separating(scalar):
                grads[name] = self._differentiate(scalar)
        return grads

    def _handle(self, call: Call) -> Any:
        site = self._locator.locate(call)
        is_scaling = site.maker and site.maker.in_scaler and call.operator.name == "mul"
        if is_scaling and not call.is_distributed:
            self._is_scaled = True
            call = call.replacing(lambda x: torch.ones_like(x) if x is call.args[1] else x)
        result = self._tracer.run(call, site, self._journal.run)
        if not site.is_backward:
            self._lineage.follow(call, site, result)
        return result

    def _differentiate(self, term: Tensor) -> Gradients:
        if not self._params:
            return {}
        nodes = nodes_behind(term.grad_fn)
        for leaf in leaves_among(nodes):
            self._journal.set_grad_aside(leaf)
        with intercepting(self._handle, distributed=True):
            reentrant = any(map(is_reentrant, nodes))
            return self._shards.gradients(term, self._params, self._journal.leaves, reentrant)

    def _cuts_behind(self, term: Tensor | float, value: float) -> dict[str, Cut]:
        """Return where each parameter's path to the term was cut.

        A nonzero term with no known cut may come from ``.item()`` or a similar read. A constant
        zero is taken for a term that is switched off.
        """
        if not (cuts := self._lineage.cuts_behind(term)) and value:
            cuts = self._lineage.cuts_to_the_host()
        return {name: cuts[name] for name in self._params if name in cuts}

    def _nonfinite_fault(
        self, name: str, term: Tensor | float, health: TermHealth, grads: Gradients
    ) -> Fault | None:
        """Return a fault if the term's gradient is not finite, or else if its value is not."""
        bad = {key: norm for key, norm in health.param_norms.items() if not math.isfinite(norm)}
        tensors = [grads[key] for key in bad]
        # If only other ranks hold bad shards, those ranks report the cause.
        if not all(map(math.isfinite, norms_of(tensors))):
            kind = _kind_of(list(bad.values()))
        elif isinstance(term, Tensor) and not math.isfinite(health.value):
            kind, tensors, bad = kind_of_value(health.value), [term], {}
        else:
            return None
        blames = [blame for tensor in tensors for blame in self._tracer.blames_in(tensor)]
        batch_size = self._tracer.batch.reported_size
        return nonfinite_fault(name, health.value, kind, list(bad), blames, batch_size)

    def _notes(self, terms: Terms, unreached: tuple[str, ...]) -> tuple[str, ...]:
        notes = [
            f"Term {name!r} is the Python number {term}, which cannot be traced. Return a tensor "
            "to find out where the value came from."
            for name, term in terms.present.items()
            if isinstance(term, float) and not math.isfinite(term)
        ]
        cuts: dict[str, Cut] = {}
        for term in terms.present.values() if unreached else ():
            cuts |= self._lineage.cuts_behind(term)
        by_cut = defaultdict(list)
        for name in unreached:
            if cut := cuts.get(name):
                by_cut[cut.cause, cut.site.user_line].append(name)
        for (cause, line), names in by_cut.items():
            notes.append(
                f"These parameters are used, but get no gradient because of {cause} ({line}): "
                f"{some_of(names)}."
            )
        return tuple(notes)


def _trains_another_model(term: Tensor) -> bool:
    return any(isinstance(x, nn.Parameter) for x in leaves_among(nodes_behind(term.grad_fn)))


def _health(values: dict[str, float], grads: dict[str, Gradients]) -> dict[str, TermHealth]:
    health = {}
    for name, own in grads.items():
        norms = whole_norms(list(own.values())).tolist()
        by_param = dict(zip(own, norms, strict=True))
        health[name] = TermHealth(values[name], total_norm(norms), by_param, {})
    for first, second in itertools.combinations(health, 2):
        both_norms = health[first].grad_norm, health[second].grad_norm
        between = cosine(grads[first], grads[second], both_norms)
        health[first].cosines[second] = health[second].cosines[first] = between
    return health
