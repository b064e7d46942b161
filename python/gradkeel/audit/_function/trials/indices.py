"""Repeated indices, at which a backward pass must add where it might otherwise assign."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradkeel.audit._function.case_results import CaseResult, Defect
from gradkeel.audit._function.cases import Case, with_constants
from gradkeel.audit._function.constants import may_be_indices
from gradkeel.audit._function.differences import Slopes
from gradkeel.audit._function.interception import filling_empty_tensors
from gradkeel.audit._function.passes import Pass, Vector, as_vector, from_vector, vector_of
from gradkeel.audit._function.trials.trial import Trials, random_direction

_MAX_CASES = 8
# How many wrong elements are looked into, before the fault counts as one of the backward pass.
_SEARCHES = 4
_ADVICE = (
    "The gradient is right for the example's indices, but wrong when an index is repeated. The "
    "backward pass probably assigns where it should add: use index_add_, scatter_add_ or "
    "index_put_ with accumulate=True. If the indices are always distinct, have the forward pass "
    'check that, or pass config={"skip": ["repeated_indices"]}'
)
_NEEDS_PERMUTATION = (
    "The function is assumed to need a permutation as its indices, because its gradient is right "
    "only for a permutation. If it should accept other indices, use such indices in the example."
)
_NEEDS_DISTINCT = (
    "The function is assumed to need distinct indices, like a scatter. With repeated indices, a "
    "value that the forward pass overwrites or leaves out still gets a gradient."
)
_BY_TORCH = (
    "With repeated indices, the gradient differs from finite differences. This is not counted as "
    "a failure, because the backward pass consists only of torch's own operators, some of which "
    "are defined that way."
)


def try_repeated_indices(trials: Trials) -> list[CaseResult]:
    example, results = with_constants(trials.example, trials.sample), []
    for _, (group, case) in zip(range(_MAX_CASES), _repetitions(trials, example), strict=False):
        result = trials.judge(case)
        if not (run := result.run):
            continue
        if result.with_gradient and not result.defects:
            results.append(result)
        elif np.array_equal(run.values, trials.reference.values, equal_nan=True):
            continue  # Only the backward pass reads these, so they must fit the other arguments.
        elif result.defects and not run.has_custom_backward:
            return [CaseResult(case, note=_BY_TORCH, needs_own_indices=True)]
        elif _needs_permutation(trials, example, group):
            return [CaseResult(case, note=_NEEDS_PERMUTATION, needs_own_indices=True)]
        elif any(_credits_unread_values(defect, run) for defect in result.defects):
            return [CaseResult(case, note=_NEEDS_DISTINCT, needs_own_indices=True)]
        elif group[0] < len(trials.sample.tensors) or _keeps_shapes(run, trials.reference):
            return [*results, result]
    return results


def has_other_indices(case: Case, example: Case) -> bool:
    """Whether a case changes the example's indices, or the sizes that a permutation must fit."""
    pairs = list(zip(case.tensors, example.tensors, strict=False))
    is_resized = case.shape != example.shape or any(x.shape != y.shape for x, y in pairs)
    return any(may_be_indices(own) and not torch.equal(tensor, own) for tensor, own in pairs) or (
        is_resized and any(_permuted_dim(x) is not None for x in example.tensors)
    )


def with_a_repeat(tensor: Tensor) -> Tensor:
    """Return a copy of the indices with one repeated, keeping them in range and in order."""
    return next(_repeats_in([tensor]))[0]


def _repetitions(trials: Trials, example: Case) -> Iterator[tuple[list[int], Case]]:
    """Yield cases with a repeated index, each with the positions of the changed inputs.

    Row and column indices name the same element twice only if both repeat. So index tensors of the
    same shape are changed together, and then one at a time.
    """
    by_shape = defaultdict(list)
    for index, tensor in enumerate(example.tensors):
        if may_be_indices(tensor):
            by_shape[tensor.shape].append(index)
    groups = list(by_shape.values())
    groups += [[index] for group in groups if len(group) > 1 for index in group]
    for group in groups:
        own = [example.tensors[index] for index in group]
        names = " and ".join(trials.sample.name_of(index) for index in group)
        for repeated in _repeats_in(own):
            if not all(map(torch.equal, repeated, own)):
                case = example.with_tensors(dict(zip(group, repeated, strict=True)))
                yield group, replace(case, remark=f"repeated indices in {names}", advice=_ADVICE)


def _repeats_in(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies with a repeated index. They use only the example's values, and stay sorted."""
    first = tensors[0]
    if first.dim() == 1:
        yield [torch.cat([x[:-2], x[-1:], x[-1:]]) for x in tensors]
        if not any(map(is_sorted, tensors)):  # The last one may be padding.
            yield [torch.cat([x[:-1], x[:1]]) for x in tensors]
        return
    for dim in (dim for dim in reversed(range(first.dim())) if first.shape[dim] > 1):
        copies = [x.clone() for x in tensors]
        for pair in (x.narrow(dim, 0, 2) for x in copies):
            # The columns of a list of coordinates have different ranges. The lower value fits both.
            low, high = pair.aminmax(dim=dim, keepdim=True)
            pair.copy_(low.where(low >= 0, high))
        yield copies


def is_sorted(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and bool((tensor.diff() >= 0).all())


def _keeps_shapes(run: Pass, reference: Pass) -> bool:
    """Whether the output shapes are unchanged. If not, the integers were sizes, not indices."""
    return [x.shape for x in run.outputs] == [x.shape for x in reference.outputs]


def _permuted_dim(tensor: Tensor) -> int | None:
    for dim in reversed(range(tensor.dim())) if may_be_indices(tensor) else ():
        ordered = tensor.movedim(dim, -1).sort().values
        if (size := tensor.shape[dim]) > 1 and (ordered == torch.arange(size).to(tensor)).all():
            return dim
    return None


def _needs_permutation(trials: Trials, example: Case, group: Sequence[int]) -> bool:
    """Whether the function needs a permutation, or is a gather that got one by chance.

    A gather also has the right gradient for a permutation with one index removed.
    """
    sizes = {size for index in example.wanted for size in example.tensors[index].shape}
    dims = (_permuted_dim(example.tensors[index]) for index in group)
    dim = next((dim for dim in dims if dim is not None), None)
    if dim is None or (size := example.tensors[group[0]].shape[dim]) not in sizes:
        return False
    shorter = {x: example.tensors[x].narrow(dim, 0, size - 1).contiguous() for x in group}
    with filling_empty_tensors(torch.nan):
        result = trials.judge(example.with_tensors(shorter))
    return bool(result.defects) or not result.with_gradient


def _credits_unread_values(defect: Defect, run: Pass) -> bool:
    """Whether an element gets a gradient from outputs that do not depend on it.

    That is the mark of a scatter, which is defined only for distinct indices, torch's own included.
    A gather that assigns has the opposite fault: it loses gradients, and invents none.
    """
    slopes, index = defect.evidence, defect.input_index
    if not isinstance(slopes, Slopes) or index is None:
        return False
    point, generator = run.case.tensors[index], torch.Generator().manual_seed(1)

    def gradient(weights: Vector) -> Vector:
        again = Pass(run.function, run.case, run.seed)
        return vector_of(again.gradients(from_vector(weights, run.incoming))[index], point)

    def slopes_along(direction: Vector) -> Vector:
        (shift,) = from_vector(slopes.step * direction, [point])
        up, down = (run.values_with({index: point + x}) for x in (shift, -shift))
        return weights * 0 if up is None or down is None else np.nan_to_num(up - down) / 2 / step

    weights, step = as_vector(run.incoming), slopes.step
    grad = gradient(weights)
    for _ in range(_SEARCHES):
        # Halving the direction leads to one element that is wrong.
        direction = as_vector([random_direction(point, generator)])
        error = (grad * direction).sum() - weights @ slopes_along(direction)
        while len(places := np.flatnonzero(direction)) > 1:
            half = direction * (np.arange(len(direction)) < places[len(places) // 2])
            own = (grad * half).sum() - weights @ slopes_along(half)
            is_in_half = abs(own) > abs(error - own)
            direction, error = (half, own) if is_in_half else (direction - half, error - own)
        unrelated = weights * (slopes_along(direction) == 0)
        if abs(gradient(unrelated) @ direction) > abs(error) / 8:
            return True
    return False
