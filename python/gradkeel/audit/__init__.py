"""Which gradients are missing or wrong: in a function, in a model, or in all of torch."""

from gradkeel.audit._auditor import GradientAuditor, get_auditor
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function import assert_gradients, audit_function
from gradkeel.audit._model import audit_model
from gradkeel.audit._model_results import ModelAudit, ModelFinding
from gradkeel.audit._report import AuditReport
from gradkeel.audit._results import Failure, FunctionAudit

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
