"""analyze_graph and its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradkeel._arguments import as_config
from gradkeel.graph._config import AnalysisConfig
from gradkeel.graph._data_flow import DataFlow, analyze_data_flow
from gradkeel.graph._flops import Flops, analyze_flops
from gradkeel.graph._graph import Graph
from gradkeel.graph._html import graph_values
from gradkeel.graph._memory import Memory, analyze_memory
from gradkeel.graph._opportunities import Finding, find_opportunities
from gradkeel.graph._paths import Bottlenecks, analyze_bottlenecks
from gradkeel.graph._statistics import Statistics, analyze_statistics
from gradkeel.graph._sums import known_sum
from gradkeel.report import ReportableResult, Section


@dataclass(frozen=True, repr=False)
class GraphAnalysis(ReportableResult):
    """All that is known of a graph. Printed, it is a table by module and the main findings.

    Attributes:
        parameters: How many elements the model's have, with a tied one counted once.
        time: The sum of the nodes' times, in seconds.
        opportunities: The largest share of the pass first.
    """

    parameters: int | None
    time: float | None
    flops: Flops | None
    memory: Memory | None
    data_flow: DataFlow | None
    bottlenecks: Bottlenecks | None
    opportunities: tuple[Finding, ...] | None
    statistics: Statistics | None
    _graph: Graph = field(compare=False)

    @property
    def recommendations(self) -> tuple[str, ...]:
        """The opportunities, in words."""
        return tuple(map(str, self.opportunities or ()))

    def table(self, depth: int | None = None) -> str:
        """Return the table by module, down to this depth or by default as far as fits a screen."""
        from gradkeel.graph._text import module_table

        return module_table(self, depth)

    def __str__(self) -> str:
        from gradkeel.graph._text import describe

        return describe(self)

    __repr__ = __str__

    def _section(self) -> Section:
        return Section("Graph", "graph/templates/graph.html", graph_values(self))


def analyze_graph(
    graph: Graph, config: AnalysisConfig | Mapping[str, Any] | None = None
) -> GraphAnalysis:
    """Work out a graph's FLOPs, memory, data flow, bottlenecks, opportunities and statistics.

    Args:
        graph: Captured, loaded or made by hand.
        config: An :class:`~gradkeel.graph.AnalysisConfig`, or a dict of its fields.

    Example:
        >>> from gradkeel import capture_graph
        >>> analysis = analyze_graph(capture_graph(torch.nn.Linear(4, 2), torch.ones(8, 4)))
        >>> analysis.parameters, analysis.flops.matmul, analysis.memory.peak
        (10, 128, 232)
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a Graph, as from capture_graph; got {type(graph).__name__}")
    config = as_config(AnalysisConfig, config)
    return GraphAnalysis(
        known_sum(part.parameters for part in graph.modules or graph.nodes),
        known_sum(node.time for node in graph) if graph.nodes else None,
        analyze_flops(graph) if config.flops else None,
        analyze_memory(graph) if config.memory else None,
        analyze_data_flow(graph) if config.data_flow else None,
        analyze_bottlenecks(graph, config.time_threshold) if config.bottlenecks else None,
        find_opportunities(graph, config) if config.opportunities else None,
        analyze_statistics(graph) if config.statistics else None,
        graph,
    )
