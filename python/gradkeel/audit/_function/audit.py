"""audit_function and assert_gradients."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gradkeel._arguments import as_config
from gradkeel.audit._config import AuditConfig, Config
from gradkeel.audit._function.case_results import describe
from gradkeel.audit._function.matrix import CaseMatrix, SampleResults, summarize
from gradkeel.audit._function.samples import SampleCall
from gradkeel.audit._results import FunctionAudit


class RefusedExamples(ValueError):
    """The forward pass raised an exception for every example."""


def audit_function(
    fn: Callable[..., Any], *example_inputs: Any, config: Config = None
) -> FunctionAudit:
    """Check that a function's gradient exists and is correct, in many dtypes, shapes and layouts.

    Each call of the function starts from the same state, and whatever it changes is restored.

    Args:
        fn: A function, an ``autograd.Function`` or a module. It may return several outputs. A
            module's trainable parameters are checked too.
        *example_inputs: Arguments for ``fn``, with values inside its domain. If some tensors have
            ``requires_grad``, only their gradients are checked. Otherwise the gradients of all
            floating-point tensors are checked.
        config: An :class:`~gradkeel.audit.AuditConfig`, or a dict of its fields.

    Returns:
        A :class:`~gradkeel.audit.FunctionAudit` with the status, and a script that reproduces each
            failure.

    Raises:
        ValueError: If the forward pass raises for the example inputs themselves.

    Example:
        >>> audit_function(torch.tanh, torch.randn(4, 5)).status
        'implemented'
        >>> audit_function(lambda x: x * x.detach(), torch.randn(4, 5)).status
        'wrong'
    """
    sample = SampleCall(fn, example_inputs)
    if not example_inputs:
        raise ValueError(
            "audit_function needs example inputs, as in audit_function(fn, torch.randn(4, 5))"
        )
    return audit_samples(name_of(sample.fn), [sample], as_config(AuditConfig, config))


def assert_gradients(
    fn: Callable[..., Any], *example_inputs: Any, config: Config = None
) -> FunctionAudit:
    """Run :func:`audit_function`, and raise unless the status is ``"implemented"``. For tests.

    Args:
        fn: A function, an ``autograd.Function`` or a module.
        *example_inputs: Arguments for ``fn``, with values inside its domain.
        config: An :class:`~gradkeel.audit.AuditConfig`, or a dict of its fields.

    Returns:
        The :class:`~gradkeel.audit.FunctionAudit`, if it passed.

    Raises:
        AssertionError: For any other status. The message has the audit and, unless it is very long,
            a script that reproduces the first failure.
    """
    __tracebackhide__ = True
    audit = audit_function(fn, *example_inputs, config=config)
    if not audit.ok:
        script = f"\n\nTo reproduce:\n\n{audit.failures[0].reproducer}" if audit.failures else ""
        raise AssertionError(f"{audit}{script if len(script) < 20_000 else ''}")
    return audit


def name_of(fn: object) -> str:
    owner = getattr(fn, "__self__", None)
    named = owner if isinstance(owner, type) else fn
    return str(getattr(named, "__name__", type(named).__name__))


def audit_samples(
    name: str, samples: Sequence[SampleCall], config: AuditConfig, in_depth: int | None = None
) -> FunctionAudit:
    """Audit several examples of one function. Only the first ``in_depth`` get all the cases."""
    sample_results: SampleResults = []
    for index, sample in enumerate(samples):
        with sample.borrowed(), _quietly():
            sample.start_from(config.seed)
            results = CaseMatrix(sample, config).run(in_depth is None or index < in_depth)
        sample_results += [(sample, result) for result in results]
    accepted = [pair for pair in sample_results if not pair[1].rejection]
    if not accepted and (error := sample_results[-1][1].rejection):
        raise RefusedExamples(
            f"the forward pass of {name} fails on its example inputs, with {describe(error)}"
        ) from error
    with _quietly():
        return summarize(name, accepted, config)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Enable autograd, and silence the warnings of cases that overflow or misfit on purpose."""
    with (
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
    ):
        warnings.simplefilter("ignore")
        yield
