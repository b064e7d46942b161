"""Monitors the health of a training run, gives alerts, and writes and reads the run log.

In this package, a "layer" is one parameter tensor, such as ``fc.weight``. The names that are not in
``__all__`` are internal, for use by the integrations and the command line.
"""

from gradkeel.monitor._monitor import GradientMonitor
from gradkeel.monitor._monitor import watcher_of as watcher_of
from gradkeel.monitor._results import HEALTHS as HEALTHS
from gradkeel.monitor._results import MODULE_STATISTICS as MODULE_STATISTICS
from gradkeel.monitor._results import TENSORBOARD_TAGS as TENSORBOARD_TAGS
from gradkeel.monitor._results import Alert, LayerHealth, MonitorResults
from gradkeel.monitor._results import Step as Step
from gradkeel.monitor._stories import stories as stories
from gradkeel.monitor._tracker import NormTracker
from gradkeel.monitor._watcher import Watcher as Watcher
from gradkeel.monitor.collect.layers import OfOptimizer as OfOptimizer
from gradkeel.monitor.collect.layers import param_groups as param_groups
from gradkeel.monitor.incidents.files import Incident
from gradkeel.monitor.incidents.replay import ReplayReport
from gradkeel.monitor.log.files import make_way as make_way
from gradkeel.monitor.log.format import LOG_FILES as LOG_FILES
from gradkeel.monitor.log.reader import RunLog
from gradkeel.monitor.log.reader import play_back as play_back
from gradkeel.monitor.log.reader import summarize_log as summarize_log
from gradkeel.monitor.log.tail import Tail as Tail
from gradkeel.monitor.log.tail import written_since as written_since
from gradkeel.monitor.summary.comparison.result import ComparedRun as ComparedRun
from gradkeel.monitor.summary.comparison.result import RunComparison as RunComparison
from gradkeel.monitor.summary.page import RunSummary as RunSummary
from gradkeel.monitor.summary.text import STYLES as STYLES
from gradkeel.monitor.summary.text import print_comparison as print_comparison
from gradkeel.monitor.summary.text import print_summary as print_summary

__all__ = [
    "Alert",
    "GradientMonitor",
    "Incident",
    "LayerHealth",
    "MonitorResults",
    "NormTracker",
    "ReplayReport",
    "RunLog",
]
