"""The FLOP counts of a whole graph."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import PRODUCT_TYPES, Node
from gradkeel.graph._sums import by_key, by_module, known_sum


@dataclass(frozen=True)
class Flops(Result):
    """FLOP counts, summed over the nodes whose FLOPs are known. A sum is None if none are known.

    Attributes:
        total: The FLOPs of all operators.
        matmul: The FLOPs of the matrix products, including those in convolutions, attention and
            recurrent layers.
        by_phase: The FLOPs of the ``"forward"``, ``"backward"`` and ``"optimizer"`` phases.
        by_type: The FLOPs of each type of node.
        by_module: The FLOPs of each module, including its submodules.
        top: The ten nodes with the most FLOPs.
        intensity: The arithmetic intensity: FLOPs per byte read or written.
        span: The FLOPs of the dependency path that has the most.
        parallelism: ``total / span``, which is how many nodes could run at once on average.
        depth: The largest number of nodes on one dependency path, not counting nodes with 0 FLOPs.
        uncounted: For each operator that has no FLOP formula, how many times it ran.
    """

    total: int | None
    matmul: int | None
    by_phase: dict[str, int]
    by_type: dict[str, int]
    by_module: dict[str, int] = field(repr=False)
    top: tuple[Node, ...] = field(repr=False)
    intensity: float | None
    span: int | None
    parallelism: float | None
    depth: int
    uncounted: dict[str, int]


def analyze_flops(graph: Graph) -> Flops:
    # Leave out nodes with 0 FLOPs, so that the total is None, not 0, if all others are unknown.
    working = [node for node in graph if node.flops != 0]
    total = known_sum(node.flops for node in working)
    products = [x.matmul_flops for x in working if x.type in PRODUCT_TYPES or x.matmul_flops]
    span = int(max(graph._topology.path_lengths([node.flops or 0 for node in graph]), default=0))
    moving = [node for node in graph if node.traffic and node.flops is not None]
    traffic = sum(node.traffic or 0 for node in moving)
    return Flops(
        total=total,
        matmul=None if total is None else known_sum(products),
        by_phase=by_key((node.phase, node.flops) for node in graph),
        by_type=by_key((node.type, node.flops) for node in working),
        by_module=by_module((node.module, node.flops) for node in graph),
        top=tuple(heapq.nlargest(10, (x for x in working if x.flops), key=lambda x: x.flops or 0)),
        intensity=sum(node.flops or 0 for node in moving) / traffic if traffic else None,
        span=None if total is None else span,
        parallelism=total / span if total else None,
        depth=int(
            max(graph._topology.path_lengths([node.flops != 0 for node in graph]), default=0)
        ),
        uncounted=dict(Counter(node.op for node in working if node.flops is None).most_common()),
    )
