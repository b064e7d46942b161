"""One traced forward pass, and a traced backward pass for each term."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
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
    gradients,
    intercepting,
    is_reentrant,
    leaves_among,
    leaving_unchanged,
    nodes_behind,
    refuse_shards,
    trainable,
)
from gradkeel.losses._debugger.faults import cut_fault, kind_of_value, nonfinite_fault
from gradkeel.losses._debugger.norms import cosine, norms_of, total_norm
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
    """Return what each term does to the gradient, and leave everything as it was.

    A replay puts back only the model: the real pass has already changed what ``terms`` refers to.
    """
    with _undoing(model, None if is_replay else terms) as journal:
        return _TracedPasses(model, journal, Locator(model)).run(terms)


def is_finite_at(scale: float, model: nn.Module, terms: TermsFunction) -> bool:
    """Return whether the gradient of the terms' sum is finite under this loss scale."""
    with _undoing(model, None) as journal, intercepting(journal.run):
        if (total := evaluate(terms).total()) is None:
            return True
        params = list(trainable(model).values())
        reentrant = any(map(is_reentrant, nodes_behind(total.grad_fn)))
        grads = gradients(total * scale, params, journal.leaves, reentrant)
    return math.isfinite(norms_of([grad for grad in grads if grad is not None]).max(initial=0))


def unattributed_fault(grads: Gradients, why: str, fix: str) -> list[Fault]:
    """Return a fault if any of these gradients is not finite."""
    norms = zip(grads, norms_of(list(grads.values())).tolist(), strict=True)
    bad = {name: norm for name, norm in norms if not math.isfinite(norm)}
    kind = _kind_of(list(bad.values()))
    return [Fault(None, kind, tuple(bad), message=why, fix=fix)] if bad else []


def _kind_of(norms: list[float]) -> Kind:
    return "nan" if any(map(math.isnan, norms)) else "inf"


@contextlib.contextmanager
def _undoing(model: nn.Module, terms: TermsFunction | None) -> Iterator[Journal]:
    refuse_shards(model)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        leaving_unchanged(model, terms=terms) as journal,
    ):
        yield journal


class _TracedPasses:
    def __init__(self, model: nn.Module, journal: Journal, locator: Locator) -> None:
        self._params = trainable(model)
        self._journal, self._locator = journal, locator
        self._tracer = NonFiniteTracer(model, self._locator)
        self._lineage = Lineage(self._params)
        self._is_scaled = False

    def run(self, function: TermsFunction) -> Diagnosis:
        with intercepting(self._handle):
            terms = evaluate(function)
        tensors = {name: x for name, x in terms.present.items() if isinstance(x, Tensor)}
        tracked = {name: x for name, x in tensors.items() if x.requires_grad}
        stacks = StackedTerms(tracked.values(), self._differentiate)
        grads: dict[str, Gradients] = {name: {} for name in terms.present}
        for name, scalar in tracked.items():
            with stacks.separating(scalar):
                grads[name] = self._differentiate(scalar)

        health = _health(values := terms.values(), grads)
        faults = []
        for name, term in terms.present.items():
            if fault := self._nonfinite_fault(name, term, health[name], grads[name]):
                faults.append(fault)
            elif not (grads[name] or (name in tracked and _trains_another_model(tracked[name]))):
                faults.append(cut_fault(name, self._cuts_behind(term, values[name])))
        unreached = tuple(x for x in self._params if all(x not in own for own in grads.values()))
        report = LossReport(faults, health, terms.absent, unreached, self._notes(terms, unreached))
        return Diagnosis(report, grads, self._is_scaled)

    def _handle(self, call: Call) -> Any:
        site = self._locator.locate(call)
        if site.maker and site.maker.in_scaler and call.operator.name == "mul":
            self._is_scaled = True
            call = call.replacing(lambda x: torch.ones_like(x) if x is call.args[1] else x)
        result = self._tracer.run(call, site, self._journal.run)
        if not site.is_backward:
            self._lineage.follow(call, site, result)
        return result

    def _differentiate(self, term: Tensor) -> Gradients:
        if not self._params:
            return {}
        nodes, params = nodes_behind(term.grad_fn), list(self._params.values())
        for leaf in leaves_among(nodes):
            self._journal.set_grad_aside(leaf)
        with intercepting(self._handle):
            found = gradients(term, params, self._journal.leaves, any(map(is_reentrant, nodes)))
        return {name: x for name, x in zip(self._params, found, strict=True) if x is not None}

    def _cuts_behind(self, term: Tensor | float, value: float) -> dict[str, Cut]:
        """A plain zero stands for a term that is switched off, and comes from no read."""
        if not (cuts := self._lineage.cuts_behind(term)) and value:
            cuts = self._lineage.cuts_to_the_host()
        return {name: cuts[name] for name in self._params if name in cuts}

    def _nonfinite_fault(
        self, name: str, term: Tensor | float, health: TermHealth, grads: Gradients
    ) -> Fault | None:
        """Trace the term's gradient if that is not finite, or else its value if that is not."""
        bad = {key: norm for key, norm in health.param_norms.items() if not math.isfinite(norm)}
        if bad:
            kind, tensors = _kind_of(list(bad.values())), [grads[key] for key in bad]
        elif isinstance(term, Tensor) and not math.isfinite(health.value):
            kind, tensors = kind_of_value(health.value), [term]
        else:
            return None
        blames = [blame for tensor in tensors for blame in self._tracer.blames_in(tensor)]
        batch_size = self._tracer.batch.reported_size
        return nonfinite_fault(name, health.value, kind, list(bad), blames, batch_size)

    def _notes(self, terms: Terms, unreached: tuple[str, ...]) -> tuple[str, ...]:
        notes = [
            f"Term {name!r} is the Python number {term}. Return a tensor to have it traced."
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
            notes.append(f"Used without a gradient, because of {cause} ({line}): {some_of(names)}.")
        return tuple(notes)


def _trains_another_model(term: Tensor) -> bool:
    return any(isinstance(x, nn.Parameter) for x in leaves_among(nodes_behind(term.grad_fn)))


def _health(values: dict[str, float], grads: dict[str, Gradients]) -> dict[str, TermHealth]:
    health = {}
    for name, own in grads.items():
        norms = norms_of(list(own.values())).tolist()
        by_param = dict(zip(own, norms, strict=True))
        health[name] = TermHealth(values[name], total_norm(norms), by_param, {})
    for first, second in itertools.combinations(health, 2):
        both_norms = health[first].grad_norm, health[second].grad_norm
        between = cosine(grads[first], grads[second], both_norms)
        health[first].cosines[second] = health[second].cosines[first] = between
    return health
