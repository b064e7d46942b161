"""Finding unnecessary work. Work inside torch's layers is skipped: the user cannot change it."""

from collections import defaultdict
from collections.abc import Iterator

from gradkeel.graph._nodes import Node, Value
from gradkeel.graph._opportunities.findings import ForwardPass, Match, saving_without


def _costs_something(node: Node) -> bool:
    return bool(node.flops != 0 or node.traffic) and bool(node.dependencies or node.writes)


def _grouped(forward: ForwardPass, chosen: list[Node]) -> list[list[Node]]:
    """Group the nodes by the last chosen node that they lead to, which is first in its group."""
    ends: dict[int, int] = {}
    groups = defaultdict(list)
    for node in reversed(chosen):
        later = (ends[user.position] for user in forward.users(node) if user.position in ends)
        ends[node.position] = next(later, node.position)
        groups[ends[node.position]].append(node)
    return list(reversed(groups.values()))


def repeats(forward: ForwardPass) -> Iterator[Match]:
    firsts: dict[int, Node] = {}
    again = []
    for node in forward.nodes:
        is_stable = "random" not in node.traits and not forward.is_changed(node.writes)
        if node.expression is not None and is_stable and node.writes and _costs_something(node):
            first = firsts.setdefault(node.expression, node)
            # A layer that is called twice on the same input is the user's doing.
            is_torchs = "in_layer" in node.traits and node.module != first.module
            if first is not node and not is_torchs and node.op != "clone":
                again.append(node)
    for group in _grouped(forward, again):
        originals = [firsts[node.expression] for node in group if node.expression is not None]
        message = f"{group[0].op} is computed again with the same inputs"
        yield Match("repeated_subexpression", message, group + originals, saving_without(group))


def dead_results(forward: ForwardPass) -> Iterator[Match]:
    graph = forward.graph
    needed = [False] * len(graph)
    for node in reversed(graph.nodes):
        # Updating its running statistics does not make a norm layer's result needed.
        escapes = forward.escapes(node, ignoring="buffer" if "training" in node.traits else None)
        is_root = node.phase != "forward" or "effect" in node.traits or escapes
        if needed[node.position] or is_root:
            needed[node.position] = True
            for need in graph._topology.needs[node.position]:
                needed[need] = True
    dead = [node for node in forward.nodes if not needed[node.position] and _costs_something(node)]
    # If part of a layer is needed, the user has no say in the rest.
    used_layers = {x.module for x in graph if needed[x.position] and "in_layer" in x.traits}
    for group in _grouped(forward, dead):
        in_used_layer = ("in_layer" in x.traits and x.module in used_layers for x in group)
        if not all(in_used_layer) or any(node.parameters for node in group):
            message = f"The result of {group[0].op} is never used"
            yield Match("dead_result", message, group, saving_without(group))


def constants(forward: ForwardPass) -> Iterator[Match]:
    is_training = any("differentiated" in node.traits for node in forward.nodes)

    def is_fixed(value: Value) -> bool:
        if value.kind == "parameter":
            return not (is_training and "trainable" in value.traits)
        return value.birth is not None or "constant" in value.traits

    fixed: dict[int, Node] = {}
    varying: set[int] = set()
    for node in forward.nodes:
        is_constant = (
            all(need.position in fixed for need in forward.needs(node))
            and all(map(is_fixed, forward.operands(node)))
            and all(value.birth is not None for value in forward.results(node))
            and not {"random", "effect", "host_read", "source"} & {*node.traits}
        )
        if is_constant:
            fixed[node.position] = node
        else:
            varying.update(node.writes)
    cached = [x for x in fixed.values() if varying.isdisjoint(x.writes) and _costs_something(x)]
    for group in _grouped(forward, cached):
        is_trivial = all(node.shape == () for node in group)
        if not is_trivial and not all("in_layer" in node.traits for node in group):
            message = (
                f"The result of {group[0].op} is recomputed, though no input tensor affects it"
            )
            yield Match("recomputed_constant", message, group, saving_without(group))


def copies(forward: ForwardPass) -> Iterator[Match]:
    for node in forward.nodes:
        if {"in_layer", "transfer"} & {*node.traits} or not node.reads:
            continue
        source = forward.operands(node)[0]
        user = forward.only_user(node)
        is_cast = node.op == "to_copy" and node.dtype != source.dtype
        if is_cast and user and user.op == "to_copy" and user.dtype == source.dtype:
            # A cast to an integer dtype and back is a deliberate way to round.
            if "float" in (node.dtype or "") and "transfer" not in user.traits:
                message = f"A {source.dtype} tensor is cast to {node.dtype} and straight back"
                yield Match("needless_cast", message, (node, user), saving_without([node, user]))
        elif not is_cast and _is_needless_copy(forward, node):
            message = f"{node.op} copies a tensor, but neither it nor the copy is modified later"
            yield Match("needless_copy", message, (node,), saving_without([node]))


def _is_needless_copy(forward: ForwardPass, node: Node) -> bool:
    is_copy = node.op in ("clone", "to_copy") or (node.op == "cat" and len(node.input_shapes) == 1)
    if not is_copy or forward.is_changed(node.reads + node.writes):
        return False
    # A copy that is returned or kept may protect an input or a buffer, or free a larger storage.
    if forward.escapes(node):
        source = forward.operands(node)[0]
        is_private = source.birth is not None and not {"output", "kept"} & {*source.traits}
        return is_private and source.bytes == node.bytes and "same_layout" in node.traits
    if "same_layout" in node.traits or node.op == "cat":
        return True
    users = [forward.graph.nodes[index] for index in forward.graph._topology.users[node.position]]
    users = [user for user in users if user.phase == "forward"]
    return bool(users) and all(map(_takes_any_strides, users))


def _takes_any_strides(node: Node) -> bool:
    return "pointwise" in node.traits or node.type == "reduction" or node.op == "clone"


def host_reads(forward: ForwardPass) -> Iterator[Match]:
    for node in forward.nodes:
        if "in_loop" in node.traits:
            message = "A loop reads tensor values on the host, as item() or tolist() does"
            yield Match("host_read_in_loop", message, (node,), saving_without([node]))
