"""Named functions with their samples."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradkeel._tracing import keeping_random_state
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function.audit import RefusedExamples, audit_samples
from gradkeel.audit._function.samples import SampleCall
from gradkeel.audit._results import FunctionAudit

Samples = Iterable[Any] | Tensor | Callable[[], Any]


@dataclass(frozen=True)
class Operation:
    """A registered function.

    Attributes:
        fn: The function, or None if it was registered as non-differentiable.
        config: Settings that replace the auditor's, if any.
    """

    name: str
    category: str
    fn: Callable[..., Any] | None = None
    samples: Samples = ()
    config: AuditConfig | None = None

    def audit(self, config: AuditConfig, origin: str | None = None) -> FunctionAudit:
        """``origin`` is the module that registers it, for reproducers in other processes."""
        if self.fn is None:
            note = "The operation was registered as non-differentiable, so it was not run."
            return FunctionAudit(self.name, "not_applicable", self.category, notes=(note,))
        config = self.config or config
        samples = self.sample_calls(config.seed)
        for index, sample in enumerate(samples):
            sample.address = None if origin is None else (origin, self.name, index)
        try:
            audit = audit_samples(self.name, samples, config)
        except RefusedExamples as error:
            raise ValueError(
                f"{error}. Each sample is a tuple of arguments, as in samples=[(x, y)]"
            ) from error.__cause__
        return replace(audit, category=self.category)

    def sample_calls(self, seed: int) -> list[SampleCall]:
        assert self.fn is not None
        with keeping_random_state():
            torch.manual_seed(seed)
            calls = calls_in(self.samples() if callable(self.samples) else self.samples)
        samples = [SampleCall(self.fn, args) for args in calls]
        # [x, y] is two samples of one argument, unless the function needs them together.
        are_single = len(calls) > 1 and all(len(args) == 1 for args in calls)
        if are_single and _lacks_arguments(samples[0]):
            return [SampleCall(self.fn, [args[0] for args in calls])]
        return samples


def calls_in(samples: object) -> list[tuple[Any, ...]]:
    """Return each sample's arguments. A tensor, or a tuple that starts with one, is one sample."""
    if isinstance(samples, Tensor):
        return [(samples,)]
    if isinstance(samples, str | dict) or not isinstance(samples, Iterable):
        raise TypeError(
            "samples must be a list of tuples of arguments, or a function that returns one; "
            f"got {type(samples).__name__}"
        )
    if isinstance(samples, tuple) and not all(isinstance(x, tuple | list) for x in samples):
        return [samples]
    if not (calls := [tuple(x) if isinstance(x, tuple | list) else (x,) for x in samples]):
        raise ValueError("samples is empty: pass at least one tuple of arguments, as in [(x, y)]")
    return calls


def _lacks_arguments(sample: SampleCall) -> bool:
    try:
        sample([tensor.clone() for tensor in sample.tensors])
    except Exception as error:
        return isinstance(error, TypeError)
    return False
