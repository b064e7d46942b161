"""A graph's analysis, for its HTML template."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gradkeel.graph import _units
from gradkeel.graph._memory import timeline_of
from gradkeel.graph._nodes import KINDS
from gradkeel.graph._text import headline, label_of, module_rows

if TYPE_CHECKING:
    from gradkeel.graph._analysis import GraphAnalysis
    from gradkeel.graph._graph import Graph

_MAX_POINTS = 2000
_MAX_MODULES = 1000
_MAX_FINDINGS = 200


def graph_values(analysis: GraphAnalysis) -> dict[str, Any]:
    graph, memory = analysis._graph, analysis.memory
    titles, rows = module_rows(analysis, None, _MAX_MODULES)
    return {
        "name": graph.modules[0].type if graph.modules else "Graph",
        "analysis": analysis,
        "headline": headline(analysis),
        "titles": titles,
        "modules": rows,
        "findings": (analysis.opportunities or ())[:_MAX_FINDINGS],
        "chart_data": _timeline(graph, memory.timeline) if memory and memory.timeline else None,
        "units": _units,
    }


def _timeline(graph: Graph, totals: tuple[int, ...]) -> dict[str, Any]:
    """A long pass is drawn by the fullest node of each stretch, so that no peak is lost."""
    stretches = np.array_split(np.arange(len(totals)), min(len(totals), _MAX_POINTS))
    drawn = [max(stretch.tolist(), key=totals.__getitem__) for stretch in stretches]
    series = []
    for kind in KINDS:
        alive = timeline_of((value for value in graph.values if value.kind == kind), len(graph))
        if any(alive):
            series.append((kind, [alive[position] for position in drawn]))
    return {
        "positions": drawn,
        "labels": [label_of(graph.nodes[position]) for position in drawn],
        "series": series,
        "peak": (totals.index(max(totals)), max(totals), _units.in_bytes(max(totals))),
        "backward": next((node.position for node in graph if node.phase == "backward"), None),
    }
