"""Chooses the cases for one example, and combines their results into an audit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from gradkeel.audit._config import BLOCKS, DTYPES, AuditConfig
from gradkeel.audit._function import cases
from gradkeel.audit._function.case_results import MISSING_CHECKS, CaseResult, Defect
from gradkeel.audit._function.cases import CONTIGUOUS, Case
from gradkeel.audit._function.checks import Checker, check_second_order
from gradkeel.audit._function.interception import silently_untracked
from gradkeel.audit._function.passes import Pass
from gradkeel.audit._function.reproducers import reproducer_of
from gradkeel.audit._function.samples import SampleCall
from gradkeel.audit._function.trials.autocast import try_autocast
from gradkeel.audit._function.trials.indices import has_other_indices, try_repeated_indices
from gradkeel.audit._function.trials.shared_state import try_shared_state
from gradkeel.audit._function.trials.sizes import try_block_sizes
from gradkeel.audit._function.trials.small_values import try_small_values
from gradkeel.audit._function.trials.ties import try_ties
from gradkeel.audit._function.trials.trial import Trials
from gradkeel.audit._function.wording import message_of
from gradkeel.audit._results import Failure, FunctionAudit, Status


class CaseMatrix:
    def __init__(self, sample: SampleCall, config: AuditConfig) -> None:
        self._sample, self._config = sample, config
        self._check = Checker(sample, sample.names, config).check

    def run(self, in_depth: bool) -> list[CaseResult]:
        """Run every case if ``in_depth``, or else only the example in the widest dtype."""
        sample, config = self._sample, self._config
        if not sample.wanted:
            return [self._check(Case(tuple(sample.tensors), (), ()), None)]
        example = cases.example_of(sample)
        results = self._in_each_dtype(example, config.dtypes if in_depth else config.dtypes[:1])
        if all(result.rejection for result in results):
            results = [self._check(example, None)]  # Its tensors may need different dtypes.
        if not in_depth or all(result.rejection for result in results):
            return results
        groups = [results]
        for case in cases.reshaped(example, sample.given, config.shapes, config.seed):
            groups.append(self._in_each_dtype(case, config.dtypes))
        # Layouts differ only for tensors with several dimensions.
        matrices = next(filter(_is_multidimensional, groups), results)
        extras = self._extras(results) + (self._extras(matrices) if matrices is not results else [])
        everything = [result for group in groups for result in group] + extras
        everything += self._trials(groups)
        if not self._may_repeat(everything):
            # Other shapes and layouts repeat indices too.
            own = cases.with_constants(example, sample)
            return [x for x in everything if not _is_unfair(x, own)]
        return everything

    def _may_repeat(self, results: list[CaseResult]) -> bool:
        is_skipped = "repeated_indices" in self._config.skip
        return not (is_skipped or any(result.needs_own_indices for result in results))

    def _trials(self, groups: list[list[CaseResult]]) -> list[CaseResult]:
        """Run the special cases if the example passes, which their advice assumes."""
        sample, config = self._sample, self._config
        reference, *others = map(_reference_among, groups)
        if not reference or reference.defects:
            return []
        trials = Trials.around(sample, config, reference)
        shapes = [x.case for x in others if x and x.case.dtype == reference.case.dtype]
        runs: dict[str, Callable[[Trials], list[CaseResult]]] = {
            "shared_state": partial(try_shared_state, other_shapes=shapes),
            "autocast": partial(try_autocast, in_each_dtype=groups[0]),
        }
        if config.check_numerical:
            runs["repeated_indices"] = try_repeated_indices
            runs |= {"small_values": try_small_values, "ties": try_ties}
        results = [x for name, run in runs.items() if name not in config.skip for x in run(trials)]
        # Larger inputs repeat indices too, so an index fault would be reported as a size fault.
        if (
            config.check_numerical
            and BLOCKS in config.shapes
            and not any(x.defects for x in results)
        ):
            results += try_block_sizes(trials, may_repeat_indices=self._may_repeat(results))
        return results

    def _in_each_dtype(self, case: Case, dtypes: Sequence[torch.dtype]) -> list[CaseResult]:
        """The widest type that works is checked by differences, and the others against it."""
        results: list[CaseResult] = []
        is_real = any(case.tensors[index].is_floating_point() for index in case.wanted)
        for dtype in DTYPES if is_real else DTYPES[:2]:
            reference = _reference_among(results)
            if dtype.itemsize == 2:  # 16 bits are too coarse to detect a dropped derivative.
                reference = reference or next((x for x in results if x.is_missing and x.run), None)
            if dtype in dtypes:
                results.append(self._check(case.in_dtype(dtype), reference))
            elif not reference and dtype.itemsize > dtypes[0].itemsize:
                # A wider type that was not asked for may serve as the reference, or be absent.
                result = self._check(case.in_dtype(dtype), None)
                if result.has_backward:
                    results.append(result)
        return results

    def _extras(self, group: list[CaseResult]) -> list[CaseResult]:
        if not (reference := _reference_among(group)) or not (run := reference.run):
            return []
        results = []
        for result in (x for x in group if x.has_backward):
            if not result.defects:  # The same defects would show again in every layout.
                layouts = cases.layouts_of(result.case, with_repeats=result is reference)
                if run.has_sparse_gradient:  # Autograd cannot pass one on to a view.
                    layouts = (case for case in layouts if case.layouts == (CONTIGUOUS,))
                results += [self._check(case, reference) for case in layouts]
            large = (cases.enlarged(result.case, factor) for factor in cases.LARGE_FACTORS)
            checked = (self._check(case, reference) for case in large)
            results += [_allowing_float16_overflow(x) for x in checked if not x.is_missing]
        # Zero is a kink of many functions, where nothing else can be judged.
        at_zero = self._check(cases.with_zeros(reference.case), None)
        if any(defect.check == "finite" for defect in at_zero.defects):
            results.append(at_zero)
        subsets = cases.subsets_of(reference.case, run.used, self._sample.names)
        checked = (self._check(case, None) for case in subsets)
        # By design, a reentrant checkpoint or a reversible layer runs no backward pass unless one
        # of its inputs requires a gradient.
        results += [x for x in checked if not (x.is_missing and run.has_inner_backward)]
        if run.has_unused_outputs:
            lost = silently_untracked(lambda: Pass(self._sample, run.case, run.seed).every_output)
            results += [self._check(run.case.using_only(index), None) for index in lost]
        if self._config.second_order and self._config.check_numerical and not reference.defects:
            results.append(check_second_order(run, self._sample.names, self._config))
        return results


def _is_unfair(result: CaseResult, example: Case) -> bool:
    """Whether a case failed with indices that the function is not meant to handle."""
    is_blamed = result.defects or (result.note and not result.needs_own_indices)
    return bool(is_blamed) and has_other_indices(result.case, example)


def _allowing_float16_overflow(result: CaseResult) -> CaseResult:
    """Turn a float16 failure at the largest values into a note, since any square overflows."""
    if result.defects and result.case.dtype == torch.float16 and result.case.factor > 100:
        return CaseResult(result.case, note=f"{message_of(result.defects[0])} ({result.case}).")
    return result


def _reference_among(results: list[CaseResult]) -> CaseResult | None:
    return next((result for result in results if result.has_backward), None)


def _is_multidimensional(group: list[CaseResult]) -> bool:
    reference = _reference_among(group)
    shape = reference.case.tensors[reference.case.wanted[0]].shape if reference else ()
    return sum(size > 1 for size in shape) > 1


SampleResults = list[tuple[SampleCall, CaseResult]]


def summarize(name: str, sample_results: SampleResults, config: AuditConfig) -> FunctionAudit:
    results = [result for _, result in sample_results]
    counted = [x for x in results if x.with_gradient or x.defects or x.doubt]
    # Differences may land on a step of a function that is flat everywhere else.
    if len(counted) < len(results) and not any(x.with_gradient or x.defects for x in counted):
        counted = []
    working = {x.case.dtype for x in counted if x.has_backward}
    lacking = {x.case.dtype for x in counted if x.is_missing} - working
    failing = dict.fromkeys(x.case.shape for x in counted if x.defects)
    # A case does not pass merely because it agrees with a reference that is itself wrong.
    wrong = (x.case for x in counted if any(y.check == "values" for y in x.defects))
    wrong_shapes = {case.shape for case in wrong if not case.remark}
    passed = [x for x in counted if not (x.defects or x.doubt or x.case.shape in wrong_shapes)]
    return FunctionAudit(
        name,
        _status(counted, config),
        supported_dtypes=tuple(dtype for dtype in config.dtypes if dtype in working),
        missing_dtypes=tuple(dtype for dtype in config.dtypes if dtype in lacking),
        passing_shapes=tuple({x.case.shape: x for x in passed if x.case.shape not in failing}),
        failing_shapes=tuple(failing),
        cases=len(counted),
        coverage=len(passed) / len(counted) if counted else None,
        failures=tuple(sorted(_failures(sample_results), key=lambda x: x.check in MISSING_CHECKS)),
        notes=tuple(_notes(results, counted)),
    )


def _failures(sample_results: SampleResults) -> Iterator[Failure]:
    """Yield one for each check, input and likely cause."""
    groups: dict[object, list[tuple[SampleCall, Defect]]] = defaultdict(list)
    for sample, result in sorted(sample_results, key=lambda pair: _complexity(pair[1].case)):
        for defect in result.defects:
            groups[defect.check, defect.input_index, defect.case.advice].append((sample, defect))
    # A special case that names the likely mistake says more than a shape that fails by chance.
    with_advice_first = sorted(groups.values(), key=lambda group: not group[0][1].case.advice)
    for (sample, simplest), *others in with_advice_first:
        message = message_of(simplest, (defect for _, defect in others))
        yield Failure(simplest.check, str(simplest.case), message, reproducer_of(sample, simplest))


def _complexity(case: Case) -> tuple[bool, int]:
    """An ordinary case makes a better reproducer than a special one, and then a small one."""
    return bool(case.remark), sum(tensor.numel() for tensor in case.tensors)


def _notes(results: list[CaseResult], counted: list[CaseResult]) -> Iterator[str]:
    for doubt, count in Counter(x.doubt for x in counted if x.doubt).items():
        yield f"{count} of the cases could not be judged: {doubt}."
    yield from dict.fromkeys(x.note for x in results if x.note)
    runs = (x.run for x in counted if x.run and x.with_gradient and x.case.only_output is None)
    if any(run.has_unused_outputs for run in runs):
        yield "Some floating-point outputs do not require a gradient, so they were not checked."
    if not counted:
        yield (
            "There is nothing to differentiate: no floating-point output has a nonzero derivative "
            "with respect to a floating-point input."
        )


def _status(results: list[CaseResult], config: AuditConfig) -> Status:
    if not results:
        return "not_applicable"
    defects = [defect for result in results for defect in result.defects]
    with_gradient = {index for result in results for index in result.with_gradient}
    if any(defect.check not in MISSING_CHECKS for defect in defects):
        return "wrong"
    if defects:
        never_given = {defect.input_index for defect in defects} - with_gradient - {None}
        has_dead_output = any(defect.case.only_output is not None for defect in defects)
        return "missing" if never_given or has_dead_output or not with_gradient else "partial"
    confirmed = {index for result in results for index in result.confirmed}
    is_confirmed = confirmed >= with_gradient or not config.check_numerical
    return "implemented" if with_gradient and is_confirmed else "inconclusive"
