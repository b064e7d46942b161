"""Which parameters a value was computed from, and where each was cut from the autograd graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from gradkeel._compat.call_sites import Site, is_differentiated
from gradkeel._compat.dispatch import Call, tensors_in
from gradkeel._compat.sharding.collectives import is_redistributing, only_waits
from gradkeel._compat.storages import StorageNotes, identity_of, is_view
from gradkeel._compat.tensors import innermost

_PHRASES = {
    "detach": "detach()",
    "alias": "detach() or .data",
    "data": ".data",
    "item": ".item()",
    "tolist": ".tolist()",
    "rewrap": "re-wrapping the value in a new tensor",
    "no_grad": "no_grad()",
    "no_graph": "a backward pass without create_graph=True",
    "checkpoint": "a reentrant checkpoint",
    "function": "{op}, an autograd Function with no tensor argument that requires a gradient",
    "cast": "a cast to an integer or bool dtype",
    "discrete": "{op}, whose result is discrete and so has no gradient",
    "dropped": "{op}, which does not propagate gradients",
}
_DISCRETE = ("cast", "discrete")


class Cut(NamedTuple):
    """Where a gradient stops, and the kind of thing that stops it."""

    site: Site
    kind: str

    @property
    def cause(self) -> str:
        return _PHRASES[self.kind].format(op=self.site.op)


class _Sources(NamedTuple):
    """The parameters that a value was computed from, as bit masks with one bit per parameter.

    Attributes:
        attached: The parameters to which autograd can still send a gradient.
        lost: Each cut, with the parameters whose gradient stops there.
    """

    attached: int = 0
    lost: tuple[tuple[Cut, int], ...] = ()

    def cut_by(self, cut: Cut) -> _Sources:
        """Return the sources after a cut, which takes over all the attached parameters.

        If such a parameter was also cut on another path, that earlier cut did no harm, and is
        dropped.
        """
        earlier = ((own, bits & ~self.attached) for own, bits in self.lost)
        return _Sources(0, tuple(x for x in (*earlier, (cut, self.attached)) if x[1]))


def _merged(several: Iterable[_Sources]) -> _Sources:
    """Combine the sources of several inputs, keeping one cut for each parameter.

    A discrete cut, such as a mask or an index, is the least likely mistake, so other cuts win.
    """
    attached, distinct = 0, {}
    for sources in several:
        attached |= sources.attached
        if sources.lost:
            distinct[id(sources.lost)] = sources.lost
    if len(distinct) < 2:
        return _Sources(attached, next(iter(distinct.values()), ()))
    lost: dict[Cut, int] = {}
    seen = 0
    pairs = (pair for own in distinct.values() for pair in own)
    for cut, bits in sorted(pairs, key=lambda pair: pair[0].kind in _DISCRETE):
        if bits & ~seen:
            lost[cut] = lost.get(cut, 0) | bits & ~seen
            seen |= bits
    return _Sources(attached, tuple(lost.items()))


@dataclasses.dataclass
class _StorageState:
    """The sources of a storage's values.

    An operator's result has no ``grad_fn`` yet when it is intercepted, so whether it is in the
    autograd graph is decided when a later operator uses it.
    """

    sources: _Sources = dataclasses.field(default_factory=_Sources)
    likely_cut: Cut | None = None  # The cut to blame if the tensor then has no grad_fn.
    aliases: dict[int, Cut] = dataclasses.field(
        default_factory=dict
    )  # Detached views, by identity.


class Lineage:
    """Follows the trainable parameters through a forward pass, by value and not by autograd."""

    def __init__(
        self, parameters: Mapping[str, Tensor], twins: Mapping[str, Tensor] | None = None
    ) -> None:
        """``twins`` are other forms of some of the parameters, such as their shards."""
        self._names = list(parameters)
        bits = {name: 1 << index for index, name in enumerate(parameters)}
        forms = [*parameters.items(), *(twins or {}).items()]
        self._bits = {id(param): bits[name] for name, param in forms}
        self._states = StorageNotes[_StorageState]()
        for _, param in forms:  # Several may share a storage.
            state = self._state_of(param)
            state.sources = _Sources(state.sources.attached | self._bits[id(param)])
        self._numbers: dict[object, _Sources] = {}
        self._host_reads: list[_Sources] = []
        self._first_uses: list[tuple[Site, int]] = []
        self._used = 0

    def follow(self, call: Call, site: Site, result: object) -> None:
        """Propagate the sources through an operator that has just run."""
        if call.operator.uses_shape_only or call.is_part or only_waits(call):
            return
        if call.operator.is_view:
            self._follow_view(call, site, result)
        else:
            numbers = (self._read_as(x) for x in call.args if type(x) is float)
            sources = _merged([*(self._sources_of(x, site) for x in call.inputs), *numbers])
            if fresh := sources.attached & ~self._used:
                self._first_uses.append((site, fresh))
                self._used |= fresh
            if isinstance(result, float | int | complex):
                self._read_on_host(sources.cut_by(Cut(site, "item")), result)
            for tensor in call.results(result):
                self._write(tensor, sources, call, site)

    def note_number(self, number: float, tensor: Tensor) -> None:
        """Record a tensor that was created from a Python number."""
        self._state_of(tensor).sources = self._read_as(number)

    def name_cut(self, cut: Cut, inputs: list[Tensor], result: object) -> None:
        """Record a cut by a function, such as ``.data``, that its operators do not identify."""
        if cut.site.in_function and not cut.site.in_checkpoint:
            return
        sources = _merged(self._sources_of(source, cut.site) for source in inputs)
        if not isinstance(result, Tensor):
            self._read_on_host(sources.cut_by(cut), result)
        elif (state := self._state_of(result)) is not self._state_of(inputs[0]):
            state.sources = sources.cut_by(cut)
        elif (
            inputs[0].requires_grad
            or cut.site.in_function
            or not sources.lost
            or result is inputs[0]
        ):
            state.aliases[_identity(result)] = cut

    def cuts_behind(self, value: Tensor | float) -> dict[str, Cut]:
        """Return the parameters that a value came from without a gradient, each with its cut."""
        sources = self._sources_of(value, Site("")) if isinstance(value, Tensor) else _Sources()
        if not any(sources):
            sources = self._read_as(value.item() if isinstance(value, Tensor) else value)
        return self._by_name(sources.lost)

    def cuts_to_the_host(self) -> dict[str, Cut]:
        """Return the parameters behind values that were read into Python, each with its cut."""
        return self._by_name(_merged(reversed(self._host_reads)).lost)

    def first_uses(self) -> dict[str, Site]:
        return {name: site for site, bits in self._first_uses for name in self._names_in(bits)}

    def _follow_view(self, call: Call, site: Site, result: object) -> None:
        source = call.inputs[0]
        state = self._state_of(source)
        cut = state.aliases.get(_identity(source))
        if cut is None and source.requires_grad and not site.in_function:
            # Autograd detaches what it saves, but then nothing uses the alias.
            cut = Cut(site, "alias") if call.operator.name == "detach" else _untracked(call, site)
        for view in tensors_in(result):
            if (own := self._state_of(view)) is not state:  # As of a sparse tensor.
                own.sources = self._sources_of(source, site)
            own.aliases.pop(_identity(view), None)
            if cut:
                own.aliases[_identity(view)] = cut

    def _write(self, tensor: Tensor, sources: _Sources, call: Call, site: Site) -> None:
        if not any(sources) or id(tensor) in self._bits:
            return
        state = self._state_of(tensor)
        is_continuous = tensor.is_floating_point() or tensor.is_complex()
        if not is_continuous and (site.in_checkpoint or not site.in_function):
            kind = "cast" if call.operator.name == "to_copy" else "discrete"
            sources = sources.cut_by(Cut(site, kind))
        likely_cut = state.aliases.get(_identity(tensor)) or self._cut_at(call, site)
        state.sources, state.likely_cut = sources, likely_cut or Cut(site, "dropped")

    def _cut_at(self, call: Call, site: Site) -> Cut | None:
        if not (site.in_function and is_redistributing()):
            return _untracked(call, site)
        # DTensor's own Functions lose no gradient, unless it was lost before or autograd is off.
        earlier = (self._state_of(tensor).likely_cut for tensor in call.inputs)
        return next((x for x in earlier if x and x.kind != "dropped"), Cut(site, "no_grad"))

    def _sources_of(self, tensor: Tensor, user: Site) -> _Sources:
        if bit := self._bits.get(id(tensor)):
            return _Sources(bit)
        state = self._states.get(innermost(tensor))
        if state is None or not state.sources.attached:
            return state.sources if state else _Sources()
        cut = state.aliases.get(_identity(tensor))
        if user.in_function:  # Whether its result is in the graph shows after it.
            return state.sources.cut_by(cut) if cut else state.sources
        if tensor.grad_fn is not None and (cut is None or not is_view(tensor)):
            return state.sources
        likely_cut = state.likely_cut
        # An operator that drops its gradient does not return a leaf that wants one.
        if likely_cut is None or (likely_cut.kind == "dropped" and tensor.requires_grad):
            likely_cut = Cut(user, "rewrap")
        return state.sources.cut_by(cut or likely_cut)

    def _state_of(self, tensor: Tensor) -> _StorageState:
        if (state := self._states.get(own := innermost(tensor))) is None:
            state = self._states[own] = _StorageState()
        return state

    def _read_on_host(self, sources: _Sources, value: object) -> None:
        if sources.lost:
            self._host_reads.append(sources)
            if type(value) is float and not value.is_integer():  # Others turn up by chance.
                self._numbers[value] = sources

    def _read_as(self, number: object) -> _Sources:
        """Python's arithmetic cannot be followed, but a number may come back as it was read."""
        return self._numbers.get(number, _Sources())

    def _by_name(self, lost: Iterable[tuple[Cut, int]]) -> dict[str, Cut]:
        return {name: cut for cut, bits in lost for name in self._names_in(bits)}

    def _names_in(self, bits: int) -> Iterator[str]:
        while bits:
            lowest = bits & -bits
            yield self._names[lowest.bit_length() - 1]
            bits ^= lowest


def _identity(tensor: Tensor) -> int:
    """Identify a DTensor by its local shard, since no operator links the two."""
    return identity_of(innermost(tensor))


def _untracked(call: Call, site: Site) -> Cut | None:
    if site.in_function:
        outside = dataclasses.replace(site, user_line=site.function_line or site.user_line)
        return Cut(outside, "checkpoint" if site.in_checkpoint else "function")
    if is_differentiated(call):
        return None
    return Cut(site, "no_graph" if site.is_backward else "no_grad")
