"""Find missing or wrong gradients in a function, in a model, or in torch's own operators."""

from gradkeel.audit._catalogs.auditor import GradientAuditor, get_auditor
from gradkeel.audit._catalogs.catalogs import BUILT_IN as BUILT_IN
from gradkeel.audit._catalogs.catalogs import TORCH as TORCH
from gradkeel.audit._catalogs.workers import Job as Job
from gradkeel.audit._catalogs.workers import LoadingError as LoadingError
from gradkeel.audit._catalogs.workers import audit_in_workers as audit_in_workers
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function.audit import assert_gradients, audit_function
from gradkeel.audit._model.audit import audit_model
from gradkeel.audit._model.results import ModelAudit, ModelFinding
from gradkeel.audit._results import AuditReport, Failure, FunctionAudit

__all__ = [
    "AuditConfig",
    "AuditReport",
    "Failure",
    "FunctionAudit",
    "GradientAuditor",
    "ModelAudit",
    "ModelFinding",
    "assert_gradients",
    "audit_function",
    "audit_model",
    "get_auditor",
]


# Pickles then name this package, and survive a move of the module behind it.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
