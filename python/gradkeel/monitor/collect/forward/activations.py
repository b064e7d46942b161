"""The size of each block's output and attention logits, every few steps."""

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradkeel._backends import COLUMNS, is_capturing, measure
from gradkeel._compat.dispatch import tensors_in, unobserved
from gradkeel._compat.modules import OwnHook, is_exporting, is_wrapper, named_modules
from gradkeel._compat.tensors import without_autocast
from gradkeel._dry_run import is_dry_run
from gradkeel._text import dtype_name
from gradkeel.monitor._arrays import Columns, Floats
from gradkeel.monitor._results import MODULE_STATISTICS
from gradkeel.monitor.collect.forward.attention import AttentionWatch
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.sample import Batches, Collector, Ending, Inbox, Sample
from gradkeel.monitor.collect.subsample import own_values

_STEPS_BETWEEN_SAMPLES = 10
_MEASURED = [COLUMNS.index(name) for name in ("norm", "min", "max")]
_LISTS = nn.ModuleList, nn.ModuleDict
# A mask is -inf or the lowest number of its type.
_MASK_SHARE = 0.99


def blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of a model's stacks of layers, and whatever else has parameters."""
    children = [child for child in module.children() if _has_parameters(child)]
    if is_wrapper(module) or not children:
        yield from blocks_in(children[0]) if children else [module]
        return
    for child in children:
        while is_wrapper(child):
            child = next(child.children())
        is_member = isinstance(module, nn.ModuleList)
        if isinstance(child, _LISTS) or (not is_member and _holds_a_stack(child)):
            yield from blocks_in(child)
        else:
            yield child


def _has_parameters(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ParameterList | nn.ParameterDict)
    return not is_container and next(module.parameters(), None) is not None


def _holds_a_stack(module: nn.Module) -> bool:
    def is_stack(x: nn.Module) -> bool:
        members = [child for child in x.children() if any(map(_has_parameters, child.children()))]
        return isinstance(x, nn.ModuleList) or (isinstance(x, nn.Sequential) and len(members) > 1)

    return any(map(is_stack, module.modules()))


class _Reading(Inbox):
    """One forward pass of a block: its output's norm and extremes, and its largest logit."""

    def __init__(self, output: Tensor, logits: list[tuple[Tensor, torch.dtype]]) -> None:
        super().__init__()
        self.row, self.logits = np.full(len(COLUMNS), np.nan), np.full(len(logits), np.nan)
        self.size, self.dtype = output.numel(), output.dtype
        self.logit_dtype = logits[0][1] if logits else output.dtype
        ((_, table),) = measure((output,))
        self.receive(table[0], self.row, slice(None))
        for index, (logit, _) in enumerate(logits):
            self.receive(logit.double() if logit.is_cuda else logit.item(), self.logits, index)


class _Block:
    """The hooks on one block. They stay on it, so that a compiled model is compiled once."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.is_due = False
        self.reading: _Reading | None = None
        # Compiled code cannot ask whether a sample is due, so it writes here at every pass.
        self.compiled = torch.full((3,), math.nan, dtype=torch.float32, device="cpu")
        self._watches: dict[int, AttentionWatch] = {}  # by thread, for DataParallel
        self._handles = [
            module.register_forward_pre_hook(OwnHook(module, self._before)),
            module.register_forward_hook(OwnHook(module, self._after), always_call=True),
        ]

    def start(self, is_due: bool) -> None:
        self.is_due, self.reading = is_due, None
        self._stop_watching()  # Ctrl-C gets past even a hook that is always called.
        if is_due and (device := next(self._module.parameters()).device) != self.compiled.device:
            self.compiled = torch.full_like(self.compiled, math.nan, device=device)

    def remove(self) -> None:
        self._stop_watching()
        for handle in self._handles:
            handle.remove()

    def _before(self, module: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling() or not self.is_due:
            return
        # A reentrant checkpoint trains without gradients, and a frozen block in eval mode.
        if (module.training or torch.is_grad_enabled()) and not (is_dry_run() or is_capturing()):
            self._stop_watching()
            self._watches[threading.get_ident()] = watch = AttentionWatch()
            watch.__enter__()  # type: ignore[no-untyped-call]

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            if module.training and not is_exporting():
                self._after_compiled(output)
        elif (watch := self._stop_watching()) and (first := _first_float(output)) is not None:
            with torch.no_grad(), unobserved(), without_autocast():
                if (values := own_values(first)) is not None:
                    self.reading, self.is_due = _Reading(values.detach(), watch.found), False

    def _after_compiled(self, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        if type(first) is Tensor and first.is_floating_point() and first.numel():
            values = first.detach().float()
            rms = values.square().mean().sqrt()
            self.compiled.copy_(torch.stack([rms, values.amin(), values.amax()]))

    def _stop_watching(self) -> AttentionWatch | None:
        if watch := self._watches.pop(threading.get_ident(), None):
            watch.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        return watch


def _first_float(output: Any) -> Tensor | None:
    return next((x for x in tensors_in(output) if x.is_floating_point()), None)


class Activations(Collector):
    """Adds each block's MODULE_STATISTICS as scalars, and as the subjects of their rule."""

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers)
        names = {id(module): name for name, module in named_modules(layers.model)}
        modules = {
            names[id(module)] or type(module).__name__: module
            for module in blocks_in(layers.model)
            if not isinstance(module, torch.jit.ScriptModule)  # It takes no hooks.
        }
        self._names, self._blocks = tuple(modules), list(map(_Block, modules.values()))
        self._steps = 0
        self.prepare(will_look=True)

    def prepare(self, will_look: bool) -> None:
        self._is_due = will_look and self._steps % _STEPS_BETWEEN_SAMPLES == 0
        for block in self._blocks:
            block.start(self._is_due)

    def see_ending(self, sample: Sample, batches: Batches) -> None:
        self._steps += 1
        if sample.ending is Ending.NEXT_LOOK:
            self.prepare(will_look=True)  # No step is seen, so nothing else would.

    def collect(self, sample: Sample, batches: Batches) -> None:
        if not self._is_due:
            return
        compiled = np.full((len(self._blocks), 3), np.nan)
        for index, block in enumerate(self._blocks):
            if block.reading:
                sample.adopt(block.reading)
            elif not block.compiled.is_meta:
                sample.receive(block.compiled, compiled, index)
        sample.held[self] = [block.reading for block in self._blocks], compiled

    @np.errstate(all="ignore")
    def finish_late(self, sample: Sample) -> None:
        if self not in sample.held:
            return
        readings, table = sample.held[self]
        dtypes = np.full((2, len(readings)), torch.float32)
        logits, is_known = np.full(len(readings), np.nan), ~np.isnan(table[:, 0])
        for index, reading in enumerate(readings):
            if reading:
                table[index] = reading.row[_MEASURED] / (math.sqrt(reading.size), 1, 1)
                dtypes[:, index], is_known[index] = (reading.dtype, reading.logit_dtype), True
                logits[index] = reading.logits.max() if len(reading.logits) else np.nan
        rms, low, high = table.T
        columns: Columns = {"activation_rms": rms, "attention_logit": logits}
        for name, own in zip(("activation_max", "attention_logit"), dtypes, strict=True):
            columns[f"{name}_limit"] = np.array([torch.finfo(dtype).max for dtype in own])
            columns[f"{name}_dtype"] = np.array(list(map(dtype_name, own)))
        columns["activation_max"] = _largest(low, high, columns["activation_max_limit"])
        for index in np.flatnonzero(is_known).tolist():
            for name in MODULE_STATISTICS:
                if name != "attention_logit" or not math.isnan(logits[index]):
                    sample.scalars[f"{name}/{self._names[index]}"] = columns[name].item(index)
        if is_known.any():
            sample.subjects["activation"] = self._names, columns

    def close(self) -> None:
        for block in self._blocks:
            block.remove()


def _largest(low: Floats, high: Floats, limit: Floats) -> Floats:
    largest: Floats = np.maximum(np.abs(high), np.where(-low < _MASK_SHARE * limit, -low, 0))
    return largest
