"""Finding what could be made faster or smaller. Each finder reads only the graph."""

from gradkeel.graph._config import AnalysisConfig
from gradkeel.graph._graph import Graph
from gradkeel.graph._opportunities import fusion, memory, waste
from gradkeel.graph._opportunities.findings import Finding, ForwardPass, Saving, findings_from

__all__ = ["Finding", "Saving", "find_opportunities"]


def find_opportunities(graph: Graph, config: AnalysisConfig) -> tuple[Finding, ...]:
    forward = ForwardPass(graph)
    matches = [
        *fusion.products_with_sums(forward),
        *fusion.elementwise_chains(forward),
        *fusion.convolutions_with_norms(forward),
        *fusion.handwritten_attention(forward),
        *waste.repeats(forward),
        *waste.dead_results(forward),
        *waste.constants(forward),
        *waste.copies(forward),
        *waste.host_reads(forward),
        *memory.large_tensors(graph, config.size_threshold),
        *memory.wide_products(graph),
        *memory.checkpoint_blocks(graph),
    ]
    return findings_from(graph, matches)
