"""Which cases are run for one example."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from gradkeel.audit import _cases
from gradkeel.audit._cases import Case
from gradkeel.audit._checks import Checker
from gradkeel.audit._config import DTYPES, AuditConfig
from gradkeel.audit._inside import silently_untracked
from gradkeel.audit._layouts import CONTIGUOUS
from gradkeel.audit._outcomes import Outcome
from gradkeel.audit._passes import Pass
from gradkeel.audit._second_order import check_second_order
from gradkeel.audit._subject import Subject


class Matrix:
    def __init__(self, subject: Subject, config: AuditConfig) -> None:
        self._subject, self._config = subject, config
        self._check = Checker(subject, config).check

    def run(self, in_depth: bool) -> list[Outcome]:
        """Run all of it, or else the example alone, in the widest dtype."""
        subject, config = self._subject, self._config
        if not subject.wanted:
            return [self._check(Case(tuple(subject.tensors), (), ()), None)]
        example = _cases.example_of(subject)
        outcomes = self._in_each_dtype(example, config.dtypes if in_depth else config.dtypes[:1])
        if all(outcome.rejection for outcome in outcomes):
            outcomes = [self._check(example, None)]  # Its tensors may need different dtypes.
        if not in_depth or all(outcome.rejection for outcome in outcomes):
            return outcomes
        groups = [outcomes]
        for case in _cases.reshaped(example, subject.given, config.shapes, config.seed):
            groups.append(self._in_each_dtype(case, config.dtypes))
        # Layouts differ only where there is room for them.
        roomy = next(filter(_is_roomy, groups), outcomes)
        extras = self._extras(outcomes) + (self._extras(roomy) if roomy is not outcomes else [])
        return [outcome for group in groups for outcome in group] + extras

    def _in_each_dtype(self, case: Case, dtypes: Sequence[torch.dtype]) -> list[Outcome]:
        """The widest type that works is checked by differences, and the others against it."""
        outcomes: list[Outcome] = []
        is_real = any(case.tensors[index].is_floating_point() for index in case.wanted)
        for dtype in DTYPES if is_real else DTYPES[:2]:
            reference = _reference_among(outcomes)
            if dtype.itemsize == 2:  # Too coarse to tell by itself that a derivative was dropped.
                reference = reference or next((x for x in outcomes if x.is_lacking and x.run), None)
            if dtype in dtypes:
                outcomes.append(self._check(case.in_dtype(dtype), reference))
            elif not reference and dtype.itemsize > dtypes[0].itemsize:
                # A wider type that was not asked for may serve as the reference, or be absent.
                outcome = self._check(case.in_dtype(dtype), None)
                outcomes += [outcome] * outcome.has_backward
        return outcomes

    def _extras(self, group: list[Outcome]) -> list[Outcome]:
        if not (reference := _reference_among(group)) or not (run := reference.run):
            return []
        outcomes = []
        for outcome in (x for x in group if x.has_backward):
            if not outcome.defects:  # They would show again in every layout.
                layouts = _cases.layouts_of(outcome.case, with_repeats=outcome is reference)
                if run.has_sparse_gradient:  # Autograd cannot pass one on to a view.
                    layouts = (case for case in layouts if case.layouts == (CONTIGUOUS,))
                outcomes += [self._check(case, reference) for case in layouts]
            large = (self._check(case, reference) for case in _cases.enlarged(outcome.case))
            outcomes += [_excusing_half(x) for x in large if not x.is_lacking]
        # Zero is a kink of many functions, where nothing else can be judged.
        at_zero = self._check(_cases.with_zeros(reference.case), None)
        outcomes += [at_zero] * any(defect.check == "finite" for defect in at_zero.defects)
        subsets = _cases.subsets_of(reference.case, run.used, self._subject.names)
        checked = (self._check(case, None) for case in subsets)
        # By design, a reentrant checkpoint or a reversible layer runs no backward pass unless one
        # of its inputs requires a gradient.
        outcomes += [x for x in checked if not (x.is_lacking and run.has_inner_backward)]
        if run.has_unused_outputs:
            for index in silently_untracked(
                lambda: Pass(self._subject, run.case, run.seed).every_output
            ):
                remark = f"only output {index} is used"
                outcomes.append(
                    self._check(replace(run.case, only_output=index, remark=remark), None)
                )
        if self._config.second_order and self._config.check_numerical and not reference.defects:
            outcomes.append(check_second_order(run, self._subject.names, self._config))
        return outcomes


def _excusing_half(outcome: Outcome) -> Outcome:
    """At the largest values, any square overflows float16, even one that autograd made."""
    if outcome.defects and outcome.case.dtype == torch.float16 and outcome.case.factor > 100:
        return Outcome(outcome.case, note=f"{outcome.defects[0].message} ({outcome.case}).")
    return outcome


def _reference_among(outcomes: list[Outcome]) -> Outcome | None:
    return next((outcome for outcome in outcomes if outcome.has_backward), None)


def _is_roomy(group: list[Outcome]) -> bool:
    reference = _reference_among(group)
    shape = reference.case.tensors[reference.case.wanted[0]].shape if reference else ()
    return sum(size > 1 for size in shape) > 1
