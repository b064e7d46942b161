"""What the searches for opportunities read, and how their matches become findings."""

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
    "fuse_matmul_add": "Use torch.addmm, baddbmm or F.linear, which add as they multiply.",
    "fuse_elementwise": "Use torch.compile or a fused function, to read memory once.",
    "fuse_conv_batch_norm": "Fold the norm into the weights, with "
    "torch.nn.utils.fuse_conv_bn_eval.",
    "handwritten_attention": "Use F.scaled_dot_product_attention, or need_weights=False in "
    "MultiheadAttention.",
    "repeated_subexpression": "Compute it once, and reuse the result.",
    "dead_result": "Remove it, or compute it only when it is wanted.",
    "recomputed_constant": "Compute it once for each input shape, and keep it in a buffer.",
    "needless_copy": "Use the tensor itself.",
    "needless_cast": "Stay in one type, unless the rounding is intended.",
    "host_read_in_loop": "Keep the values in a tensor, and read them after the loop: each read "
    "waits for a GPU.",
    "large_tensor": "Compute it in chunks.",
    "lower_precision": "Try torch.autocast with bfloat16, and check the accuracy.",
    "checkpoint": "Wrap them in torch.utils.checkpoint.checkpoint.",
}
# The other fixes are easy.
_DIFFICULTIES = {"large_tensor": "hard"} | dict.fromkeys(
    ("handwritten_attention", "host_read_in_loop", "lower_precision", "checkpoint"), "medium"
)


@dataclass(frozen=True)
class Saving(Result):
    """What a change would take off the pass. None where that cannot be derived.

    Attributes:
        flops: Those of the nodes that would go.
        traffic: Bytes that would not be read or written.
        memory: Bytes that would not be needed at one time.
        time: The measured seconds of the nodes that would go.
    """

    flops: int | None = None
    traffic: int | None = None
    memory: int | None = None
    time: float | None = None

    def __str__(self) -> str:
        parts = (
            self.time and in_seconds(self.time),
            self.flops and f"{in_flops(self.flops)}FLOPs",
            self.traffic and f"{in_bytes(self.traffic)} of traffic",
            self.memory and f"{in_bytes(self.memory)} of memory",
        )
        return ", ".join(str(part) for part in parts if part) or "an unknown amount"


@dataclass(frozen=True)
class Finding(Result):
    """One opportunity, at every place where the same line has it.

    Attributes:
        kind: Such as ``"dead_result"``. docs/graph.md lists them.
        message: What was found.
        fix: What to do.
        nodes: All that it concerns.
        count: At how many places.
        file: With ``line``, the first one's place in your own code.
        line: The number of that line.
        module: The first one's.
        saving: Of them all. Findings may overlap, so their savings do not add up.
        share: The largest share of the pass's time, FLOPs, traffic or peak memory that it saves.
        priority: ``"high"`` from a share of 10%, ``"medium"`` from 1%, or else ``"low"``.
        difficulty: ``"easy"``, ``"medium"`` or ``"hard"``.
        library_line: Its place in an installed package other than torch, if it is in one.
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
        parts = (
            self.file and f"{self.file}:{self.line}",
            self.library_line and f"through {self.library_line}",
            self.module and f"in {self.module}",
        )
        where = ", ".join(filter(None, parts)) or f"node {self.nodes[0]}"
        return where + (f", {self.count:,} times" if self.count > 1 else "")

    def __str__(self) -> str:
        return f"{self.message} ({self.place}). {self.fix} It saves {self.saving}."


class Match(NamedTuple):
    """One place. Its first node gives the source line."""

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
    """Inside torch, the module's name says more than the line does."""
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
        # The places may never be alive together.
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
        """Return the one node that needs this one's result, if nothing else ever sees it."""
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
        """Whether the model returns or keeps what the node wrote, apart from one kind of value."""
        results = (x for x in self.results(node) if x.kind != ignoring)
        return any(x.birth is None or {"output", "kept"} & {*x.traits} for x in results)

    def is_changed(self, indices: tuple[int, ...]) -> bool:
        """Whether any of these values is written again after it was made."""
        return not self._changed.isdisjoint(indices)
