"""Which loss term, operation and line made a gradient NaN; and terms that do not."""

from gradkeel.losses._debugger import LossDebugger
from gradkeel.losses._likelihood import likelihood_terms
from gradkeel.losses._results import Fault, LogEntry, LossReport, TermHealth

__all__ = ["Fault", "LogEntry", "LossDebugger", "LossReport", "TermHealth", "likelihood_terms"]
