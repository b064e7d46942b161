"""A PyTorch optimizer with clipping and NaN protection, and tools to check and debug gradients."""

from importlib.metadata import version as _version

from gradkeel._errors import FormatError, GradkeelError, GradkeelWarning, NonFiniteGradientError
from gradkeel._formats import serve_old_names as _serve_old_names
from gradkeel.audit import (
    GradientAuditor,
    assert_gradients,
    audit_function,
    audit_model,
    get_auditor,
)
from gradkeel.graph import Graph, analyze_graph, capture_graph
from gradkeel.losses import LossDebugger, likelihood_terms
from gradkeel.monitor import Alert, GradientMonitor, NormTracker, RunLog
from gradkeel.optim import BGEAdam
from gradkeel.stats import tensor_stats

__all__ = [
    "Alert",
    "BGEAdam",
    "FormatError",
    "GradientAuditor",
    "GradientMonitor",
    "GradkeelError",
    "GradkeelWarning",
    "Graph",
    "LossDebugger",
    "NonFiniteGradientError",
    "NormTracker",
    "RunLog",
    "analyze_graph",
    "assert_gradients",
    "audit_function",
    "audit_model",
    "capture_graph",
    "get_auditor",
    "likelihood_terms",
    "tensor_stats",
]
__version__ = _version("gradkeel")

_serve_old_names()
