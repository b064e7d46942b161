"""GradientAuditor and get_auditor."""

import difflib
import functools
from collections.abc import Callable
from typing import Any

from gradkeel._arguments import as_config
from gradkeel._text import some_of
from gradkeel.audit._catalogs.built_ins import built_in_operations
from gradkeel.audit._catalogs.operations import Operation, Samples, calls_in
from gradkeel.audit._config import AuditConfig, Config
from gradkeel.audit._function.case_results import describe
from gradkeel.audit._results import AuditReport, Failure, FunctionAudit


class GradientAuditor:
    """Audits a collection of named operations: torch's common ones, and any that you register.

    Args:
        config: The default settings for every audit: an :class:`~gradkeel.audit.AuditConfig`, or a
            dict of its fields.
        built_ins: If True, start with torch's common operations. If False, start empty.

    Example:
        >>> auditor = GradientAuditor(built_ins=False)
        >>> auditor.register("airy", torch.special.airy_ai, [(torch.rand(3),)], "special")
        >>> auditor.register("cube", lambda x: x**3, [(torch.rand(3),)])
        >>> auditor.has_gradient("airy"), auditor.audit_all().coverage
        (False, 0.5)
    """

    def __init__(self, config: Config = None, *, built_ins: bool = True) -> None:
        self._config = as_config(AuditConfig, config)
        self._built_ins = {x.name: x for x in built_in_operations()} if built_ins else {}
        self._registered: dict[str, Operation] = {}

    def register(
        self,
        name: str,
        fn: Callable[..., Any],
        samples: Samples,
        category: str = "custom",
        *,
        config: Config = None,
    ) -> None:
        """Add an operation, replacing any that has the same name.

        Args:
            name: The operation's name in reports.
            fn: A function, an ``autograd.Function`` or a module, as for
                :func:`~gradkeel.audit_function`.
            samples: Example inputs: a list with one tuple of arguments for each call, or a function
                that returns such a list.
            category: A label of your choice, by which the report groups operations.
            config: Settings for this operation, which replace the auditor's.
        """
        _check_names(name, category)
        if not callable(fn):
            raise TypeError(f"fn must be a function; got {type(fn).__name__}")
        samples = samples if callable(samples) else calls_in(samples)
        own = None if config is None else as_config(AuditConfig, config)
        self._registered[name] = Operation(name, category, fn, samples, own)

    def register_non_differentiable(self, name: str, category: str | None = None) -> None:
        """Declare that an operation has no gradient by design.

        It is then not run, has the status ``"not_applicable"``, and is left out of the coverage.

        Args:
            name: The operation's name. It need not have been registered.
            category: Its category. By default, the one that it already has, or else ``"custom"``.
        """
        known = self._operations.get(name) if isinstance(name, str) else None
        _check_names(name, category := category or (known.category if known else "custom"))
        self._registered[name] = Operation(name, category)

    def audit_operation(self, name: str) -> FunctionAudit:
        """Audit the operation called ``name``. Raises ValueError if there is no such operation."""
        if name not in (operations := self._operations):
            near = difflib.get_close_matches(str(name), operations)
            hint = f"did you mean {some_of(near)}?" if near else "register it first"
            raise ValueError(f"no operation is named {name!r}: {hint}")
        return operations[name].audit(self._config)

    def has_gradient(self, name: str) -> bool:
        """Return whether the operation called ``name`` has a gradient that no check finds wrong.

        This runs the operation's audit. A gradient in at least one dtype is enough.
        """
        audit = self.audit_operation(name)
        runs_unchecked = audit.status == "inconclusive" and bool(audit.supported_dtypes)
        return audit.status in ("implemented", "partial") or runs_unchecked

    def audit_all(self) -> AuditReport:
        """Audit every operation, and return the report.

        An operation that raises on its samples is ``"inconclusive"``, with a failure that says why.
        """
        audits = (
            audit_or_error(x.name, x.category, functools.partial(x.audit, self._config))
            for x in self._operations.values()
        )
        return AuditReport({audit.name: audit for audit in audits})

    @property
    def _operations(self) -> dict[str, Operation]:
        return self._built_ins | self._registered


@functools.cache
def get_auditor() -> GradientAuditor:
    """Return the auditor that the whole process shares."""
    return GradientAuditor()


def audit_or_error(name: str, category: str, audit: Callable[[], FunctionAudit]) -> FunctionAudit:
    """Run an audit, and turn an exception into a result so that the other audits continue."""
    try:
        return audit()
    except Exception as error:
        failure = Failure("error", "", f"The operation could not be run: {describe(error)}", "")
        return FunctionAudit(name, "inconclusive", category, failures=(failure,))


def _check_names(name: object, category: object) -> None:
    for label, text in (("name", name), ("category", category)):
        if not (isinstance(text, str) and text):
            raise ValueError(f"{label} must be a non-empty string; got {text!r}")
