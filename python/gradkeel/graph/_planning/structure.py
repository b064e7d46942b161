"""Finding the parts of a model that a change applies to, in the graph of its training step."""

from collections import defaultdict

from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import Node, enclosing, size_of
from gradkeel.graph._planning.setups import Head

_LISTS = "ModuleList", "Sequential"
_COPIES = "to_copy", "clone"


def sets_of_blocks(graph: Graph) -> list[list[str]]:
    """Return the ways to divide the model into modules to checkpoint or shard, the coarsest first.

    Transformer layers are the children of a list. A ResNet's blocks are in a list in a list.
    """
    types = {module.path: module.type for module in graph.modules}
    firsts: dict[str, int] = {}
    for node in graph:
        for path in enclosing(node.module)[1:] if node.phase == "forward" else ():
            firsts.setdefault(path, node.position)
    parents = {path.rpartition(".")[0] for path in types if path}
    by_depth = defaultdict(list)
    for path in sorted(firsts.keys() & parents, key=firsts.__getitem__):
        *around, _ = enclosing(path)
        if types[path] != "ModuleList" and types.get(around[-1]) in _LISTS:
            by_depth[sum(types.get(outer) in _LISTS for outer in around)].append(path)
        elif types[path] != "ModuleList" and len(around) == 1:
            by_depth[0].append(path)
    return [by_depth[depth] for depth in (1, 2, 0) if by_depth[depth]]


def head_of(graph: Graph) -> Head | None:
    """Return the Linear layer that feeds the largest cross-entropy through only copies or views."""
    forward = [node for node in graph if node.phase == "forward"]
    softmaxes = [node for node in forward if node.op == "log_softmax"]
    if not (softmaxes and has_class_targets(graph)):
        return None
    node = max(softmaxes, key=lambda node: size_of(node.shape) or 0)
    while node.dependencies and _passes_on(node := graph[node.dependencies[0]]):
        pass
    is_linear = any(x.path == node.module and x.type == "Linear" for x in graph.modules)
    if node.type == "matmul" and is_linear and node.module and node.shape and node.shape[-1]:
        return Head(node.module, node.shape[-1])
    return None


def _passes_on(node: Node) -> bool:
    return "view" in node.traits or node.op in _COPIES


def has_class_targets(graph: Graph) -> bool:
    return any(node.op.startswith("nll_loss") and node.phase == "forward" for node in graph)


def has_batch_statistics(graph: Graph) -> bool:
    return any("batch_norm" in node.op and "training" in node.traits for node in graph)


def has_float32_products(graph: Graph) -> bool:
    products = (x for x in graph if x.matmul_flops and x.phase == "forward")
    return any(node.dtype == "float32" for node in products)


def forward_share(graph: Graph, paths: list[str]) -> float:
    """Return these modules' forward FLOPs as a fraction of the model's forward and backward."""
    chosen, total, inside = set(paths), 0, 0
    for node in graph:
        total += (node.flops or 0) * (node.phase != "optimizer")
        if node.phase == "forward" and not chosen.isdisjoint(enclosing(node.module)):
            inside += node.flops or 0
    return inside / max(total, 1)
