"""Two calls in flight at once, as when a layer is used twice or micro-batches overlap.

What a backward pass needs must belong to its own call, and not to the class, the module, a global
or a buffer that the next call fills again.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradkeel._compat.storages import version_of
from gradkeel._tracing import keeping_random_state
from gradkeel.audit._function.case_results import CaseResult, Defect, Expected, describe
from gradkeel.audit._function.cases import Case, with_constants
from gradkeel.audit._function.checks import is_about_a_write
from gradkeel.audit._function.differences import tolerance_for
from gradkeel.audit._function.passes import Gradients, Pass, Vector, as_vector, l2_norm, vector_of
from gradkeel.audit._function.samples import SampleCall, is_continuous, seed_everything
from gradkeel.audit._function.trials.indices import is_sorted, with_a_repeat
from gradkeel.audit._function.trials.trial import Trials

_CHECK = "shared_state"
_KEEP_IN_CTX = (
    "The gradient is right only when each backward pass directly follows its own forward pass. "
    "Something that the backward pass needs is probably kept on the class, on the module, in a "
    "global or in a reused buffer: save a separate tensor for each call, with "
    "ctx.save_for_backward"
)
_RETURN_A_COPY = (
    "That tensor is probably a buffer that every call writes to: return a new tensor instead"
)


class OverlappingFunction:
    """Runs the function with a second call just before or after it, on the same module tensors.

    Attributes:
        other: The inputs of the second call.
        other_outputs: The latest outputs of the second call, or None if it raised.
    """

    def __init__(self, sample: SampleCall, other: Case, *, comes_first: bool) -> None:
        self.sample, self.other, self.comes_first = sample, other, comes_first
        self.seed = sample.seed ^ 1
        self.other_outputs: list[Tensor] | None = None
        self.leaves: list[Tensor] = []
        self.has_written_inputs = False

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.sample.begin(tensors)
        if self.comes_first:
            self._run_other(tensors)
        outputs = self.sample.resume(tensors)
        if not self.comes_first:
            self._run_other(tensors)
        return outputs

    def _run_other(self, own: Sequence[Tensor]) -> None:
        tensors = [
            x.detach().requires_grad_(index in self.other.wanted)
            for index, x in enumerate(self.other.tensors)
        ]
        self.leaves = [x for x in tensors if x.requires_grad]
        versions = [version_of(x) for x in own if x.requires_grad]
        # It draws other random numbers, and leaves those of the audited call as they were.
        with keeping_random_state(own), contextlib.suppress(Exception):
            seed_everything(self.seed)
            self.other_outputs = self.sample.resume([x.clone() for x in tensors])
        self.has_written_inputs = versions != [version_of(x) for x in own if x.requires_grad]


def try_shared_state(trials: Trials, other_shapes: Sequence[Case]) -> list[CaseResult]:
    if not (alone := _alone(trials)):
        return []
    results = []
    # Any other values show a shared tensor, and only another shape shows a shape that was kept.
    for others in (_with_other_values(trials), other_shapes[:2]):
        for other in others:
            if found := _overlap(trials, other, *alone):
                results += found
                break
        if any(result.defects for result in results):
            break
    return results


def _alone(trials: Trials) -> tuple[Pass, Gradients] | None:
    try:
        run = Pass(trials.sample, trials.example, trials.config.seed)
        return run, run.gradients(run.incoming_copies())
    except Exception:
        return None


def _with_other_values(trials: Trials) -> Iterator[Case]:
    """Yield inputs for the second call, from the most to the least different from the example.

    Rolled values come first, because a small change would leave a mask or an argmax the same. The
    later cases are for a function that rejects the earlier ones.
    """
    sample = trials.sample
    nearby = trials.example.jittered(1)
    whole, changes = with_constants(nearby, sample), {}
    for index, tensor in enumerate(whole.tensors):
        is_constant = index >= len(sample.tensors)
        if is_constant and tensor.is_floating_point():
            changes[index] = tensor * 0.75
        elif index < sample.given and is_continuous(tensor):
            changes[index] = tensor.roll(1)
        elif (is_constant or index < sample.given) and tensor.numel() > 1:
            is_ordered = tensor.dtype != torch.bool and is_sorted(tensor)
            longest = tensor.shape.index(max(tensor.shape))
            changes[index] = with_a_repeat(tensor) if is_ordered else tensor.roll(1, longest)
    yield whole.with_tensors(changes)
    if len(whole.tensors) > len(nearby.tensors):
        yield nearby.with_tensors({x: own for x, own in changes.items() if x < sample.given})
    yield nearby


def _overlap(trials: Trials, other: Case, alone: Pass, expected: Gradients) -> list[CaseResult]:
    """Return nothing if the function refuses the other call."""
    results, has_memory = [], False
    for comes_first in (True, False):
        function = OverlappingFunction(trials.sample, other, comes_first=comes_first)
        when = "just before this one" if comes_first else "before this one's backward pass"
        case = replace(trials.example, remark=f"another forward pass {when}", advice=_KEEP_IN_CTX)
        try:
            run = Pass(function, case, trials.config.seed)
        except Exception:
            return []
        if function.other_outputs is None:
            return []
        result = CaseResult(case, run, with_gradient=set(trials.with_gradient))
        if _are_close(trials, run.values, alone.values):
            _compare(trials, result, expected, may_refuse=has_memory or function.has_written_inputs)
        elif comes_first:  # It has running statistics, so there is nothing to compare with.
            has_memory = True
            continue
        elif not has_memory:
            _fail(result, "A later forward pass overwrites the output", advice=_RETURN_A_COPY)
        if result.defects and not _is_repeatable(trials, alone, expected):
            return [CaseResult(case)]
        results.append(result)
    # The usual order, with the forward pass in between, is the easier one to understand.
    return results[-1:] if all(result.defects for result in results) else results


def _compare(trials: Trials, result: CaseResult, expected: Gradients, *, may_refuse: bool) -> None:
    run = result.run
    assert run
    try:
        grads = run.gradients(run.incoming_copies())
    except Exception as error:
        message = f"the backward pass raises {describe(error)}"
        if is_about_a_write(error) and not may_refuse:
            _fail(result, f"Another call writes to a tensor that this one saved, and {message}")
        else:
            result.with_gradient, result.note = set(), f"With {run.case.remark}, {message}"
        return
    for index, grad in expected.items():
        if grad is None:
            continue
        found, exact = vector_of(grads[index], grad), as_vector([grad])
        if not _are_close(trials, found, exact):
            message = f"The gradient of {trials.sample.names[index]} depends on another call"
            _fail(result, message, index, Expected(grad, _allowed(trials, exact)))
            return
    if (changed := _changed_by_other_backward(run, grads)) is not None:
        message = f"A later backward pass overwrites the gradient of {trials.sample.names[changed]}"
        _fail(result, message, changed, advice=_RETURN_A_COPY)


def _changed_by_other_backward(run: Pass, grads: Gradients) -> int | None:
    function = run.function
    assert isinstance(function, OverlappingFunction)
    if run.has_inner_backward:
        return None
    outputs = [x for x in function.other_outputs or () if x.requires_grad]
    leaves = function.leaves + [run.leaves[index] for index in run.case.wanted]
    with contextlib.suppress(Exception):
        torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
    for index, grad in grads.items():
        if grad is None or (returned := run.returned[index]) is None:
            continue
        if not np.array_equal(as_vector([returned.clone()]), as_vector([grad]), equal_nan=True):
            return index
    return None


def _fail(
    result: CaseResult,
    message: str,
    index: int | None = None,
    evidence: Expected | None = None,
    advice: str = _KEEP_IN_CTX,
) -> None:
    case = replace(result.case, advice=advice)
    result.defects.append(Defect(_CHECK, message, case, result.run, index, evidence))


def _is_repeatable(trials: Trials, alone: Pass, expected: Gradients) -> bool:
    """Whether a lone call gives the same result again. A private random generator prevents that."""
    if not (again := _alone(trials)):
        return False
    pairs = [
        (vector_of(again[1][i], x), as_vector([x])) for i, x in expected.items() if x is not None
    ]
    return all(_are_close(trials, *pair) for pair in [(again[0].values, alone.values), *pairs])


def _allowed(trials: Trials, exact: Vector) -> float:
    """Sums may be taken in another order."""
    tolerance = tolerance_for(trials.precision, trials.config)
    return tolerance * l2_norm(exact[np.isfinite(exact)]) + 1e-12


def _are_close(trials: Trials, found: Vector, exact: Vector) -> bool:
    if found.shape != exact.shape:
        return False
    return l2_norm((found - exact)[np.isfinite(exact)]) <= _allowed(trials, exact)
