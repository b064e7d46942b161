"""Sizes that span several blocks of a kernel, with a partial last block and with a full one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from gradkeel.audit._function.case_results import CaseResult
from gradkeel.audit._function.cases import Case, resampled, with_constants
from gradkeel.audit._function.constants import may_be_indices
from gradkeel.audit._function.interception import Work, work_done_by
from gradkeel.audit._function.passes import Pass
from gradkeel.audit._function.trials.trial import FOR_VALUES, Trials

# Primes just past a power of two, and powers of two. The largest that can be afforded is tried.
_PARTIAL = (4099, 2053, 1031, 521, 263, 131, 67, 37, 19)
_FULL = (1024, 512, 256, 128, 64, 32, 16)
_SMALL = (3, 5, 7, 9)
_CHECKS = ("values", "finite", "dropped")
_MAX_SIZES = 4
_MAX_ELEMENTS = 20_000
# The work of all cases of either kind, in passes on the example.
_PARTIAL_BUDGET, _FULL_BUDGET = 12, 4
_ADVICE = (
    "The gradient is right at the example's size, but wrong at this size. If the backward pass "
    "works in blocks, check that it covers every block, rounds the number of blocks up, and masks "
    "the last block"
)


def try_block_sizes(trials: Trials, *, may_repeat_indices: bool) -> list[CaseResult]:
    example, whole = trials.example, with_constants(trials.example, trials.sample)
    given = [example.tensors[x] for x in example.wanted if x < trials.sample.given]
    if not all(x.numel() for x in example.tensors):
        return []
    # Sizes that are equal in the example may have to be, so they change together.
    sizes = [*dict.fromkeys(size for x in given for size in reversed(x.shape) if size > 1)]
    indices = [*filter(may_be_indices, whole.tensors)]
    fixed = [] if may_repeat_indices else indices
    sizes = [size for size in sizes if not any(size in x.shape for x in fixed)][:_MAX_SIZES]
    results = []
    if not (sizes and (work := _work(trials, example))):
        return []
    for size in sizes:
        # Indices would point past the end of a shorter input.
        slim = trials if indices else _with_less_of(trials, [x for x in sizes if x != size])
        for new in _affordable(slim, size, work, 1 / len(sizes)):
            result = trials.judge(_resized(slim, size, new), _CHECKS)
            if not result.defects:
                results.append(result)
            elif trials.judge(_resized(slim, size, size), _CHECKS).defects:
                break  # New values are outside its domain at any size.
            else:
                return [*results, _smallest_failing(slim, size, new) or _named(result)]
    return results


def _with_less_of(trials: Trials, sizes: Sequence[int]) -> Trials:
    """Shrink these sizes where the function allows it, which leaves room for another to grow."""
    for size in (size for size in sizes if size > _SMALL[-1]):
        taken = {own for tensor in trials.example.tensors for own in tensor.shape}
        if small := next((x for x in _SMALL if x not in taken), None):
            result = trials.judge(_resized(trials, size, small))
            if result.run and result.with_gradient and not result.defects:
                trials = trials._replace(reference=result.run)
    return trials


def _smallest_failing(trials: Trials, size: int, failing: int) -> CaseResult | None:
    """Return the result at the smallest failing size, which hints at the block size."""
    candidates = reversed(_FULL if failing in _FULL else _PARTIAL)
    cases = (_resized(trials, size, new) for new in candidates if size < new < failing)
    results = (trials.judge(case, _CHECKS) for case in cases)
    return next((_named(result) for result in results if result.defects), None)


def _named(result: CaseResult) -> CaseResult:
    """Label a failing result with its real shape, so that ``failing_shapes`` lists that shape."""
    case = result.case
    return replace(result, case=replace(case, shape=tuple(case.tensors[case.wanted[0]].shape)))


def _affordable(trials: Trials, size: int, work: Work, share: float) -> Iterator[int]:
    """Yield the largest sizes that fit the budget of work.

    The work is counted, not timed, so that every audit of a function has the same cases.
    """
    beyond = size + 3 if size % 2 == 0 else size + 2
    small = max(beyond, _PARTIAL[-1])
    small = small if _elements(trials, size, small) <= _MAX_ELEMENTS else beyond
    if not (grown := _work(trials, _resized(trials, size, small))):
        # It may take nothing but multiples of its block.
        yield from [2 * size] if _elements(trials, size, 2 * size) <= _MAX_ELEMENTS else []
        return

    is_shrunk = bool(trials.example.remark)
    start = (is_shrunk and _work(trials, trials.example)) or work
    # Extrapolate: the operator count grows linearly, and the element count as the largest result.
    per_size = (grown.for_operators - start.for_operators) / (small - size)
    power = math.ceil(math.log(grown.largest / start.largest, small / size) - 0.1)

    def largest(candidates: Sequence[int], budget: float) -> int | None:
        allowed = max(budget * share, 1.5) * (work.for_operators + work.for_elements)
        for new in candidates:
            cost = grown.for_operators + per_size * (new - small)
            cost += grown.for_elements * (new / small) ** min(max(power, 1), 4)
            if new > size and cost <= allowed and _elements(trials, size, new) <= _MAX_ELEMENTS:
                return new
        return None

    yield largest(_PARTIAL, _PARTIAL_BUDGET) or beyond
    yield from filter(None, [largest(_FULL, _FULL_BUDGET)])


def _work(trials: Trials, case: Case) -> Work | None:
    def both_passes() -> None:
        run = Pass(trials.sample, case, trials.config.seed)
        run.gradients(run.incoming)

    try:
        return work_done_by(both_passes)
    except Exception:
        return None


def _elements(trials: Trials, size: int, new: int) -> int:
    given = trials.example.tensors[: trials.sample.given]
    return sum(math.prod(new if own == size else own for own in x.shape) for x in given)


def _resized(trials: Trials, size: int, new: int) -> Case:
    example, changes = trials.example, {}
    generator = trials.generator(FOR_VALUES)
    for index, tensor in enumerate(example.tensors[: trials.sample.given]):
        if size not in tensor.shape:
            continue
        if index in example.wanted:
            shape = [new if own == size else own for own in tensor.shape]
            changes[index] = resampled(tensor, shape, generator, varies=True)
            continue
        # Each slice is repeated in its place, so that labels stay valid and offsets sorted.
        nearest = torch.arange(new, device=tensor.device) * size // new
        for dim in (dim for dim, own in enumerate(tensor.shape) if own == size):
            tensor = tensor.index_select(dim, nearest)
        changes[index] = tensor
    remark = f"a size of {new} in place of {size}"
    return replace(example.with_tensors(changes), remark=remark, advice=_ADVICE, draw=1)
