"""A model's operations as a graph: FLOPs, memory, the critical path, and what to optimize."""

from gradkeel.graph._analysis.result import GraphAnalysis, analyze_graph
from gradkeel.graph._analysis.result import describe as describe
from gradkeel.graph._analysis.result import headline as headline
from gradkeel.graph._capture.capture import capture_graph
from gradkeel.graph._capture.growth import measure_growth
from gradkeel.graph._config import AnalysisConfig
from gradkeel.graph._costs.formulas import register_formula
from gradkeel.graph._graph import Graph
from gradkeel.graph._memory_plan import MemoryPlan
from gradkeel.graph._nodes import Node
from gradkeel.graph._planning.budget import read_budget as read_budget
from gradkeel.graph._planning.plan import plan_memory

__all__ = [
    "AnalysisConfig",
    "Graph",
    "GraphAnalysis",
    "MemoryPlan",
    "Node",
    "analyze_graph",
    "capture_graph",
    "measure_growth",
    "plan_memory",
    "register_formula",
]


# Pickles then name this package, and survive a move of the module behind it.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
