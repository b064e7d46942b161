"""The sets of operations that a worker process can find by a name."""

import functools
import warnings
from dataclasses import replace

import torch

from gradkeel._compat import op_db
from gradkeel._importing import import_target
from gradkeel.audit._catalogs.auditor import GradientAuditor, get_auditor
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function.audit import audit_samples
from gradkeel.audit._function.samples import SampleCall
from gradkeel.audit._results import FunctionAudit

# Neither is a module's name.
TORCH, BUILT_IN = "<op_db>", "<built in>"

_SAMPLES_SEEN, _SAMPLES_RUN, _MAX_ELEMENTS = 200, 10, 2000


@functools.cache
def catalog_of(origin: str, seed: int | None = None) -> "_OpDb | _Registered":
    """Return a catalog, which has ``categories``, ``subjects(name)`` and ``audit(name)``.

    The reproducers in saved reports call this and those methods, so they must keep their names.
    """
    return _OpDb(seed or 0) if origin == TORCH else _Registered(origin, seed)


class _Registered:
    """The operations that a module registers with get_auditor() or with a global auditor."""

    def __init__(self, origin: str, seed: int | None) -> None:
        self._origin = origin
        if origin == BUILT_IN:
            pairs = [(x, AuditConfig()) for x in get_auditor()._built_ins.values()]
        else:
            own = vars(import_target(origin)).values()
            auditors = [get_auditor(), *(x for x in own if isinstance(x, GradientAuditor))]
            pairs = [(x, y._config) for y in auditors for x in y._registered.values()]
        self._operations = {}
        for operation, config in pairs:
            config = operation.config or config
            config = config if seed is None else replace(config, seed=seed)
            self._operations[operation.name] = operation, config
        self.categories = {name: x.category for name, (x, _) in self._operations.items()}

    def subjects(self, name: str) -> list[SampleCall]:
        operation, config = self._operations[name]
        return operation.sample_calls(config.seed)

    def audit(self, name: str) -> FunctionAudit:
        operation, config = self._operations[name]
        return replace(operation, config=None).audit(config, self._origin)


class _OpDb:
    def __init__(self, seed: int) -> None:
        warnings.simplefilter("ignore")  # Many entries are deprecated.
        # Torch's samples vary the shape already, and know which shapes are allowed.
        self._config = AuditConfig(shapes=(), seed=seed)
        self.categories = op_db.categories()

    def subjects(self, name: str) -> list[SampleCall]:
        """Return samples from all over torch's list, with a typical one first."""
        torch.manual_seed(0)
        samples = [SampleCall(*x) for x in op_db.samples(name, _SAMPLES_SEEN)]
        samples = [x for x in samples if _size(x) <= _MAX_ELEMENTS] or samples[:1]
        samples = [x for x in samples if _size(x)] or samples
        samples = samples[:: -(-len(samples) // _SAMPLES_RUN) or 1]
        samples.sort(key=lambda x: not (x.wanted and _size(x) > 8 and x.tensors[0].dim() > 1))
        for index, sample in enumerate(samples):
            sample.address = TORCH, name, index
        return samples

    def audit(self, name: str) -> FunctionAudit:
        category = self.categories[name]
        if op_db.returns_garbage(name):
            note = "The operation returns uninitialized memory, so there is no gradient to check."
            return FunctionAudit(name, "not_applicable", category, notes=(note,))
        if not (samples := self.subjects(name)):
            note = "Torch's op_db has no sample inputs for this operation on the CPU."
            return FunctionAudit(name, "inconclusive", category, notes=(note,))
        audit = audit_samples(name, samples, self._config, in_depth=1)
        return replace(audit, category=category)


def _size(sample: SampleCall) -> int:
    return sum(tensor.numel() for tensor in sample.tensors)
