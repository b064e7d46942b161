"""Running a case forward and backward."""

import contextlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from gradkeel._tracing import (
    intercepting,
    is_reentrant,
    leaves_among,
    leaving_unchanged,
    nodes_behind,
    with_written_gradients,
)
from gradkeel.audit._function.cases import Case, fitted, lay_out, uniform
from gradkeel.audit._function.samples import FlatFunction

Vector = NDArray[np.float64]
Gradients = dict[int, Tensor | None]  # By the index of the input.


def as_vector(tensors: Sequence[Tensor]) -> Vector:
    """Return a copy of all their numbers, a complex one as two."""
    parts = []
    for tensor in tensors:
        dense = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        parts.append((torch.view_as_real(dense) if dense.is_complex() else dense).double().numpy())
    return np.concatenate([part.ravel() for part in parts]) if parts else np.zeros(0)


def from_vector(vector: Vector, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo ``as_vector``."""
    parts = torch.tensor(vector).split([x.numel() * (1 + x.is_complex()) for x in like])
    return [
        (torch.complex(part[::2], part[1::2]) if x.is_complex() else part).reshape(x.shape).to(x)
        for part, x in zip(parts, like, strict=True)
    ]


def vector_of(grad: Tensor | None, like: Tensor) -> Vector:
    return as_vector([torch.zeros_like(like) if grad is None else grad])


def l2_norm(vector: Vector) -> float:
    largest = float(np.abs(vector).max(initial=0))
    return largest * float(np.linalg.norm(vector / largest)) if 0 < largest < math.inf else largest


def typical_size(tensor: Tensor) -> float:
    """Return the root mean square of the finite elements, or 1 if they are all zero."""
    values = as_vector([tensor])
    values = values[np.isfinite(values)]
    return l2_norm(values) / math.sqrt(max(len(values), 1)) or 1.0


class Pass:
    """A forward pass that has run, and incoming gradients for it.

    Attributes:
        used: The indices of the outputs that require a gradient, or of all outputs if none does.
        incoming: A gradient for each used output, which is zero where the output is not finite.
        has_inner_backward: Whether the backward pass wrote to ``.grad`` by calling ``backward()``
            itself.
        returned: The last gradients as autograd returned them, which may alias the function's
            buffers.
    """

    def __init__(
        self, function: FlatFunction, case: Case, seed: int, *, uses_all: bool = False
    ) -> None:
        self.function, self.case, self.seed = function, case, seed
        tensors = enumerate(case.tensors)
        self.leaves = [x.detach().requires_grad_(index in case.wanted) for index, x in tensors]
        self.inputs = [lay_out(x, case.layout_of(index)) for index, x in enumerate(self.leaves)]
        with _autocast(case):
            self.every_output = outputs = function(self.inputs)
        self.returned: Gradients = {}
        self.has_sparse_gradient = self.has_inner_backward = False
        tracked = [index for index, x in enumerate(outputs) if x.requires_grad]
        self.used = tracked if tracked and not uses_all else list(range(len(outputs)))
        self.used = self.used if case.only_output is None else [case.only_output]
        self.outputs = [outputs[index] for index in self.used]
        self.values = as_vector(self.outputs)
        self.is_finite = bool(np.isfinite(self.values).all())
        generator = torch.Generator().manual_seed(seed + 7919 * case.draw)
        self.incoming = [_incoming(x, case.grad_layout, generator) for x in self.outputs]

    @property
    def has_unused_outputs(self) -> bool:
        return len(self.used) < len(self.every_output)

    @property
    def is_reentrant(self) -> bool:
        return any(map(is_reentrant, self.autograd_nodes()))

    @property
    def has_custom_backward(self) -> bool:
        """Whether some part of the backward pass is not one of torch's own operators."""
        nodes = self.autograd_nodes()
        return any(isinstance(x, BackwardCFunction) or "CppNode" in x.name() for x in nodes)

    def autograd_nodes(self) -> set[Node]:
        return {node for output in self.outputs for node in nodes_behind(output.grad_fn)}

    def gradients(self, incoming: Sequence[Tensor]) -> Gradients:
        """Return the gradient of each input in ``case.wanted``, and retain the graph."""
        pairs = [pair for pair in zip(self.outputs, incoming, strict=True) if pair[0].requires_grad]
        if not pairs:
            return dict.fromkeys(self.case.wanted)
        outputs, grads = zip(*pairs, strict=True)
        leaves = [self.leaves[index] for index in self.case.wanted]
        for leaf in leaves:
            leaf.grad = None
        if self.is_reentrant:
            found = _by_backward(outputs, leaves, grads)
        else:
            own = torch.autograd.grad(outputs, leaves, grads, retain_graph=True, allow_unused=True)
            found = with_written_gradients(own, leaves)
        self.has_inner_backward = self.is_reentrant or any(x.grad is not None for x in leaves)
        self.has_sparse_gradient = any(x is not None and x.layout != torch.strided for x in found)
        self.returned = dict(zip(self.case.wanted, found, strict=True))
        return {i: None if x is None else x.to_dense().clone() for i, x in self.returned.items()}

    def precision(self, index: int) -> torch.dtype:
        """Return the coarsest type among one input, the outputs and autocast."""
        dtypes = [x.dtype.to_real() for x in (self.case.tensors[index], *self.outputs)]
        dtypes += filter(None, [self.case.autocast])
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def incoming_copies(self, factor: int = 1) -> list[Tensor]:
        """Return new incoming gradients, in the case's layout."""
        return [lay_out(factor * x, self.case.grad_layout) for x in self.incoming]

    def values_with(self, changes: Mapping[int, Tensor]) -> Vector | None:
        """Return the outputs with some inputs replaced, or None if the function refuses them."""
        tensors = [changes.get(own, x) for own, x in enumerate(self.case.tensors)]
        try:
            inputs = [lay_out(x, self.case.layout_of(own)) for own, x in enumerate(tensors)]
            outputs = self.function(inputs)
            values = as_vector([outputs[own] for own in self.used])
        except Exception:
            return None
        return values if values.shape == self.values.shape else None


def _autocast(case: Case) -> contextlib.AbstractContextManager[object]:
    if not case.autocast:
        return contextlib.nullcontext()
    return torch.autocast(case.tensors[0].device.type, case.autocast)


def _by_backward(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], incoming: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """A reentrant checkpoint refuses ``grad``, and writes to ``.grad`` of whatever it uses."""
    with leaving_unchanged(nn.Module()) as journal, intercepting(journal.run):
        for leaf in (x for output in outputs for x in leaves_among(nodes_behind(output.grad_fn))):
            journal.set_grad_aside(leaf)
        torch.autograd.backward(outputs, incoming, retain_graph=True)
        return [leaf.grad for leaf in leaves]


def _incoming(output: Tensor, layout: str, generator: torch.Generator) -> Tensor:
    """Values of about 1, with either sign, that every type holds exactly."""

    def draw() -> Tensor:
        spread = uniform(output, generator) * 2 - 1
        return (spread + spread.sign() / 2).bfloat16().float()

    values = torch.complex(draw(), draw()) if output.is_complex() else draw()
    wide = output.detach().to(torch.complex128 if output.is_complex() else torch.float64)
    return fitted(values * wide.isfinite(), layout).to(output.dtype)
