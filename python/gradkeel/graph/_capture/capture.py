"""capture_graph."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkeel._arguments import check_flag
from gradkeel._compat.call_sites import calling_line
from gradkeel._compat.optimizers import run_eagerly
from gradkeel._compat.tensors import has_values
from gradkeel._errors import warn
from gradkeel._tracing import (
    NEEDS_VALUES,
    Journal,
    Locator,
    bypassing,
    eagerly,
    faking,
    find_wrappers,
    intercepting,
    leaving_unchanged,
    map_tensors,
    measure_peak,
    module_behind,
    named_modules,
    named_tensors,
    noticing_host_reads,
    reachable_tensors,
    without_accumulation_hooks,
)
from gradkeel.graph._capture.optimizers import StandIn, checked_optimizer
from gradkeel.graph._capture.recorder import Recorder
from gradkeel.graph._capture.storages import StorageTracker
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import Module


class NeedsValuesError(ValueError):
    """The model cannot run on fake tensors."""


@run_eagerly
def capture_graph(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Optimizer | None = None,
    fake: bool = False,
    profile: bool = False,
) -> Graph:
    """Run a model, and return a graph of every operator that it called.

    The model runs in its current train or eval mode, and under the caller's ``no_grad`` or
    ``autocast``. Afterwards, whatever the run changed is restored, including an optimizer's step. A
    warning names any object that cannot be restored.

    Args:
        model: A module, one of its methods, or any function of tensors.
        args: The model's positional arguments as a tuple or list, or its only argument.
        kwargs: The model's keyword arguments.
        backward: Whether to capture the backward pass too. This enables gradients even under
            ``no_grad``.
        loss: A function that takes the model's output and returns a scalar loss. By default, the
            loss is the sum of the first tensor in the output.
        optimizer: An optimizer whose step is captured too, which implies ``backward=True``. Its
            state is counted from the start, as in every step but the first. A copy of the optimizer
            takes the step, so yours is not changed.
        fake: Whether to run on fake tensors, which have shapes but no data, so that nothing is
            computed or allocated. A model or an input on the meta device implies this.
        profile: Whether to run the model twice more, to measure each node's time and the
            allocator's peak memory. This needs real tensors.

    Returns:
        The graph, which you can pass to :func:`~gradkeel.analyze_graph`.

    Example:
        >>> graph = capture_graph(torch.nn.Linear(4, 2), torch.ones(8, 4))
        >>> [(node.op, node.shape, node.matmul_flops) for node in graph]
        [('t', (4, 2), 0), ('addmm', (8, 2), 128)]
    """
    for name, flag in (("backward", backward), ("fake", fake), ("profile", profile)):
        check_flag(name, flag)
    call = ModelCall.checked(model, args, kwargs, backward or optimizer is not None, loss)
    fake = fake or lacks_values(call.module, (call.args, call.kwargs))
    if fake and profile:
        raise ValueError(
            "profile=True needs real tensors, because nothing is computed on fake or meta tensors: "
            "leave out profile=True, or use a real device and fake=False"
        )
    return capture_call(
        call, None if optimizer is None else checked_optimizer(optimizer), fake, profile
    )


def capture_call(
    call: "ModelCall", optimizer: Optimizer | None, fake: bool, profile: bool = False
) -> Graph:
    peak = None
    with contextlib.ExitStack() as contexts:
        if call.backward:
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.enable_grad())
        contexts.enter_context(bypassing(find_wrappers(call.module)))
        roots = {"function": call.function, "args": call.args, "kwargs": call.kwargs}
        journal = contexts.enter_context(
            leaving_unchanged(call.module, keeps_grads=not call.backward, **roots, loss=call.loss)
        )
        convert = contexts.enter_context(_faking(call.module)) if fake else _detaching()
        call = call.on(convert)
        stand_in = StandIn(optimizer, convert, journal) if optimizer else None
        recorder = _record(call, journal, stand_in, profile)
        if profile:
            journal.rewind()
            with eagerly():
                peak = measure_peak(lambda: _run_unrecorded(call, journal, stand_in))
            journal.rewind()
            recorder = _faster_of(recorder, _record(call, journal, stand_in, profile))
    if fake and (stepped := journal.optimizers[bool(stand_in) :]):
        warn(
            f"the graph may lack the step of {type(stepped[0]).__name__}, because the optimizer "
            "holds the real parameters, which get no gradients in a run on fake tensors: pass the "
            "optimizer as optimizer=, or capture with fake=False"
        )
    nodes, values = recorder.finish()
    return Graph()._build(nodes, values, _modules(call, recorder.storages), peak)


def lacks_values(model: nn.Module, inputs: object) -> bool:
    tensors = (*model.parameters(), *model.buffers(), *reachable_tensors(inputs))
    return not all(map(has_values, tensors))


@dataclass(frozen=True)
class ModelCall:
    function: Callable[..., Any]
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    loss: Callable[[Any], Tensor] | None

    @staticmethod
    def checked(model: Any, args: Any, kwargs: Any, backward: bool, loss: Any) -> "ModelCall":
        if not callable(model) or isinstance(model, type):
            raise TypeError(f"model must be a module or a function; got {model!r}")
        if not (kwargs is None or isinstance(kwargs, Mapping)):
            raise TypeError(f"kwargs must be a dict; got {type(kwargs).__name__}")
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss must be a function of the output; got {type(loss).__name__}")
        module = module_behind(model)
        args = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
        return ModelCall(model, module, args, dict(kwargs or {}), backward, loss)

    def inputs(self) -> dict[str, Tensor]:
        named = {f"args[{index}]": x for index, x in enumerate(self.args)} | self.kwargs
        return {
            name + (f".{index}" if index else ""): tensor
            for name, value in named.items()
            for index, tensor in enumerate(reachable_tensors(value))
        }

    def on(self, convert: Callable[[Tensor], Tensor]) -> "ModelCall":
        """Return the same call on converted tensors. Other arguments keep their identity."""

        def converted(value: Any) -> Any:
            is_same = all(convert(tensor) is tensor for tensor in reachable_tensors(value))
            return value if is_same else map_tensors(convert, value)

        kwargs = {key: converted(value) for key, value in self.kwargs.items()}
        return replace(self, args=tuple(map(converted, self.args)), kwargs=kwargs)

    def forward(self) -> tuple[Any, Tensor | None]:
        """Return the output, and the loss if there is one."""
        output = self.function(*self.args, **self.kwargs)
        return output, self._scalar(output) if self.backward or self.loss else None

    def run(self, journal: Journal, recorder: Recorder | None = None) -> None:
        output, scalar = self.forward()
        if recorder:
            recorder.end_forward(output, scalar, self.module)
        del output  # What is still alive after this, autograd has saved.
        if self.backward and scalar is not None:
            with without_accumulation_hooks(journal.leaves):
                scalar.backward()

    def _scalar(self, output: Any) -> Tensor:
        if self.loss:
            scalar = self.loss(output)
        elif tensors := reachable_tensors(output):
            scalar = tensors[0].sum()
        else:
            kind = type(output).__name__
            raise ValueError(
                f"found no tensor in the output (of type {kind}) to use as the loss: pass loss=, a "
                "function that takes the output and returns a scalar tensor"
            )
        if not isinstance(scalar, Tensor) or scalar.numel() != 1:
            got = f"shape {tuple(scalar.shape)}" if isinstance(scalar, Tensor) else repr(scalar)
            raise ValueError(f"loss must return a tensor with one element; got {got}")
        if self.backward and not scalar.requires_grad:
            default = (
                ". The loss is the sum of the first tensor in the output unless you pass loss="
            )
            raise ValueError(
                "cannot capture a backward pass, because the loss depends on nothing that requires "
                "a gradient" + ("" if self.loss else default)
            )
        return scalar


def _record(
    call: ModelCall, journal: Journal, stand_in: StandIn | None, is_timed: bool
) -> Recorder:
    recorder = Recorder(Locator(call.module, caller=calling_line()), journal, is_timed)
    recorder.scalars.add([*call.args, *call.kwargs.values()])
    recorder.storages.add_model(call.module, call.inputs())
    with intercepting(recorder.run), noticing_host_reads(recorder.read_on_host):
        call.run(journal, recorder)
    if stand_in:
        stand_in.record(recorder)
    recorder.end_pass(journal.leaves)
    return recorder


def _run_unrecorded(call: ModelCall, journal: Journal, stand_in: StandIn | None) -> None:
    call.run(journal)
    if stand_in:
        stand_in.step()


def _faster_of(first: Recorder, second: Recorder) -> Recorder:
    """Give each node the shorter of its two times, since noise and a cold start only add time."""
    if [node["op"] for node in first.nodes] == [node["op"] for node in second.nodes]:
        for earlier, node in zip(first.nodes, second.nodes, strict=True):
            node["time"] = node["time"] and min(node["time"], earlier["time"])
    return second


def _detaching() -> Callable[[Tensor], Tensor]:
    """Return a function that takes an input out of the caller's own autograd graph."""
    made: dict[int, Tensor] = {}  # A tensor that is passed twice stays one.

    def detached(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is None:
            return tensor
        return made.setdefault(id(tensor), tensor.detach().requires_grad_().clone())

    return detached


@contextlib.contextmanager
def _faking(model: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    try:
        with faking(model) as fake:
            yield fake
    except NEEDS_VALUES as error:
        raise NeedsValuesError(
            f"the model needs the values of a tensor in {error.func}, but fake tensors have no "
            "values: use fake=False, with the model and its inputs on a real device"
        ) from error


def _modules(call: ModelCall, storages: StorageTracker) -> list[Module]:
    model, counts = call.module, storages.packed_parameters()
    counts[""] += storages.stray_parameters
    for name, param in named_tensors(model).items():
        counts[name.rpartition(".")[0]] += param.numel()
    # A wrapper and the module in it share a path. The inner module comes later, so it wins.
    types = {path: type(module).__name__ for path, module in named_modules(model)}
    if type(model) is nn.Module:
        types[""] = getattr(call.function, "__name__", "function")
    return [Module(path, kind, counts[path]) for path, kind in types.items()]
