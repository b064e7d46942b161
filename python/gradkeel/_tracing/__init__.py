"""Intercepting operators, finding their source lines, and putting state back."""

from gradkeel._tracing.allocations import measure_peak
from gradkeel._tracing.calls import Call, eagerly, intercepting, operator_name
from gradkeel._tracing.containers import map_tensors, reachable_tensors, tensors_in
from gradkeel._tracing.data_parallel import (
    all_ranks,
    bypassing,
    find_wrappers,
    peers_of,
    refuse_shards,
)
from gradkeel._tracing.discovery import module_behind
from gradkeel._tracing.fakes import NEEDS_VALUES, faking
from gradkeel._tracing.gradients import (
    add,
    gradients,
    is_reentrant,
    leaves_among,
    nodes_behind,
    refuses_backward,
    saves_its_result,
    vector_picked_from,
    with_written_gradients,
    without_accumulation_hooks,
)
from gradkeel._tracing.journal import Journal, leaving_unchanged
from gradkeel._tracing.lineage import Cut, Lineage
from gradkeel._tracing.names import named_modules, named_tensors, trainable
from gradkeel._tracing.patches import (
    noticing_functions,
    noticing_host_reads,
    noticing_inner_backwards,
)
from gradkeel._tracing.reachable import walk
from gradkeel._tracing.sites import Locator, Site, is_differentiated
from gradkeel._tracing.snapshots import RandomState, Snapshot, keeping_random_state
from gradkeel._tracing.storages import (
    StorageNotes,
    identity_of,
    is_readable,
    place_of,
    storage_of,
    stored_count,
    stored_values,
)
from gradkeel._tracing.swaps import swapping_tensors

__all__ = [
    "NEEDS_VALUES",
    "Call",
    "Cut",
    "Journal",
    "Lineage",
    "Locator",
    "RandomState",
    "Site",
    "Snapshot",
    "StorageNotes",
    "add",
    "all_ranks",
    "bypassing",
    "eagerly",
    "faking",
    "find_wrappers",
    "gradients",
    "identity_of",
    "intercepting",
    "is_differentiated",
    "is_readable",
    "is_reentrant",
    "keeping_random_state",
    "leaves_among",
    "leaving_unchanged",
    "map_tensors",
    "measure_peak",
    "module_behind",
    "named_modules",
    "named_tensors",
    "nodes_behind",
    "noticing_functions",
    "noticing_host_reads",
    "noticing_inner_backwards",
    "operator_name",
    "peers_of",
    "place_of",
    "reachable_tensors",
    "refuse_shards",
    "refuses_backward",
    "saves_its_result",
    "storage_of",
    "stored_count",
    "stored_values",
    "swapping_tensors",
    "tensors_in",
    "trainable",
    "vector_picked_from",
    "walk",
    "with_written_gradients",
    "without_accumulation_hooks",
]
