"""analyze_graph, and its result as data, as text and as a page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradkeel._arguments import as_config, check_count
from gradkeel._text import some_of, text_table, wrapped
from gradkeel.graph import _units
from gradkeel.graph._analysis.bottlenecks import Bottlenecks, analyze_bottlenecks
from gradkeel.graph._analysis.data_flow import DataFlow, analyze_data_flow
from gradkeel.graph._analysis.flops import Flops, analyze_flops
from gradkeel.graph._analysis.memory import Memory, analyze_memory
from gradkeel.graph._analysis.module_table import costliest_module, module_table
from gradkeel.graph._analysis.statistics import Statistics, analyze_statistics
from gradkeel.graph._config import AnalysisConfig
from gradkeel.graph._graph import Graph
from gradkeel.graph._memory_plan import MemoryPlan
from gradkeel.graph._nodes import KINDS, Node
from gradkeel.graph._opportunities import Finding, find_opportunities
from gradkeel.graph._sums import known_sum, timeline_of
from gradkeel.graph._units import UNKNOWN, in_bytes, in_bytes_by_kind, in_flops, in_full, in_seconds
from gradkeel.report import ReportableResult, Section

# How much is shown in a terminal, and on a page.
_SCREEN_ROWS, _SCREEN_FINDINGS = 40, 8
_PAGE_ROWS, _PAGE_FINDINGS, _CHART_POINTS = 1000, 200, 2000


@dataclass(frozen=True, repr=False)
class GraphAnalysis(ReportableResult):
    """The result of :func:`~gradkeel.analyze_graph`.

    Printing it shows a table of costs by module, the totals, and the largest findings. An analysis
    that the config turned off is None.

    Attributes:
        parameters: The number of elements in the model's parameters. A tied parameter counts once.
        time: The sum of the nodes' times in seconds, or None if no node has a time.
        flops: FLOP counts: in total, and by phase, node type and module.
        memory: The peak memory, what is allocated at the peak, and the memory at every node.
        data_flow: When each value is created, used and freed, and which values could share a
            buffer.
        bottlenecks: The slow nodes, the critical path, and the branches that could run in parallel.
        opportunities: Findings about what to optimize. The one that saves the largest share of the
            pass is first.
        statistics: Counts that describe the graph's structure, such as its edges and its depth.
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
    _plan: MemoryPlan | None = None  # From `gradkeel graph --budget`.

    @property
    def recommendations(self) -> tuple[str, ...]:
        """Each finding in ``opportunities`` as text, with its place, its fix and its saving."""
        return tuple(map(str, self.opportunities or ()))

    def table(self, depth: int | None = None) -> str:
        """Return the table of parameters, FLOPs, memory and time by module, as text.

        Args:
            depth: How many levels of submodules to show. By default, as many as fit on a screen.
        """
        if depth is not None:
            check_count("depth", depth, 0)
        titles, rows = module_table(self._graph, self.flops, self.memory, _SCREEN_ROWS, depth)
        lines = [["module", "type", *titles]]
        for row in rows:
            name = "  " * row.depth + (row.path or "(model)")
            lines.append([name, row.type or UNKNOWN, *(row.cells[x].text for x in titles)])
        return "\n".join(text_table(lines, 2)) if rows else ""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain Python values."""
        return super().to_dict() | ({"plan": self._plan.to_dict()} if self._plan else {})

    def __str__(self) -> str:
        return describe(self)

    __repr__ = __str__

    def _section(self) -> Section:
        graph, timeline = self._graph, self.memory and self.memory.timeline
        titles, rows = module_table(graph, self.flops, self.memory, _PAGE_ROWS)
        values = {
            "name": graph.modules[0].type if graph.modules else "Graph",
            "analysis": self,
            "headline": headline(self),
            # The cost stands beside the name, where the narrowest window still shows it.
            "titles": sorted(titles, key=lambda title: title not in ("FLOPs", "share", "time")),
            "costliest": costliest_module(graph, self.flops),
            "modules": rows,
            "findings": (self.opportunities or ())[:_PAGE_FINDINGS],
            "chart_data": _memory_chart(graph, timeline) if timeline else None,
            "plan": self._plan,
            "units": _units,
        }
        return Section("Graph", "graph/templates/graph.html", values)


def analyze_graph(
    graph: Graph, config: AnalysisConfig | Mapping[str, Any] | None = None
) -> GraphAnalysis:
    """Compute a graph's FLOPs, memory, data flow, bottlenecks and statistics, and what to optimize.

    Args:
        graph: A graph that was captured, loaded from a file or built by hand.
        config: Which analyses to run, and their thresholds: an
            :class:`~gradkeel.graph.AnalysisConfig` or a dict of its fields. By default, all run.

    Returns:
        The results, which you can print, convert to JSON or save as an HTML page.

    Example:
        >>> from gradkeel import capture_graph
        >>> analysis = analyze_graph(capture_graph(torch.nn.Linear(4, 2), torch.ones(8, 4)))
        >>> analysis.parameters, analysis.flops.matmul, analysis.memory.peak
        (10, 128, 232)
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must be a Graph, such as capture_graph returns; got {type(graph).__name__}"
        )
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


def describe(analysis: GraphAnalysis, depth: int | None = None) -> str:
    """Return the table by module, the headline and the largest findings."""
    totals = [x for name, text in headline(analysis) for x in wrapped(text, f"{name:<15}")]
    findings = analysis.opportunities or ()
    advice = [y for x in findings[:_SCREEN_FINDINGS] for y in wrapped(str(x), f"{x.priority:<8}")]
    if len(findings) > _SCREEN_FINDINGS:
        advice.append(f"... and {len(findings) - _SCREEN_FINDINGS:,} smaller opportunities")
    parts = analysis.table(depth), "\n".join(totals), "\n".join(advice), str(analysis._plan or "")
    return "\n\n".join(filter(None, parts))


def headline(analysis: GraphAnalysis) -> list[tuple[str, str]]:
    """Return the main totals that are known, each with its name."""
    flops, memory, paths = analysis.flops, analysis.memory, analysis.bottlenecks
    lines = {"Nodes": in_full(len(analysis._graph)), "Parameters": in_full(analysis.parameters)}
    if flops and flops.total is not None:
        lines["FLOPs"] = f"{flops.total:,}, of which {in_full(flops.matmul)} in matrix products"
        lines["FLOPs"] += f"; {flops.intensity:.3g} per byte moved" if flops.intensity else ""
    if costliest := costliest_module(analysis._graph, flops):
        lines["Costliest"] = str(costliest)
    if flops and flops.uncounted:
        calls = [f"{op} ({n:,})" for op, n in flops.uncounted.items()]
        lines["Uncounted"] = f"no FLOP formula for {some_of(calls, 10)}"
    if memory and memory.peak:
        lines["Peak memory"] = f"{in_bytes(memory.peak)}: {in_bytes_by_kind(memory.by_kind)}"
        lines["Measured peak"] = in_bytes(memory.measured_peak)
        if memory.saved:
            lines["Autograd saves"] = f"{in_bytes(memory.saved)} for the backward pass"
    lines["Time"] = in_seconds(analysis.time)
    if paths and paths.critical_path:
        lengths = {"time": in_seconds(paths.length), "flops": f"{in_flops(paths.length)}FLOPs"}
        length = f", {lengths[paths.measure]}" if paths.measure in lengths else ""
        lines["Critical path"] = f"{len(paths.critical_path):,} nodes{length}"
    if paths and paths.slow_nodes:
        slow = [f"{_label(x)} ({in_seconds(x.time)})" for x in paths.slow_nodes]
        lines["Slow nodes"] = some_of(slow, 3)
    return [(name, text) for name, text in lines.items() if text != UNKNOWN]


def _label(node: Node) -> str:
    return f"{node.id} in {node.module}" if node.module else str(node.id)


def _memory_chart(graph: Graph, totals: tuple[int, ...]) -> dict[str, Any]:
    """Return the chart's data. A long pass is thinned to the highest node of each span."""
    spans = np.array_split(np.arange(len(totals)), min(len(totals), _CHART_POINTS))
    drawn = [max(span.tolist(), key=totals.__getitem__) for span in spans]
    series = []
    for kind in KINDS:
        alive = timeline_of((value for value in graph.values if value.kind == kind), len(graph))
        if any(alive):
            series.append((kind, [alive[position] for position in drawn]))
    return {
        "positions": drawn,
        "labels": [_label(graph.nodes[position]) for position in drawn],
        "series": series,
        "peak": (totals.index(max(totals)), max(totals), in_bytes(max(totals))),
        "backward": next((node.position for node in graph if node.phase == "backward"), None),
    }
