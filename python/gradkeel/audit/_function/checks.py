"""The checks on one case, including double backward."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradkeel._tracing import refuses_backward
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function.case_results import CaseResult, describe
from gradkeel.audit._function.cases import Case
from gradkeel.audit._function.differences import (
    FiniteDifferences,
    compare_with_differences,
    tolerance_for,
)
from gradkeel.audit._function.passes import Gradients, Pass, as_vector, l2_norm, vector_of
from gradkeel.audit._function.references import (
    contiguous_reference,
    discrepancy,
    matches_contiguous,
)
from gradkeel.audit._function.samples import FlatFunction

# Rounding can land on a kink or an edge by chance, but not in each of so many further draws.
_REDRAWS = 3
LOSS_SCALE = -1024
_WORK_ON_A_COPY = "That tensor is still needed afterwards: compute out of place, or clone it first"
_NEEDED_AGAIN = (
    "The gradient is right the first time, but wrong when the backward pass runs again with "
    "retain_graph=True. Compute out of place, and clear any buffer that the backward pass adds to"
)


def is_about_a_write(error: Exception) -> bool:
    """Whether autograd found that a saved tensor has been changed."""
    return "modified by an inplace operation" in str(error)


class Checker:
    def __init__(self, function: FlatFunction, names: Sequence[str], config: AuditConfig) -> None:
        self._function, self._names, self._config = function, names, config

    def check(self, case: Case, reference: CaseResult | None) -> CaseResult:
        """Compare with the reference's dtype and a plain layout, or else with differences."""
        result = CaseResult(case)
        if not (run := self._forward(result)) or (grads := self._backward(result, run)) is None:
            return result
        result.with_gradient = {index for index, grad in grads.items() if grad is not None}
        if case.has_plain_layout and case.factor == 1 and not result.defects:
            self._check_repeat(result, run, grads)
        if reference and (reference.case.dtype != case.dtype or case.autocast):
            self._against_wider(result, run, grads, reference)
        elif case.has_plain_layout or not matches_contiguous(run, grads):
            self.against_differences(result, run, grads)
        return result

    def _forward(self, result: CaseResult) -> Pass | None:
        try:
            result.run = Pass(self._function, result.case, self._config.seed)
        except Exception as error:
            try:
                Pass(self._function, replace(result.case, wanted=()), self._config.seed)
            except Exception:
                result.rejection = error
            else:
                if result.case.has_plain_layout:
                    message = f"With requires_grad=True, the forward pass raises {describe(error)}"
                    result.fail("raises", message)
                else:  # Autograd refuses to write into some views.
                    result.rejection = error
        return result.run

    def _backward(self, result: CaseResult, run: Pass) -> Gradients | None:
        if not run.case.wanted:
            return None
        incoming = run.incoming_copies()
        watched = dict(zip(self._names, run.inputs, strict=True))
        for index, output, grad in zip(run.used, run.outputs, incoming, strict=True):
            watched |= {f"output {index}": output, f"incoming gradient {index}": grad}
        before = {name: as_vector([tensor]) for name, tensor in watched.items()}
        try:
            grads = run.gradients(incoming)
        except Exception as error:
            message = f"The backward pass raises {describe(error)}"
            if run.case.has_plain_layout:
                result.fail("raises", message)
            elif contiguous_reference(run):  # Otherwise the repeated values are to blame.
                result.fail("layout", message)
            return None
        for name, tensor in watched.items():
            if not np.array_equal(as_vector([tensor]), before[name], equal_nan=True):
                result.fail("overwrite", f"The backward pass overwrites {name}. {_WORK_ON_A_COPY}")
                break
        return grads

    def _check_repeat(self, result: CaseResult, run: Pass, grads: Gradients) -> None:
        """Check that scaling the incoming gradient scales the result, in a second backward pass."""
        is_narrow = any(run.precision(index).itemsize == 2 for index in grads)
        try:
            index = self._first_unequal(grads, run, -2 if is_narrow else LOSS_SCALE)
            if index is None:
                return
            is_repeatable = self._first_unequal(grads, run, 1) is None
        except Exception as error:
            if not is_about_a_write(error):
                result.note = f"A second backward pass raises {describe(error)}"
                return
            index, is_repeatable = run.case.wanted[0], False
        if is_repeatable:
            if not is_narrow:  # In 16 bits, rounding may be the cause. Other checks cover that.
                name = self._names[index]
                message = f"The gradient of {name} is not proportional to the incoming gradient"
                result.fail("incoming_gradient", message, index)
        elif self._first_unequal(grads, Pass(self._function, run.case, run.seed), 1) is None:
            message = (
                f"The backward pass overwrites a tensor that was saved for it. {_NEEDED_AGAIN}"
            )
            result.fail("overwrite", message, index)
        else:
            result.doubt = "the gradient differs from call to call"

    def _first_unequal(self, first: Gradients, run: Pass, factor: int) -> int | None:
        again = run.gradients(run.incoming_copies(factor))
        for index, grad in first.items():
            if grad is not None:
                expected, found = factor * as_vector([grad]), vector_of(again[index], grad)
                both = np.isfinite(expected) & np.isfinite(found)
                # Sums may be taken in another order, and tiny values lose digits.
                tolerance = tolerance_for(run.precision(index), self._config)
                allowed = tolerance * l2_norm(expected[both])
                allowed += torch.finfo(grad.dtype).tiny * len(found) * abs(factor) + 1e-12
                if l2_norm(found[both] - expected[both]) > allowed:
                    return index
        return None

    def against_differences(self, result: CaseResult, run: Pass, grads: Gradients) -> None:
        check = "values" if run.case.has_plain_layout else "layout"
        for index, grad in grads.items():
            name = self._names[index]
            if grad is not None and run.is_finite and not (finite := grad.isfinite()).all():
                if FiniteDifferences(run, index, self._config).has_slope(~finite):
                    message = (
                        f"The gradient of {name} has NaN or inf, although the output is finite"
                    )
                    result.fail("finite", message, index)
                else:
                    result.doubt = "the gradient has NaN or inf where the function is not smooth"
                continue
            if grad is not None and not self._config.check_numerical and check == "values":
                continue
            is_settled, slopes = compare_with_differences(run, index, grad, self._config)
            if slopes and grad is None:
                message = f"There is no gradient for {name}, but {slopes.found}"
                result.fail("dropped", message, index)
            elif slopes:
                result.fail(check, f"The gradient of {name}", index, slopes)
            elif not is_settled:
                result.doubt = (
                    "finite differences do not converge, because the function is noisy, not "
                    "smooth at these inputs, or near the edge of its domain"
                )
            elif grad is not None:
                result.confirmed.add(index)

    def _against_wider(
        self, result: CaseResult, run: Pass, grads: Gradients, reference: CaseResult
    ) -> None:
        expected = reference.with_gradient | {defect.input_index for defect in reference.defects}
        for index in grads.keys() - result.with_gradient:
            if index in expected:
                result.fail("dropped", f"There is no gradient for {self._names[index]}", index)
        wider = reference.case.dtype
        if not (wider and (defect := discrepancy(run, grads, wider, self._names, self._config))):
            return
        for draw in range(1, _REDRAWS + 1):
            try:
                run = Pass(self._function, result.case.jittered(draw), run.seed)
                grads = run.gradients(run.incoming_copies())
                is_again = bool(discrepancy(run, grads, wider, self._names, self._config))
            except Exception:
                is_again = False
            if not is_again:
                result.doubt = "rounding changes the gradient at some points"
                return
        result.defects.append(defect)


class BackwardFunction:
    """A backward pass as a function: takes the inputs, then the incoming gradients."""

    def __init__(self, run: Pass) -> None:
        self.first = run

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        case, count = self.first.case, len(self.first.case.tensors)
        wanted = [tensors[index].requires_grad_() for index in case.wanted]
        outputs = self.first.function([tensor.clone() for tensor in tensors[:count]])
        used = [outputs[index] for index in self.first.used]
        grads = torch.autograd.grad(
            used, wanted, tensors[count:], create_graph=True, materialize_grads=True
        )
        return [grad.to_dense() for grad in grads]


def check_second_order(first: Pass, names: Sequence[str], config: AuditConfig) -> CaseResult:
    case, count = first.case, len(first.case.tensors)
    names = [*names, *(f"incoming gradient {index}" for index in first.used)]
    wanted = *case.wanted, *range(count, len(names))
    whole = replace(case, tensors=(*case.tensors, *first.incoming), wanted=wanted)
    try:
        run = Pass(BackwardFunction(first), whole, first.seed, uses_all=True)
        if any(map(refuses_backward, run.autograd_nodes())):
            return CaseResult(
                case,
                note="Second derivatives were not checked, because the backward pass is marked as "
                "once_differentiable.",
            )
        grads = run.gradients(run.incoming_copies())
    except Exception as error:
        note = f"Second derivatives were not checked: double backward raises {describe(error)}"
        return CaseResult(case, note=note)

    result = CaseResult(case, run, with_gradient={x for x in case.wanted if grads[x] is not None})
    for index, grad in grads.items():
        is_settled, slopes = compare_with_differences(run, index, grad, config)
        if slopes:
            subject = f"In double backward, the gradient of {names[index]}"
            result.fail("second_order", subject, index, slopes)
        elif not is_settled:
            result.doubt = "finite differences do not converge for double backward"
    return result
