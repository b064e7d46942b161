"""Gradients that zero_grad() clears too seldom, or too soon.

A step's gradients cannot show either. So hooks watch the backward passes of a few steps, and only
on layers that are suspect: a loop that sets its gradients to None gets no hook.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gradkeel._backends import is_capturing
from gradkeel._compat.optimizers import run_eagerly
from gradkeel._compat.tensors import version_of
from gradkeel._distributed import is_distributed
from gradkeel._dry_run import is_dry_run
from gradkeel.monitor._arrays import has_any
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.sample import Batches, Collector, Ending, Inbox, Sample
from gradkeel.monitor.collect.subsample import evenly_spaced, own_values

# In each cycle of steps, this many are probed, and a layer is uncleared if half of those were.
_CYCLE, PROBED_STEPS = 25, 4
# A layer that has had no gradient for this many steps is probed, ahead of its alert.
_FIRST_IDLE_PROBE, _LAST_IDLE_PROBE = 3, 7


class _Probe:
    """Watches one layer's gradient through the backward passes between two steps.

    Attributes:
        was_kept: Whether it was non-zero before every pass, or None if there was no pass.
        was_given: Whether it was non-zero after any.
    """

    def __init__(self, param: Tensor, needs_step: bool) -> None:
        self._param = param
        self._weights_version = version_of(param) if needs_step else None
        self._grad_version = None if param.grad is None else version_of(param.grad)
        self._before: Tensor | bool | None = None
        self.was_kept: Tensor | bool | None = None
        self.was_given: Tensor | bool = False
        # The parameter owns the hooks, which must not keep it alive.
        before, after = weakref.WeakMethod(self._see_before), weakref.WeakMethod(self._see_after)
        self._handles = [
            param.register_hook(_hook_calling(before)),
            param.register_post_accumulate_grad_hook(_hook_calling(after)),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _see_before(self) -> None:
        self._before = _is_nonzero(self._param.grad)  # autograd.grad() comes here, and no further.

    def _see_after(self) -> None:
        grad, before, self._before = self._param.grad, self._before, None
        if before is None:
            # FSDP2 adds to a shard by itself, which leaves the version of the DTensor as it is.
            before = is_distributed(grad) and version_of(grad) == self._grad_version
        self.was_given = _is_nonzero(grad) | self.was_given
        if self._weights_version != version_of(self._param):
            # Another loss may pass through a layer before zero_grad(), as in a GAN.
            self.was_kept = before if self.was_kept is None else before & self.was_kept


def _hook_calling(method: "weakref.WeakMethod[Any]") -> Any:
    @run_eagerly
    def hook(_: Tensor) -> None:
        if (function := method()) and not (is_dry_run() or is_capturing()):
            function()

    return unserializable_hook(hook)


@torch.no_grad()
def _is_nonzero(grad: Tensor | None) -> Tensor | bool:
    if grad is None:
        return False
    if grad.is_sparse:
        return grad.coalesce().values().any()
    values = own_values(grad)
    return False if values is None else evenly_spaced(values).any()


class Clearing(Collector):
    """Adds ``uncleared_steps``, ``is_discarded`` and ``lost_steps``, while they hold anywhere."""

    def __init__(self, layers: Layers) -> None:
        self._layers, count = layers, len(layers.params)
        self._steps = 0
        self._earlier: list[tuple[weakref.ref[Tensor], int] | None] = []
        self._suspects: list[int] = []
        self._probes: dict[int, _Probe] = {}
        self._is_probing = self._ends_cycle = False
        self._lost_steps = 0
        self._idle, self._kept, self._given = np.zeros((3, count))
        self.memory = {key: np.zeros(count) for key in ("uncleared_steps", "is_discarded")}

    def see_step_begin(self, sample: Sample) -> None:
        """One layer will do, because zero_grad() clears them all."""
        if len(layers := np.flatnonzero(sample.has_gradient & self._layers.is_optimized)):
            is_kept = np.ones(1)
            sample.receive(_is_nonzero(sample.params[layers[-1]].grad), is_kept, 0)
            sample.last_look = int(layers[-1]), is_kept

    def finish_late(self, sample: Sample) -> None:
        if sample.last_look:
            layer, is_kept = sample.last_look
            is_lost = not is_kept[0] and sample.columns["zero_fraction"][layer] < 0.5
            is_lost = is_lost and np.isfinite(sample.columns["norm"]).all()
            self._lost_steps = self._lost_steps + 1 if is_lost else 0
            if self._lost_steps:
                sample.late_columns["lost_steps"] = self._lost_steps * sample.has_gradient

    def see_ending(self, sample: Sample, batches: Batches) -> None:
        if sample.ending is not Ending.STEP and self._layers.optimizer is not None:
            return
        phase, self._steps = self._steps % _CYCLE, self._steps + 1
        if phase == 0:
            self._earlier = [
                None if (grad := _gradient_of(x)) is None else (weakref.ref(grad), version_of(x))
                for x in sample.params
            ]
        elif phase == 1:
            self._suspects = [i for i, x in enumerate(sample.params) if self._is_suspect(i, x)]
        self._is_probing, self._ends_cycle = 1 <= phase <= PROBED_STEPS, phase == PROBED_STEPS

    def _is_suspect(self, layer: int, param: Tensor) -> bool:
        """Whether it still has the tensor that the last step used, be that zeroed or not."""
        if not (earlier := self._earlier[layer]) or (grad := _gradient_of(param)) is None:
            return False
        # A layer that no optimizer steps has an alert of its own.
        is_stepped = self._layers.is_optimized[layer] or version_of(param) != earlier[1]
        # With create_graph=True, or into a sparse gradient, autograd adds out of place.
        return bool(is_stepped) and (grad is earlier[0]() or grad.requires_grad or grad.is_sparse)

    def prepare(self, will_look: bool) -> None:
        self.close()
        if not will_look:
            return
        layers = set(self._suspects if self._is_probing else ())
        if has_any(idle := self._idle):
            layers.update(np.flatnonzero((idle >= _FIRST_IDLE_PROBE) & (idle <= _LAST_IDLE_PROBE)))
        params, needs_step = self._layers.params, self._layers.optimizer is None
        self._probes = {
            layer: _Probe(params[layer], needs_step)
            for layer in layers
            if params[layer].requires_grad and own_values(params[layer]) is not None
        }

    def collect(self, sample: Sample, batches: Batches) -> None:
        findings = np.zeros((2, len(sample.params))) if self._probes else None
        for layer, probe in self._probes.items():
            _receive(sample, probe, findings, layer)
        sample.held[self] = findings, self._is_probing, self._ends_cycle

    def finish(self, sample: Sample) -> None:
        findings, is_probing, ends_cycle = sample.held[self]
        uncleared, is_discarded = self.memory["uncleared_steps"], self.memory["is_discarded"]
        is_idle = ~sample.has_gradient | (sample.columns["norm"] == 0)
        is_idle &= sample.is_watched
        if has_any(is_idle) or has_any(self._idle) or has_any(is_discarded):
            self._idle = (self._idle + 1) * is_idle
            self._given = (self._given + (0 if findings is None else findings[1])) * is_idle
            is_discarded[:] = is_idle & ((is_discarded > 0) | (self._given >= 2))
            sample.columns["is_discarded"] = is_discarded > 0
        if is_probing and findings is not None:
            self._kept += findings[0]
        if ends_cycle:
            uncleared[:] = np.minimum(self._kept, PROBED_STEPS) * (2 * self._kept >= PROBED_STEPS)
            self._kept.fill(0)
        if has_any(uncleared):
            sample.columns["uncleared_steps"] = uncleared

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].remove()


def _gradient_of(param: Tensor) -> Tensor | None:
    return param.grad if param.requires_grad and param.is_leaf else None


def _receive(inbox: Inbox, probe: _Probe, findings: Any, layer: int) -> None:
    inbox.receive(False if probe.was_kept is None else probe.was_kept, findings, (0, layer))
    inbox.receive(probe.was_given, findings, (1, layer))
