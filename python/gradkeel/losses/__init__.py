"""Trace a NaN gradient to its loss term, operation and line, and build censored likelihoods."""

from gradkeel.losses._debugger.debugger import LossDebugger
from gradkeel.losses._debugger.debugger import WatchedPass as WatchedPass
from gradkeel.losses._debugger.debugger import check_on_all_ranks as check_on_all_ranks
from gradkeel.losses._debugger.diagnosis import shared_faults as shared_faults
from gradkeel.losses._debugger.norms import norms_of as norms_of
from gradkeel.losses._debugger.results import Fault, LogEntry, LossReport, TermHealth
from gradkeel.losses._debugger.terms import TermsFunction as TermsFunction
from gradkeel.losses._debugger.terms import evaluate as evaluate
from gradkeel.losses._likelihood.terms import likelihood_terms

__all__ = ["Fault", "LogEntry", "LossDebugger", "LossReport", "TermHealth", "likelihood_terms"]
