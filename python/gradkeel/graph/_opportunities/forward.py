"""The forward pass as its author wrote it: without views, and without autograd's nodes."""

from collections import Counter

from gradkeel.graph._graph import Graph
from gradkeel.graph._nodes import Node, Value


class Forward:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._needs, self._users = graph._computing_edges
        self.nodes = [x for x in graph if x.phase == "forward" and x.position in self._needs]
        writes = Counter(index for node in graph for index in node.writes)
        self._changed = {
            index
            for index, count in writes.items()
            if count > (graph.values[index].birth is not None)
        }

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
