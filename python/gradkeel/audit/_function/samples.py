"""Wraps the audited function so that it takes and returns flat lists of tensors."""

import contextlib
import functools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradkeel._compat.tensors import has_values
from gradkeel._tracing import (
    Journal,
    RandomState,
    intercepting,
    leaving_unchanged,
    map_tensors,
    reachable_tensors,
    swapping_tensors,
    tensors_in,
)
from gradkeel.audit._function.constants import (
    constants_in,
    converted_like,
    map_constants,
    may_be_indices,
)

FlatFunction = Callable[[Sequence[Tensor]], list[Tensor]]


def is_continuous(tensor: Tensor) -> bool:
    """Whether finite differences apply: the dtype is complex, or a float of more than 8 bits."""
    return (tensor.is_floating_point() and tensor.itemsize > 1) or tensor.is_complex()


def seed_everything(seed: int) -> None:
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


class SampleCall:
    """A function and one example of its arguments.

    Attributes:
        tensors: The dense tensors among the arguments, then a module's parameters and buffers.
        given: How many of ``tensors`` are arguments.
        names: The name of each tensor in messages, such as "input 0".
        wanted: The indices of the tensors whose gradient is checked.
        constants: (name, tensor) pairs for the floats and indices that are not among ``tensors``. A
            caller may append a tensor for each constant, to replace it.
        source: Code that defines ``fn``, if it cannot be imported by name.
        address: The catalog, name and index by which another process can find this sample.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        source: str | None = None,
    ) -> None:
        if isinstance(fn, type) and issubclass(fn, torch.autograd.Function):
            fn = fn.apply
        if not callable(fn):
            raise TypeError(f"fn must be a function; got {type(fn).__name__}")
        self.fn, self.args, self.kwargs, self.source = fn, tuple(args), dict(kwargs or {}), source
        named = {f"input {index}": x for index, x in enumerate(self.args)} | self.kwargs
        found = {
            name if value is tensor else f"{name}[{index}]": tensor
            for name, value in named.items()
            for index, tensor in enumerate(filter(_is_dense, tensors_in(value)))
        }
        # As in gradcheck, marking some inputs leaves out the others.
        continuous = [name for name, tensor in found.items() if is_continuous(tensor)]
        marked = [name for name in continuous if found[name].requires_grad] or continuous
        self.given = len(found)
        if isinstance(fn, nn.Module):
            found |= dict(fn.named_parameters()) | dict(fn.named_buffers())
            marked += [name for name, param in fn.named_parameters() if param.requires_grad]
        if not all(map(has_values, found.values())):
            raise ValueError(
                "the example inputs and a module's parameters must have values, which meta and "
                "fake tensors lack: create them on a real device"
            )
        self.names = list(found)
        self.tensors = [tensor.detach() for tensor in found.values()]
        self.wanted = tuple(self.names.index(name) for name in marked)
        self._bound = fn.keywords if isinstance(fn, functools.partial) else {}
        self._bound = {key: x for key, x in self._bound.items() if key not in self.kwargs}
        self.constants = _named_constants(named, is_bound=False)
        self.constants += _named_constants(self._bound, is_bound=True)
        self._attributes = _index_attributes(fn) if isinstance(fn, nn.Module) else {}
        self.constants += self._attributes.items()
        self.seed = 0
        self.address: tuple[str, str, int] | None = None
        self._start: RandomState | None = None
        self._module = fn if isinstance(fn, nn.Module) else nn.Module()
        self._own = list(found.values())[self.given :]
        self._journal: Journal | None = None
        self._swap = contextlib.ExitStack()
        self._signatures: set[object] = set()
        self._was_new = False

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Have each call in the block start from the present state, and put that back after it.

        A module keeps the tensors of a call until the next one, because a checkpoint reads them
        again in the backward pass. So differentiate a call before you make another.
        """
        roots = {"fn": self.fn, "args": self.args, "kwargs": self.kwargs}
        with (
            torch.inference_mode(False),
            leaving_unchanged(self._module, keeps_grads=True, **roots) as journal,
        ):
            self._journal, self._signatures, self._was_new = journal, set(), False
            try:
                if journal.tensors.has_uncopied:
                    self._find_writes(journal)
                yield
            finally:
                self._journal = None
                self._swap.close()

    def _find_writes(self, journal: Journal) -> None:
        """Trace one call, to save the large tensors that it writes to.

        The other calls run untraced, since a trace is slow and would bypass compiled code.
        """
        with contextlib.suppress(Exception), warnings.catch_warnings(), intercepting(journal.run):
            warnings.simplefilter("ignore")
            self._swap_in(tensors := [tensor.clone() for tensor in self.tensors])
            self.resume(tensors)
        self._swap.close()
        journal.rewind()

    def start_from(self, seed: int) -> None:
        """Have every call draw the same random numbers. This changes the global generators."""
        seed_everything(seed)
        self.seed, self._start = seed, RandomState(self.tensors)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs that are real or complex."""
        if self._journal is None:
            with self.borrowed():
                return self(tensors)
        self.begin(tensors)
        return self.resume(tensors)

    def begin(self, tensors: Sequence[Tensor]) -> None:
        """Go back to the first state, and give a module its part of these tensors."""
        assert self._journal
        self._swap.close()
        # There are thousands of calls. Only a new kind of input is likely to change new objects.
        self._journal.rewind_for_call(is_thorough=self._was_new)
        signature = tuple((x.dtype, x.shape) for x in tensors)
        self._was_new = signature not in self._signatures
        self._signatures.add(signature)
        if self._start:
            self._start.restore()
        self._swap_in(tensors)

    def _swap_in(self, tensors: Sequence[Tensor]) -> None:
        given = dict(zip(map(id, self._own), tensors[self.given : len(self.tensors)], strict=True))
        if len(tensors) > len(self.tensors) and (attributes := self._attributes.values()):
            given |= zip(map(id, attributes), tensors[-len(attributes) :], strict=True)
        if given:
            self._swap.enter_context(swapping_tensors(self._module, lambda x: given.get(id(x), x)))

    def resume(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Call the function without resetting its state or swapping in the module's tensors."""
        args, kwargs = self.arguments(tensors)
        outputs = self.fn(*args, **kwargs)
        found = tensors_in(outputs) or reachable_tensors(outputs)
        found = [x.bfloat16() if x.is_floating_point() and x.itemsize == 1 else x for x in found]
        return [x if _is_dense(x) else _densely(x) for x in found if is_continuous(x)]

    def arguments(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the example with these in the places of its tensors."""
        rest = iter(tensors)

        def filled(value: Any) -> Any:
            if isinstance(value, Tensor):
                return next(rest) if _is_dense(value) else value
            return map_tensors(filled, value) if tensors_in(value) else value

        args, kwargs = tuple(map(filled, self.args)), {x: filled(y) for x, y in self.kwargs.items()}
        if not (stand_ins := list(tensors[len(self.tensors) :])):
            return args, kwargs

        def varied(value: Any, is_bound: bool = False) -> Any:
            return map_constants(
                lambda constant, _: converted_like(constant, stand_ins.pop(0)),
                value,
                is_bound=is_bound,
            )

        args, kwargs = tuple(map(varied, args)), varied(kwargs)
        bound = {x: y for x, y in self._bound.items() if constants_in(y, is_bound=True)}
        return args, kwargs | varied(bound, is_bound=True)

    def name_of(self, index: int) -> str:
        return [*self.names, *(name for name, _ in self.constants)][index]


def _named_constants(arguments: Mapping[str, Any], *, is_bound: bool) -> list[tuple[str, Tensor]]:
    return [(name, x) for name, value in arguments.items() for x in constants_in(value, is_bound)]


def _index_attributes(model: nn.Module) -> dict[str, Tensor]:
    """Return the indices that a module holds without having registered them as buffers."""
    return {
        f"{prefix}.{key}".lstrip("."): value
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if type(value) is Tensor and may_be_indices(value)
    }


def _densely(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return tensor.to_dense()
