"""From the outcomes of a function's cases to its audit."""

from collections import Counter
from collections.abc import Iterator

from gradkeel.audit._cases import Case
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._outcomes import LACKS, Defect, Outcome
from gradkeel.audit._reproducers import reproducer_of
from gradkeel.audit._results import Failure, FunctionAudit, Status
from gradkeel.audit._subject import Subject

Trials = list[tuple[Subject, Outcome]]


def conclude(name: str, trials: Trials, config: AuditConfig) -> FunctionAudit:
    outcomes = [outcome for _, outcome in trials]
    counted = [x for x in outcomes if x.served or x.defects or x.doubt]
    # Differences may land on a step of a function that is flat everywhere else.
    if len(counted) < len(outcomes) and not any(x.served or x.defects for x in counted):
        counted = []
    working = {x.case.dtype for x in counted if x.has_backward}
    lacking = {x.case.dtype for x in counted if x.is_lacking} - working
    failing = dict.fromkeys(x.case.shape for x in counted if x.defects)
    # To agree with a reference whose values are wrong is no pass.
    misled = {
        x.case.shape
        for x in counted
        for y in x.defects
        if y.check == "values" and not x.case.remark
    }
    passed = [x for x in counted if not (x.defects or x.doubt or x.case.shape in misled)]
    return FunctionAudit(
        name,
        _status(counted, config),
        supported_dtypes=tuple(dtype for dtype in config.dtypes if dtype in working),
        missing_dtypes=tuple(dtype for dtype in config.dtypes if dtype in lacking),
        passing_shapes=tuple({x.case.shape: x for x in passed if x.case.shape not in failing}),
        failing_shapes=tuple(failing),
        cases=len(counted),
        coverage=len(passed) / len(counted) if counted else None,
        failures=tuple(sorted(_failures(trials), key=lambda failure: failure.check in LACKS)),
        notes=tuple(_notes(outcomes, counted)),
    )


def _failures(trials: Trials) -> Iterator[Failure]:
    """Yield one for each check and input."""
    simplest: dict[object, tuple[Subject, Defect]] = {}
    for subject, outcome in sorted(trials, key=lambda trial: _intricacy(trial[1].case)):
        for defect in outcome.defects:
            simplest.setdefault((defect.check, defect.input_index), (subject, defect))
    for subject, defect in simplest.values():
        script = reproducer_of(subject, defect)
        yield Failure(defect.check, str(defect.case), defect.message, script)


def _intricacy(case: Case) -> tuple[bool, int]:
    """An ordinary case makes a better reproducer than a special one, and then a small one."""
    return bool(case.remark), sum(tensor.numel() for tensor in case.tensors)


def _notes(outcomes: list[Outcome], counted: list[Outcome]) -> Iterator[str]:
    for doubt, count in Counter(x.doubt for x in counted if x.doubt).items():
        yield f"No verdict in {count} of the cases: {doubt}."
    yield from dict.fromkeys(x.note for x in outcomes if x.note)
    runs = (x.run for x in counted if x.run and x.served and x.case.only_output is None)
    if any(run.has_unused_outputs for run in runs):
        yield "Some floating-point outputs do not require a gradient, and are left out."
    if not counted:
        yield "No floating-point output has a slope in a floating-point input."


def _status(outcomes: list[Outcome], config: AuditConfig) -> Status:
    if not outcomes:
        return "not_applicable"
    defects = [defect for outcome in outcomes for defect in outcome.defects]
    served = {index for outcome in outcomes for index in outcome.served}
    if any(defect.check not in LACKS for defect in defects):
        return "wrong"
    if defects:
        never_served = {defect.input_index for defect in defects} - served - {None}
        has_dead_output = any(defect.case.only_output is not None for defect in defects)
        return "missing" if never_served or has_dead_output or not served else "partial"
    confirmed = {index for outcome in outcomes for index in outcome.confirmed}
    is_confirmed = confirmed >= served or not config.check_numerical
    return "implemented" if served and is_confirmed else "inconclusive"
