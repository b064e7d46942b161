"""The BGE-Adam optimizer."""

from gradkeel.optim._bge_adam import BGEAdam
from gradkeel.optim._bge_adam import add_observer as add_observer
from gradkeel.optim._bge_adam import has_stepped_in_backward as has_stepped_in_backward
from gradkeel.optim._bge_adam import remove_observer as remove_observer
from gradkeel.optim._bge_adam import stages_of as stages_of
from gradkeel.optim._in_parts.backward import (
    screening_steps_in_backward as screening_steps_in_backward,
)
from gradkeel.optim._muon.groups import divide_groups as divide_groups
from gradkeel.optim._observers import ObservedBatch as ObservedBatch
from gradkeel.optim._observers import ObservedStep as ObservedStep
from gradkeel.optim._rehearsal import rehearse_step as rehearse_step
from gradkeel.optim._rehearsal import state_bytes as state_bytes
from gradkeel.optim._reports import EntropyStats, MemoryUsage, PerformanceStats

__all__ = ["BGEAdam", "EntropyStats", "MemoryUsage", "PerformanceStats"]
