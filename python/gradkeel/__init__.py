"""Know that your gradients are sound, at no cost in speed."""

from importlib.metadata import version as _version

from gradkeel._errors import GradkeelWarning, NonFiniteGradientError
from gradkeel.graph import Graph, analyze_graph, capture_graph
from gradkeel.losses import LossDebugger, likelihood_terms
from gradkeel.monitor import Alert, GradientMonitor, NormTracker, RunLog
from gradkeel.optim import BGEAdam
from gradkeel.stats import tensor_stats

__all__ = [
    "Alert",
    "BGEAdam",
    "GradientMonitor",
    "GradkeelWarning",
    "Graph",
    "LossDebugger",
    "NonFiniteGradientError",
    "NormTracker",
    "RunLog",
    "analyze_graph",
    "capture_graph",
    "likelihood_terms",
    "tensor_stats",
]
__version__ = _version("gradkeel")
