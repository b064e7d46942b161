"""A model's operations as a graph: FLOPs, memory, the critical path, and what to optimize."""

from gradkeel.graph._analysis import GraphAnalysis, analyze_graph
from gradkeel.graph._capture import capture_graph
from gradkeel.graph._config import AnalysisConfig
from gradkeel.graph._costs import register_formula
from gradkeel.graph._graph import Graph
from gradkeel.graph._growth import measure_growth
from gradkeel.graph._nodes import Node

__all__ = [
    "AnalysisConfig",
    "Graph",
    "GraphAnalysis",
    "Node",
    "analyze_graph",
    "capture_graph",
    "measure_growth",
    "register_formula",
]
