"""The cases derived from an example: other dtypes, shapes, memory layouts and values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradkeel._text import dtype_name
from gradkeel.audit._config import BROADCAST
from gradkeel.audit._function.samples import SampleCall, is_continuous
from gradkeel.audit._results import ShapeName

CONTIGUOUS, TRANSPOSED, STRIDED, EXPANDED = "contiguous", "transposed", "strided", "expanded"
CHANNELS_LAST = "channels_last"
# The layouts of the gradients that sum(-1) and sum() pass back. sum(0) passes back EXPANDED.
EXPANDED_ROWS, EXPANDED_WHOLLY = "expanded along rows", "expanded from one"


def fitted(values: Tensor, layout: str) -> Tensor:
    """Return values that the layout can hold: an expanded tensor repeats its first slice."""
    return lay_out(values, layout).contiguous() if layout.startswith(EXPANDED) else values


# Reproducers include this function's source, so it may use nothing but torch. Each storage has
# room for all elements, so a kernel that ignores strides gets wrong values but stays in bounds.
def lay_out(x: torch.Tensor, layout: str) -> torch.Tensor:
    """Return a copy in this layout."""
    if layout == "contiguous" or not (x.dim() and x.numel()):
        return x.clone(memory_format=torch.contiguous_format)
    if layout.startswith("expanded"):
        part = x[:1] if layout == "expanded" else x[..., :1]
        part = x[(slice(1),) * x.dim()] if layout == "expanded from one" else part
        room = torch.cat([part.flatten(), x.new_zeros(x.numel())])
        return room[: part.numel()].view(part.shape).expand(x.shape)
    if layout == "strided":
        return x.new_zeros(*x.shape, 2)[..., 1].detach().copy_(x)
    if layout == "channels_last" and x.dim() == 4:
        return x.clone(memory_format=torch.channels_last)
    return x.new_zeros(x.shape[::-1]).permute(list(range(x.dim()))[::-1]).detach().copy_(x)


# exp() overflows float16 at 11 and float32 at 89, and then float64 at 710.
LARGE_FACTORS = (30, 1000)
_COMPLEX = {torch.float64: torch.complex128, torch.float32: torch.complex64}


@dataclass(frozen=True)
class Case:
    """One set of inputs to test, with the memory layouts of the inputs and the incoming gradients.

    Attributes:
        tensors: The inputs, contiguous. The function gets only copies of them.
        wanted: The indices of the inputs that require a gradient.
        dtype: The dtype of the floating-point inputs. None if they keep the user's dtypes.
        layouts: The layout of each input. The tuple repeats if there are more inputs.
        only_output: The index of the only output that gets a gradient. None if all outputs do.
        autocast: The autocast dtype of the forward pass, if any.
        advice: The likely cause and fix, for the message if this case fails.
        shown: The inputs whose shapes describe the case. By default, those in ``wanted``.
        draw: A number that selects the random incoming gradients.
    """

    tensors: tuple[Tensor, ...]
    wanted: tuple[int, ...]
    shape: ShapeName
    dtype: torch.dtype | None = None
    layouts: tuple[str, ...] = (CONTIGUOUS,)
    grad_layout: str = CONTIGUOUS
    only_output: int | None = None
    autocast: torch.dtype | None = None
    factor: float = 1
    remark: str = ""
    advice: str = ""
    shown: tuple[int, ...] = ()
    draw: int = 0

    @property
    def has_plain_layout(self) -> bool:
        return self.layouts == (CONTIGUOUS,) and self.grad_layout == CONTIGUOUS

    def layout_of(self, index: int) -> str:
        return self.layouts[index % len(self.layouts)]

    def in_dtype(self, dtype: torch.dtype) -> "Case":
        def cast(tensor: Tensor) -> Tensor:
            if tensor.is_complex():
                return tensor.to(_COMPLEX.get(dtype, torch.complex64))
            return tensor.to(dtype) if is_continuous(tensor) else tensor

        return replace(self, tensors=tuple(map(cast, self.tensors)), dtype=dtype, autocast=None)

    def with_tensors(self, changes: Mapping[int, Tensor]) -> "Case":
        return replace(self, tensors=tuple(changes.get(i, x) for i, x in enumerate(self.tensors)))

    def jittered(self, draw: int) -> "Case":
        """Return the case with slightly smaller values, which round differently."""
        generator = torch.Generator().manual_seed(draw)
        return replace(self.scaled(lambda x: 1 - uniform(x, generator) / 16), draw=draw)

    def scaled(self, factors_for: Callable[[Tensor], Tensor | int]) -> "Case":
        """Return the case with each input that requires a gradient multiplied by its factors."""
        tensors = list(self.tensors)
        for index in self.wanted:
            tensors[index] = (tensors[index] * factors_for(tensors[index])).to(tensors[index].dtype)
        return replace(self, tensors=tuple(tensors))

    def using_only(self, output: int) -> "Case":
        return replace(self, only_output=output, remark=f"only output {output} is used")

    def __str__(self) -> str:
        shown = (self.shown or self.wanted)[:3]
        shapes = " and ".join(str(tuple(self.tensors[index].shape)) for index in shown)
        parts = dtype_name(self.dtype or ""), shapes and f"shape {shapes}", self.remark
        return ", ".join(filter(None, parts))


def uniform(like: Tensor, generator: torch.Generator, shape: Sequence[int] | None = None) -> Tensor:
    shape = like.shape if shape is None else shape
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu").to(like.device)


def example_of(sample: SampleCall) -> Case:
    tensors = tuple(x.resolve_conj().resolve_neg().contiguous() for x in sample.tensors)
    return Case(tensors, sample.wanted, tuple(tensors[sample.wanted[0]].shape))


def with_constants(case: Case, sample: SampleCall) -> Case:
    """Return the case with a tensor for each of the sample's constants, so that they can vary."""
    return replace(case, tensors=(*case.tensors, *(x for _, x in sample.constants)))


def reshaped(
    example: Case, given: int, shapes: Sequence[Sequence[int] | str], seed: int
) -> Iterator[Case]:
    """Yield the example in other shapes. Only its first ``given`` tensors may change."""
    first = example.tensors[example.wanted[0]]
    if example.wanted[0] >= given or not all(x.numel() for x in example.tensors[:given]):
        return
    generator = torch.Generator().manual_seed(seed)
    alike = [index for index in range(given) if example.tensors[index].shape == first.shape]

    def with_shapes(name: ShapeName, changes: dict[int, Sequence[int]]) -> Case:
        tensors = list(example.tensors)
        for index, shape in sorted(changes.items()):
            tensors[index] = resampled(tensors[index], shape, generator, index in example.wanted)
        return Case(tuple(tensors), example.wanted, name)

    for shape in shapes:
        if shape == BROADCAST:
            for lead, rest in _broadcasts(tuple(first.shape)) if len(alike) > 1 else ():
                yield with_shapes(BROADCAST, dict.fromkeys(alike, rest) | {alike[0]: lead})
        elif not isinstance(shape, str) and (sizes := tuple(shape)) != first.shape:
            changes = {x: _following(example.tensors[x], first, sizes) for x in range(given)}
            yield with_shapes(sizes, {x: own for x, own in changes.items() if own is not None})


def _broadcasts(shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    whole = shape if len(shape) > 1 and min(shape) > 1 else (2, 3)
    for part in (whole[1:], (*whole[:-1], 1), (1, *whole[1:]), ()):
        yield from ((whole, part), (part, whole))
    yield from (((2, *whole), whole[-1:]), ((2, *whole), (2, 1, *whole[1:])))


def _following(tensor: Tensor, first: Tensor, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return a tensor's new shape when the first input gets ``shape``, or None to keep it.

    A bias matches the trailing dimensions of the first input, and labels match the leading ones.
    """
    if tensor.shape == first.shape:
        return shape
    if not tensor.dim():
        return None
    if is_continuous(tensor) and tensor.shape == first.shape[-tensor.dim() :]:
        return shape[-tensor.dim() :]
    return shape[: tensor.dim()] if tensor.shape == first.shape[: tensor.dim()] else None


def resampled(
    tensor: Tensor, shape: Sequence[int], generator: torch.Generator, varies: bool
) -> Tensor:
    """Draw from the example's own values, which lie in the function's domain."""
    if not varies:
        return tensor.flatten()[(uniform(tensor, generator, shape) * tensor.numel()).long()]
    if tensor.is_complex():
        real, imag = (resampled(x, shape, generator, True) for x in (tensor.real, tensor.imag))
        return torch.complex(real, imag)
    # Between neighbours, so that there are no ties.
    ordered = tensor.flatten().double().sort().values
    places = uniform(tensor, generator, shape) * (len(ordered) - 1)
    low, high = ordered[places.floor().long()], ordered[places.ceil().long()]
    between = low + (high - low) * places.frac()
    return torch.where(between.isfinite(), between, low).to(tensor.dtype)


def layouts_of(case: Case, *, with_repeats: bool) -> Iterator[Case]:
    """Yield the case in each non-contiguous layout of the inputs and the incoming gradients.

    An expanded input has tied values, which only finite differences can judge. So it is included
    only ``with_repeats``.
    """
    dims = max(tensor.dim() for tensor in case.tensors)
    applies: dict[tuple[str, ...], bool] = {
        (STRIDED,): dims > 0,
        (TRANSPOSED,): dims > 1,
        (CHANNELS_LAST,): dims == 4,
        (EXPANDED,): dims > 0 and with_repeats,
        (CONTIGUOUS, TRANSPOSED): dims > 1 and len(case.tensors) > 1,
    }
    for layouts in filter(applies.get, applies):
        tensors = tuple(fitted(tensor, layouts[0]) for tensor in case.tensors)
        remark = f"{' and '.join(layouts)} inputs"
        yield replace(case, tensors=tensors, layouts=layouts, remark=remark)
    for layout in (STRIDED, TRANSPOSED, EXPANDED, EXPANDED_ROWS, EXPANDED_WHOLLY):
        words = f"{layout} element" if layout == EXPANDED_WHOLLY else layout
        yield replace(case, grad_layout=layout, remark=f"incoming gradient {words}")


def enlarged(case: Case, factor: int) -> Case:
    remark = f"values multiplied by {factor}"
    return replace(case.scaled(lambda _: factor), factor=factor, remark=remark)


def with_zeros(case: Case) -> Case:
    """Return the case with a zero in each input that has both positive and negative values."""
    tensors = list(case.tensors)
    for index in case.wanted:
        if not (x := tensors[index]).is_complex() and (x < 0).any() and (x > 0).any():
            tensors[index] = x.clone()
            tensors[index].view(-1)[0] = 0
    return replace(case, tensors=tuple(tensors), remark="an exact zero")


def subsets_of(case: Case, outputs: Sequence[int], names: Sequence[str]) -> Iterator[Case]:
    """Yield cases in which only one input requires a gradient, or only one output is used.

    A backward pass often has separate branches for these.
    """
    for index in case.wanted[:4] if len(case.wanted) > 1 else ():
        yield replace(case, wanted=(index,), remark=f"only {names[index]} requires a gradient")
    for index in outputs[:4] if len(outputs) > 1 else ():
        yield case.using_only(index)
