"""One traced forward and backward pass of a model, and why a parameter got no gradient in it."""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradkeel._distributed import local
from gradkeel._tracing import (
    Call,
    Cut,
    Journal,
    Line,
    Lineage,
    Locator,
    OutOfStepError,
    Shards,
    Site,
    intercepting,
    is_reentrant,
    leaves_among,
    leaving_unchanged,
    nodes_behind,
    noticing_functions,
    noticing_inner_backwards,
    running_on_shards,
    stored_values,
    tensors_in,
    trainable,
)
from gradkeel.audit._function.case_results import describe
from gradkeel.audit._model.gradients import Reason, Verdicts, of_whole_tensors
from gradkeel.audit._model.unregistered import Unregistered, UnregisteredFinder
from gradkeel.losses import TermsFunction, evaluate, norms_of

_CUTTERS: dict[Any, str] = {
    **dict.fromkeys((Tensor.detach, Tensor.detach_, torch.detach, torch.detach_), "detach"),
    **dict.fromkeys((torch.tensor, Tensor.new_tensor, nn.Parameter), "rewrap"),
    Tensor.data.__get__: "data",  # type: ignore[attr-defined]
    Tensor.tolist: "tolist",
    Tensor.__float__: "item",
}
# These copy the tensors in a list, and pass on a single one as it is.
_CONVERTERS = (torch.as_tensor, torch.asarray)
_HOST_READERS = (Tensor.numpy, Tensor.__array__)


class ParamsByGradient(NamedTuple):
    """The names of the parameters with each kind of gradient.

    Attributes:
        zero_param_signs: For each all-zero parameter with a nonzero gradient, that gradient's sign.
        unregistered: The trainable tensors that are not among the parameters.
        callers: For each parameter with a gradient, the line of user code that called the model.
    """

    absent: dict[str, Reason]
    zero: dict[str, Reason]
    nonfinite: list[str]
    zero_param_signs: dict[str, Tensor]
    unregistered: list[Unregistered]
    callers: dict[str, Line | None]


def trace_gradients(
    model: nn.Module, loss: TermsFunction, shifts: Mapping[str, Tensor]
) -> ParamsByGradient:
    """Run the model with some of its parameters shifted, and leave it as it was.

    All ranks must trace a sharded model together. If one fails, so do all.
    """
    with (
        running_on_shards(model, loss) as shards,
        torch.inference_mode(False),
        torch.enable_grad(),
        leaving_unchanged(model, loss=loss) as journal,
    ):
        found = _Trace(model, loss, journal, Locator(model), shards).run(shifts)
    shards.raise_if_any_failed()
    return found


class _Trace:
    def __init__(
        self,
        model: nn.Module,
        loss: TermsFunction,
        journal: Journal,
        locator: Locator,
        shards: Shards,
    ):
        self._loss, self._finder = loss, UnregisteredFinder(model, loss, locator)
        self._params, self._journal, self._locator = trainable(model), journal, locator
        self._shards, self._twins = shards, shards.twins(self._params)
        self._lineage, self._watcher = Lineage(self._params, self._twins), BackwardWatcher()
        self._unseen = {id(param): name for name, param in self._params.items()}
        self._callers: dict[str, Line | None] = {}
        self._is_forward = True
        self._last_site: Site | None = None
        self._unnumbered: dict[Node, Site | None] = {}  # Such as that of a missing derivative.
        # If the backward pass raises: by leaf id, the reason if the leaf is behind the node that
        # raised, and otherwise None.
        self._failures: dict[int, Reason | None] = {}

    def run(self, shifts: Mapping[str, Tensor]) -> ParamsByGradient:
        with intercepting(self._journal.run, distributed=True):
            for name, shift in shifts.items():
                self._params[name].data.add_(shift)
        with intercepting(self._handle, distributed=True), noticing_functions(self._notice):
            terms = evaluate(partial(self._shards.call, self._loss)).as_plain_tensors()
        self._is_forward = False
        grads = self._backward(terms.total())

        cuts = self._lineage.cuts_to_the_host()
        for term in terms.present.values():
            cuts |= self._lineage.cuts_behind(term)
        by_rank = self._shards.from_all_ranks("its findings", self._judge(grads, cuts))
        whole = of_whole_tensors(list(self._params), by_rank)
        moving = whole.at_zero & whole.nonzero
        signs = {name: _sign(grad) for name, grad in grads.items() if name in moving}
        leaves = self._watcher.leaves()
        # A Parameter that wraps an activation is reported as the cut that it is.
        has_rewrap = any(cut.kind == "rewrap" for cut in cuts.values())
        made_here = set() if has_rewrap else set(filter(self._journal.is_made_here, leaves))
        unregistered = self._finder.among(leaves, made_here)
        callers = {name: self._callers.get(name) for name in grads}
        return ParamsByGradient(
            whole.absent, whole.zero, whole.nonfinite, signs, unregistered, callers
        )

    def _judge(self, grads: dict[str, Tensor], cuts: dict[str, Cut]) -> Verdicts:
        """Classify each parameter's gradient, from this rank's shards and batch only."""
        uses = self._lineage.first_uses()
        at_zero = {name for name, param in self._params.items() if is_zero(param)}
        found = Verdicts({}, {}, [], at_zero, set())
        norms = dict(zip(grads, norms_of(list(grads.values())).tolist(), strict=True))
        for name, param in self._params.items():
            if id(param) in self._failures:
                if reason := self._failures[id(param)]:
                    found.absent[name] = reason
            elif name not in grads:
                found.absent[name] = self._why_absent(name, cuts.get(name), uses.get(name))
            elif not math.isfinite(norms[name]):
                found.nonfinite.append(name)
            elif not is_zero(grads[name]):
                found.nonzero.add(name)
            elif param.numel():
                found.zero[name] = self._stop_before(name) or Reason("unknown")
        return found

    def _backward(self, total: Tensor | None) -> dict[str, Tensor]:
        if total is None:
            return {}
        nodes = nodes_behind(total.grad_fn)
        for leaf in leaves_among(nodes):
            self._journal.set_grad_aside(leaf)
        with contextlib.closing(self._watcher), noticing_inner_backwards(self._watcher.watch):
            self._watcher.watch(None, total)
            if not self._params:
                return {}
            try:
                with intercepting(self._handle, distributed=True):
                    leaves, reentrant = self._journal.leaves, any(map(is_reentrant, nodes))
                    return self._shards.gradients(total, self._params, leaves, reentrant)
            except Exception as error:
                if isinstance(error, OutOfStepError) or not (node := self._watcher.running):
                    raise
                site = self._locator.maker_of(node) or self._unnumbered.get(node)
                reason = Reason("raises", site, describe(error))
                self._failures = dict.fromkeys(map(id, leaves_among(nodes)))
                self._failures |= dict.fromkeys(map(id, leaves_among(nodes_behind(node))), reason)
                return {}

    def _handle(self, call: Call) -> Any:
        site = self._last_site = self._locator.locate(call)
        result = self._journal.run(call)
        self._finder.see(call, site)
        if self._is_forward:
            self._lineage.follow(call, site, result)
            for tensor in call.inputs if torch.is_grad_enabled() else ():
                if name := self._unseen.pop(id(tensor), None):
                    self._callers[name] = self._locator.model_call()
        return result

    def _notice(self, function: Any, args: tuple[Any, ...], result: Any) -> None:
        node = result.grad_fn if isinstance(result, Tensor) else None
        if node and not self._locator.maker_of(node):
            self._unnumbered.setdefault(node, self._last_site)
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            function, args, result = Tensor.data.__get__, args[1:], args[0]  # type: ignore[attr-defined]
        given = args[1:] if function is Tensor.new_tensor else args
        is_conversion = function in _CONVERTERS and not isinstance(given[0], Tensor)
        kind = "tolist" if function in _HOST_READERS else _CUTTERS.get(function)
        if not (kind := "rewrap" if is_conversion else kind):
            return
        if sources := tensors_in(given[0]):
            self._lineage.name_cut(Cut(self._locator.here(kind), kind), sources, result)
        elif type(given[0]) is float:
            self._lineage.note_number(given[0], result)

    def _why_absent(self, name: str, cut: Cut | None, use: Site | None) -> Reason:
        if stop := self._stop_before(name):
            return stop
        if cut:
            return Reason(cut.kind, cut.site, cut.cause)
        return Reason("discarded", use) if use else Reason("unused")

    def _stop_before(self, name: str) -> Reason | None:
        forms = self._params[name], self._twins.get(name, self._params[name])
        if not (stop := next(filter(None, map(self._watcher.stop_before, forms)), None)):
            return None
        site = self._locator.maker_of(stop.node)
        if site and site.function_line:
            site = replace(site, user_line=site.function_line)
        return Reason("zeros" if stop.gave_zeros else "nothing", site, distance=stop.distance)


class Stop(NamedTuple):
    """A node that was given a gradient, and passed on zeros, or nothing."""

    node: Node
    gave_zeros: bool
    distance: int


def is_zero(grad: Tensor) -> bool:
    """Whether every element that this rank holds is zero."""
    own = local(grad)
    values = stored_values(own)
    return not (own.to_dense() if values is None else values).any()


def _sign(grad: Tensor) -> Tensor:
    return (grad if grad.layout == torch.strided else grad.to_dense()).sgn()


class BackwardWatcher:
    """Watches every node behind some tensors, until it is closed.

    Attributes:
        running: The last node to begin.
    """

    def __init__(self) -> None:
        self.running: Node | None = None
        self._parents: dict[Node, list[tuple[Node, int | None]]] = defaultdict(list)
        self._accumulators: dict[int, Node] = {}
        self._passed: dict[Node, list[bool | None]] = {}  # Whether each result was not zero.
        self._reached: set[Node] = set()
        self._watched: set[Node] = set()
        self._hooks = contextlib.ExitStack()

    def watch(self, outer: Node | None, roots: object) -> None:
        """``outer`` is the node that runs this pass inside another, as a checkpoint does."""
        for root in tensors_in(roots):
            if outer and root.grad_fn:
                self._parents[root.grad_fn].append((outer, None))
            for node in nodes_behind(root.grad_fn) - self._watched:
                self._watch(node)

    def leaves(self) -> list[Tensor]:
        """Return the tensors that the watched passes end in."""
        return leaves_among(set(self._accumulators.values()))

    def close(self) -> None:
        self._hooks.close()

    def stop_before(self, param: Tensor) -> Stop | None:
        """Return the nearest node to a parameter that a gradient reached."""
        start = self._accumulators.get(id(param))
        pending, seen = deque([(start, 0)] if start else []), {start}
        while pending:
            node, distance = pending.popleft()
            for parent, place in self._parents[node]:
                if parent in self._reached:
                    passed = False if place is None else self._passed[parent][place]
                    return Stop(parent, passed is not None, distance)
                if parent not in seen:
                    seen.add(parent)
                    pending.append((parent, distance + 1))
        return None

    def _watch(self, node: Node) -> None:
        for leaf in leaves_among({node}):
            self._accumulators[id(leaf)] = node
        for place, (following, _) in enumerate(node.next_functions):
            if following:
                self._parents[following].append((node, place))
        self._watched.add(node)
        self._hooks.enter_context(node.register_prehook(partial(self._begin, node)))
        self._hooks.enter_context(node.register_hook(partial(self._end, node)))

    def _begin(self, node: Node, given: Iterable[Tensor | None]) -> None:
        self.running, self._passed[node] = node, [False] * len(node.next_functions)
        if any(grad is not None and not is_zero(grad) for grad in given):
            self._reached.add(node)

    def _end(self, node: Node, results: Iterable[Tensor | None], _: object) -> None:
        self._passed[node] = [None if grad is None else not is_zero(grad) for grad in results]
