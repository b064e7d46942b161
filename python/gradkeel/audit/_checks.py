"""The checks on one case."""

from dataclasses import replace

import numpy as np
import torch

from gradkeel.audit._cases import Case
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._differences import Prober, judge_gradient, tolerance_for
from gradkeel.audit._outcomes import Outcome, describe
from gradkeel.audit._passes import Gradients, Pass, as_vector, length, vector_of
from gradkeel.audit._subject import Subject
from gradkeel.audit._twins import discrepancy, is_as_plain, plain_twin

# Rounding can land on a kink or an edge by chance, but not in each of so many further draws.
_REDRAWS = 3
LOSS_SCALE = -1024


class Checker:
    def __init__(self, subject: Subject, config: AuditConfig) -> None:
        self._subject, self._config, self._names = subject, config, subject.names

    def check(self, case: Case, reference: Outcome | None) -> Outcome:
        """Compare with the reference's dtype and a plain layout, or else with differences."""
        outcome = Outcome(case)
        if not (run := self._forward(outcome)) or (grads := self._backward(outcome, run)) is None:
            return outcome
        outcome.served = {index for index, grad in grads.items() if grad is not None}
        if case.has_plain_layout and case.factor == 1 and not outcome.defects:
            self._check_repeat(outcome, run, grads)
        if reference and reference.case.dtype != case.dtype:
            self._against_wider(outcome, run, grads, reference)
        elif case.has_plain_layout or not is_as_plain(run, grads):
            self._against_differences(outcome, run, grads)
        return outcome

    def _forward(self, outcome: Outcome) -> Pass | None:
        try:
            outcome.run = Pass(self._subject, outcome.case, self._config.seed)
        except Exception as error:
            try:
                Pass(self._subject, replace(outcome.case, wanted=()), self._config.seed)
            except Exception:
                outcome.rejection = error
            else:
                if outcome.case.has_plain_layout:
                    outcome.fail("raises", f"With gradients required, it raises {describe(error)}")
                else:  # Autograd refuses to write into some views.
                    outcome.rejection = error
        return outcome.run

    def _backward(self, outcome: Outcome, run: Pass) -> Gradients | None:
        if not run.case.wanted:
            return None
        incoming = run.handed_over()
        watched = dict(zip(self._names, run.inputs, strict=True))
        for index, output, grad in zip(run.used, run.outputs, incoming, strict=True):
            watched |= {f"output {index}": output, f"incoming gradient {index}": grad}
        before = {name: as_vector([tensor]) for name, tensor in watched.items()}
        try:
            grads = run.gradients(incoming)
        except Exception as error:
            message = f"The backward pass raises {describe(error)}"
            if run.case.has_plain_layout:
                outcome.fail("raises", message)
            elif plain_twin(run):  # Otherwise the repeated values are to blame.
                outcome.fail("layout", message)
            return None
        for name, tensor in watched.items():
            if not np.array_equal(as_vector([tensor]), before[name], equal_nan=True):
                outcome.fail("overwrite", f"The backward pass overwrites {name}")
                break
        return grads

    def _check_repeat(self, outcome: Outcome, run: Pass, grads: Gradients) -> None:
        """Another backward pass, from a multiple of the gradient, must give that of the result."""
        is_narrow = any(run.precision(index).itemsize == 2 for index in grads)
        try:
            index = self._first_unequal(grads, run, -2 if is_narrow else LOSS_SCALE)
            if index is None:
                return
            is_repeatable = self._first_unequal(grads, run, 1) is None
        except Exception as error:
            if "modified by an inplace operation" not in str(error):
                outcome.note = f"A second backward pass raises {describe(error)}"
                return
            index, is_repeatable = run.case.wanted[0], False
        if is_repeatable:
            if not is_narrow:  # There it may be rounding, and other checks will tell.
                message = f"The gradient of {self._names[index]} does not follow the incoming one"
                outcome.fail("incoming_gradient", message, index)
        elif self._first_unequal(grads, Pass(self._subject, run.case, run.seed), 1) is None:
            outcome.fail("overwrite", "The backward pass overwrites what it saved", index)
        else:
            outcome.doubt = "the gradient differs from call to call"

    def _first_unequal(self, first: Gradients, run: Pass, factor: int) -> int | None:
        again = run.gradients(run.handed_over(factor))
        for index, grad in first.items():
            if grad is not None:
                expected, found = factor * as_vector([grad]), vector_of(again[index], grad)
                both = np.isfinite(expected) & np.isfinite(found)
                # Sums may be taken in another order, and tiny values lose digits.
                allowed = tolerance_for(run.precision(index), self._config) * length(expected[both])
                allowed += torch.finfo(grad.dtype).tiny * len(found) * abs(factor) + 1e-12
                if length(found[both] - expected[both]) > allowed:
                    return index
        return None

    def _against_differences(self, outcome: Outcome, run: Pass, grads: Gradients) -> None:
        check = "values" if run.case.has_plain_layout else "layout"
        for index, grad in grads.items():
            name = self._names[index]
            if grad is not None and run.is_finite and not (finite := grad.isfinite()).all():
                if Prober(run, index, self._config).has_slope(~finite):
                    message = f"The gradient of {name} is not finite, though the output is"
                    outcome.fail("finite", message, index)
                else:
                    outcome.doubt = "the gradient is not finite at a kink or an edge of the domain"
                continue
            if grad is not None and not self._config.check_numerical and check == "values":
                continue
            is_settled, slopes = judge_gradient(run, index, grad, self._config)
            if slopes and grad is None:
                outcome.fail(
                    "dropped", f"There is no gradient for {name}, but {slopes.found}", index
                )
            elif slopes:
                outcome.fail(check, f"The gradient of {name} {slopes}", index, slopes)
            elif not is_settled:
                outcome.doubt = "finite differences do not settle: a kink, an edge or noise"
            elif grad is not None:
                outcome.confirmed.add(index)

    def _against_wider(
        self, outcome: Outcome, run: Pass, grads: Gradients, reference: Outcome
    ) -> None:
        for index in grads.keys() - outcome.served:
            if index in reference.served or any(x.input_index == index for x in reference.defects):
                outcome.fail("dropped", f"There is no gradient for {self._names[index]}", index)
        if not (wider := reference.case.dtype):
            return
        if not (defect := discrepancy(run, grads, wider, self._names, self._config)):
            return
        for draw in range(1, _REDRAWS + 1):
            try:
                run = Pass(self._subject, outcome.case.jittered(draw), run.seed)
                grads = run.gradients(run.handed_over())
                is_again = bool(discrepancy(run, grads, wider, self._names, self._config))
            except Exception:
                is_again = False
            if not is_again:
                outcome.doubt = "rounding changes the gradient at some points"
                return
        outcome.defects.append(defect)
