"""Findings, and the view of the forward pass in which the finders search for them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradkeel._results import Result
from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import Node, NodeId, Value
from gradkeel.graph._sums import known_sum, timeline_of
from gradkeel.graph._units import in_bytes, in_flops, in_seconds

_FIXES = {
    "fuse_matmul_add": "Use torch.addmm, torch.baddbmm or F.linear, which multiply and add in one "
    "kernel.",
    "fuse_elementwise": "Use torch.compile or a fused function, so that the intermediate results "
    "are not written to memory.",
    "fuse_conv_batch_norm": "Fold the batch norm into the convolution's weights with "
    "torch.nn.utils.fuse_conv_bn_eval.",
    "handwritten_attention": "Use F.scaled_dot_product_attention, or pass need_weights=False to "
    "MultiheadAttention.",
    "repeated_subexpression": "Compute it once, and reuse the result.",
    "dead_result": "Remove the computation, or run it only when you need its result.",
    "recomputed_constant": "Compute it once for each input shape, and keep it in a buffer.",
    "needless_copy": "Use the original tensor instead of the copy.",
    "needless_cast": "Remove both casts, unless you intend the rounding.",
    "host_read_in_loop": "On a GPU, each read synchronizes. Collect the values in a tensor, and "
    "read them once after the loop.",
    "large_tensor": "Compute it in chunks, so that only one chunk is in memory at a time.",
    "lower_precision": "Try torch.autocast with bfloat16, and check the accuracy.",
    "checkpoint": "Use activation checkpointing there, with torch.utils.checkpoint.checkpoint.",
}
# The other fixes are easy.
_DIFFICULTIES = {"large_tensor": "hard"} | dict.fromkeys(
    ("handwritten_attention", "host_read_in_loop", "lower_precision", "checkpoint"), "medium"
)


@dataclass(frozen=True)
class Saving(Result):
    """What a fix would save in the captured pass. A field is None if the amount is not known.

    Attributes:
        flops: The FLOPs of the nodes that the fix removes.
        traffic: The bytes that would no longer be read or written.
        memory: The bytes that would no longer have to be allocated at the same time.
        time: The measured time of the nodes that the fix removes, in seconds.
    """

    flops: int | None = None
    traffic: int | None = None
    memory: int | None = None
    time: float | None = None

    def __str__(self) -> str:
        parts = (
            self.time and in_seconds(self.time),
            self.flops and f"{in_flops(self.flops)}FLOPs",
            self.traffic and f"{in_bytes(self.traffic)} of memory traffic",
            self.memory and f"{in_bytes(self.memory)} of memory",
        )
        return ", ".join(str(part) for part in parts if part) or "an unknown amount"


@dataclass(frozen=True)
class Finding(Result):
    """One opportunity to optimize, with every occurrence that comes from the same source line.

    Attributes:
        kind: The kind of opportunity, such as ``"dead_result"``. docs/graph.md lists the kinds.
        message: What was found.
        fix: What to do about it.
        nodes: The ids of all the nodes involved.
        count: The number of occurrences. A line in a block that repeats 12 times has 12.
        file: The file of your own code in which the first occurrence is.
        line: The line number in that file.
        module: The path of the module in which the first occurrence is.
        saving: What fixing all occurrences would save. Findings may overlap, so the savings of
            different findings do not add up.
        share: The saving as a fraction of the whole pass's time, FLOPs, memory traffic or peak
            memory, whichever fraction is largest.
        priority: ``"high"`` if ``share`` is at least 10%, ``"medium"`` if it is at least 1%, and
            otherwise ``"low"``.
        difficulty: How much work the fix is: ``"easy"``, ``"medium"`` or ``"hard"``.
        library_line: The file and line, if the code is in an installed package other than torch.
    """

    kind: str
    message: str
    fix: str
    nodes: tuple[NodeId, ...] = field(repr=False)
    count: int
    file: str | None
    line: int | None
    module: str | None
    saving: Saving
    share: float | None
    priority: str
    difficulty: str
    library_line: str | None = None

    @property
    def place(self) -> str:
        """The source line, the module and the number of occurrences, as text."""
        parts = (
            self.file and f"{self.file}:{self.line}",
            self.library_line and f"through {self.library_line}",
            self.module and f"in {self.module}",
        )
        where = ", ".join(filter(None, parts)) or f"node {self.nodes[0]}"
        return where + (f", {self.count:,} times" if self.count > 1 else "")

    def __str__(self) -> str:
        return f"{self.message} ({self.place}). {self.fix} That would save {self.saving}."


class Match(NamedTuple):
    """One occurrence of an opportunity. Its first node gives the source line."""

    kind: str
    message: str
    nodes: Sequence[Node]
    saving: Saving


def saving_without(nodes: Sequence[Node]) -> Saving:
    return Saving(
        flops=known_sum(node.flops for node in nodes),
        traffic=known_sum(node.traffic for node in nodes),
        time=known_sum(node.time for node in nodes),
    )


def _library_line(node: Node) -> str | None:
    """Return the node's line in a package, except in torch, where the module's name says more."""
    return None if (node.library_line or "").startswith("torch/") else node.library_line


def findings_from(graph: Graph, matches: Iterable[Match]) -> tuple[Finding, ...]:
    groups = defaultdict(list)
    for match in matches:
        first = match.nodes[0]
        groups[match.kind, match.message, first.file, first.line, _library_line(first)].append(
            match
        )
    peak = max(timeline_of(graph.values, len(graph)), default=0)
    totals = vars(saving_without(graph.nodes)) | {"memory": peak}

    findings = []
    for (kind, message, file, line, library_line), group in groups.items():
        saved = {name: known_sum(getattr(x.saving, name) for x in group) for name in totals}
        # Take the largest, since the places may never hold their memory at the same time.
        saved["memory"] = saved["memory"] and max(x.saving.memory or 0 for x in group)
        shares = [x / totals[name] for name, x in saved.items() if x is not None and totals[name]]
        share = max(shares, default=None)
        priority = "high" if (share or 0) >= 0.1 else "medium" if (share or 0) >= 0.01 else "low"
        nodes = tuple(dict.fromkeys(node.id for match in group for node in match.nodes))
        place = nodes, len(group), file, line, group[0].nodes[0].module
        worth = Saving(**saved), share, priority, _DIFFICULTIES.get(kind, "easy")
        findings.append(Finding(kind, message, _FIXES[kind], *place, *worth, library_line))
    return tuple(sorted(findings, key=lambda finding: -(finding.share or 0)))


class ForwardPass:
    """The forward pass as its author wrote it: without views, and without autograd's nodes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._needs, self._users = graph._topology.without_views
        self.nodes = [x for x in graph if x.phase == "forward" and x.position in self._needs]
        writes = Counter(index for node in graph for index in node.writes)
        self._changed = {x for x in writes if writes[x] > (graph.values[x].birth is not None)}

    def needs(self, node: Node) -> list[Node]:
        return [self.graph.nodes[index] for index in self._needs[node.position]]

    def users(self, node: Node) -> list[Node]:
        users = (self.graph.nodes[index] for index in self._users[node.position])
        return [user for user in users if user.phase == "forward"]

    def only_user(self, node: Node) -> Node | None:
        """Return the node that uses this node's result, if nothing else can see that result."""
        users = self.users(node)
        if len(users) != 1 or not node.writes:
            return None
        is_overwritten = node.writes[0] in users[0].writes
        return users[0] if is_overwritten or not self.escapes(node) else None

    def results(self, node: Node) -> list[Value]:
        return [self.graph.values[index] for index in node.writes]

    def operands(self, node: Node) -> list[Value]:
        return [self.graph.values[index] for index in node.reads]

    def escapes(self, node: Node, ignoring: str | None = None) -> bool:
        """Whether the model returns or keeps a result of the node not of kind ``ignoring``."""
        results = (x for x in self.results(node) if x.kind != ignoring)
        return any(x.birth is None or {"output", "kept"} & {*x.traits} for x in results)

    def is_changed(self, indices: tuple[int, ...]) -> bool:
        """Whether any of these values is written again after it was made."""
        return not self._changed.isdisjoint(indices)
