"""Putting nodes in an order in which they can run, or saying why there is none."""

import heapq
from collections import Counter
from collections.abc import Sequence

from gradkeel._text import some_of
from gradkeel.graph._nodes import NodeId


def topological_order(ids: Sequence[NodeId], needs: Sequence[Sequence[NodeId]]) -> list[int]:
    """Return the indices of the nodes, as near to the given order as their dependencies allow."""
    places = {name: index for index, name in enumerate(ids)}
    if len(spellings := Counter(map(str, ids))) < len(ids):  # As keys in JSON, 1 is "1".
        repeated = list(dict.fromkeys(repr(name) for name in ids if spellings[str(name)] > 1))
        raise ValueError(f"each node needs an id of its own, but these repeat: {some_of(repeated)}")
    if unknown := [
        f"{name!r} depends on {need!r}"
        for name, own in zip(ids, needs, strict=True)
        for need in own
        if need not in places
    ]:
        raise ValueError(f"unknown dependency: {some_of(unknown)}")

    waiting = [len(own) for own in needs]
    users: list[list[int]] = [[] for _ in ids]
    for index, own in enumerate(needs):
        for need in own:
            users[places[need]].append(index)
    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for user in users[index]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) == len(ids):
        return order

    # Each node that still waits does so for another, so following them must come round.
    path: dict[int, int] = {}
    index = waiting.index(max(waiting))
    while index not in path:
        path[index] = len(path)
        index = next(places[need] for need in needs[index] if waiting[places[need]])
    cycle = [repr(ids[place]) for place in list(path)[path[index] :]]
    raise ValueError(
        f"the graph has a cycle, in which each node depends on the next: {some_of(cycle, 20)}"
    )
