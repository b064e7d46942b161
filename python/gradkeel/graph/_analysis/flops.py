"""The arithmetic of a whole graph."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import PRODUCT_TYPES, Node
from gradkeel.graph._sums import by_key, by_module, known_sum


@dataclass(frozen=True)
class Flops(Result):
    """Sums over the nodes that have a count. They are None if none has.

    Attributes:
        total: All of them.
        matmul: Those of matrix products, convolutions, attention and recurrent layers.
        by_phase: The total of the forward pass, of the backward pass and of any optimizer.
        by_type: The total by type of node.
        by_module: The total by module, each with all that is inside it.
        top: The ten costliest nodes.
        intensity: FLOPs for each byte read or written.
        span: The FLOPs on the costliest path.
        parallelism: ``total / span``: how many nodes could run at once, on average.
        depth: The most nodes with any FLOPs that must run one after another.
        uncounted: How often each operator without a formula ran.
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
    # Nodes that are known to be free say nothing of the size of the rest.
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
