"""Equal values, among which a maximum or a sort must share one gradient.

How it is shared is the function's own choice. So the tied values move only together: the function
stays smooth that way, and every subgradient gives the same slope.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradkeel.audit._function.case_results import CaseResult
from gradkeel.audit._function.cases import Case
from gradkeel.audit._function.samples import FlatFunction
from gradkeel.audit._function.trials.trial import Trials

_ADVICE = (
    "The gradient is right for the example, but when input values are equal, their gradients do "
    "not add up to the right total. The backward pass probably gives the whole gradient to each "
    "tied element, or to none: divide it by the number of tied elements, or give it to the index "
    "that the forward pass chose"
)

_Pattern = tuple[str, Tensor, dict[int, Tensor]]


class TiedFunction:
    """Takes one more input, ``levels``. Each tied input holds indices into ``levels``."""

    def __init__(self, function: FlatFunction, tied: Sequence[int]) -> None:
        self.function, self.tied = function, list(tied)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        *own, levels = tensors
        return self.function([levels[x] if i in self.tied else x for i, x in enumerate(own)])


def try_ties(trials: Trials) -> list[CaseResult]:
    example, results = trials.example, []
    given = [index for index in example.wanted if index < trials.sample.given] or example.wanted
    real = {x: example.tensors[x] for x in given if _can_be_tied(example.tensors[x])}
    first = next(iter(real.values()), None)
    # Autograd cannot pass a sparse gradient on to the levels.
    if (
        first is None
        or trials.reference.has_sparse_gradient
        or sum(x.numel() for x in real.values()) < 2
    ):
        return []
    real = {i: x for i, x in real.items() if (x.dtype, x.device) == (first.dtype, first.device)}
    subject = " and ".join(trials.sample.names[index] for index in list(real)[:3])
    names = [*trials.sample.names, f"the tied values of {subject}"]
    for remark, levels, places in _patterns(real):
        tensors = *example.with_tensors(places).tensors, levels
        case = replace(example, tensors=tensors, wanted=(len(example.tensors),), shown=tuple(real))
        case = replace(case, remark=remark, advice=_ADVICE)
        function = TiedFunction(trials.sample, list(real))
        result = trials.judge(case, function=function, names=names)
        if result.defects and trials.judge(_untied(example, levels, places)).defects:
            continue  # These values are outside its domain, with or without ties.
        result.with_gradient = set(real) & trials.with_gradient if result.with_gradient else set()
        results.append(result)
        if result.defects:
            break
    return results


def _untied(example: Case, levels: Tensor, places: dict[int, Tensor]) -> Case:
    return example.with_tensors({index: levels[x] for index, x in places.items()}).jittered(1)


def _can_be_tied(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.numel() and tensor.isfinite().all())


def _patterns(tensors: dict[int, Tensor]) -> Iterator[_Pattern]:
    """Yield levels inside the example's range, and the level of each element."""
    levels: list[Tensor] = []
    places = {}
    for index, tensor in tensors.items():
        ordered, order = tensor.flatten().sort()
        is_high = order.argsort().view_as(tensor) >= len(order) // 2
        places[index] = is_high + len(levels)
        levels += [ordered[len(order) // 4], ordered[3 * len(order) // 4]]
    yield "ties: two distinct values in each input", torch.stack(levels), places

    low, high = max(x.min() for x in tensors.values()), min(x.max() for x in tensors.values())
    # A scalar has no range to go by, and is often a bound for the others.
    ranged = [x for x in tensors.values() if x.numel() > 1] or [next(iter(tensors.values()))]
    if low > high:
        low, high = max(x.min() for x in ranged), min(x.max() for x in ranged)
    is_shared = bool(low <= high)
    # Off the middle, which is often zero and so a kink.
    ends = [(low, high)] if is_shared else [x.aminmax() for x in tensors.values()]
    places = {
        index: torch.full_like(tensor, 0 if is_shared else place, dtype=torch.int64)
        for place, (index, tensor) in enumerate(tensors.items())
    }
    yield "ties: all values equal", torch.stack([x.lerp(y, 0.73) for x, y in ends]), places
