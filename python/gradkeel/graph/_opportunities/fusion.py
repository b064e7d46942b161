"""Finding operations that one fused kernel could do without storing the intermediate results."""

from collections.abc import Iterable, Iterator

from gradkeel._text import some_of
from gradkeel.graph._nodes import Node, result_bytes, size_of
from gradkeel.graph._opportunities.findings import ForwardPass, Match, Saving, saving_without
from gradkeel.graph._sums import known_sum

_PLAIN_PRODUCTS = ("mm", "bmm", "mv", "matmul")
# Few operators lie between attention's two matmuls: scaling, masking, casting and dropout.
_MAX_STEPS_IN_ATTENTION = 10
_MAX_OPERANDS = 4


def _write_and_read_bytes(nodes: Iterable[Node]) -> int | None:
    size = known_sum(map(result_bytes, nodes))
    return size and 2 * size


def _is_in_one_layer(nodes: list[Node]) -> bool:
    return all("in_layer" in node.traits and node.module == nodes[0].module for node in nodes)


def products_with_sums(forward: ForwardPass) -> Iterator[Match]:
    for node in forward.nodes:
        user = forward.only_user(node) if node.op in _PLAIN_PRODUCTS else None
        is_whole = user and size_of(user.shape) == size_of(node.shape)
        if user and user.op == "add" and is_whole and not _is_in_one_layer([node, user]):
            saving = Saving(traffic=_write_and_read_bytes([node]), time=user.time)
            message = f"The result of {node.op} is used only by a separate add"
            yield Match("fuse_matmul_add", message, (node, user), saving)


def elementwise_chains(forward: ForwardPass) -> Iterator[Match]:
    ends: dict[int, int] = {}
    chains: dict[int, list[Node]] = {}
    for node in reversed(forward.nodes):
        if "pointwise" in node.traits:
            user = forward.only_user(node)
            # Fusing a result that is then broadcast would compute it many times over.
            is_fused = user and user.position in ends and size_of(user.shape) == size_of(node.shape)
            ends[node.position] = ends[user.position] if user and is_fused else node.position
            chains.setdefault(ends[node.position], []).append(node)
    for chain in reversed(chains.values()):
        if len(chain) > 1 and size_of(chain[0].shape) != 1 and not _is_in_one_layer(chain):
            ops = some_of([node.op for node in reversed(chain)], 8)
            saving = Saving(traffic=_write_and_read_bytes(chain[1:]))
            message = f"A chain of elementwise operations runs as separate kernels: {ops}"
            yield Match("fuse_elementwise", message, chain[::-1], saving)


def convolutions_with_norms(forward: ForwardPass) -> Iterator[Match]:
    for node in forward.nodes:
        user = forward.only_user(node) if node.type == "convolution" else None
        is_batch_norm = user and "batchnorm" in user.op.lower().replace("_", "")
        if user and is_batch_norm and "training" not in user.traits:
            message = "A convolution is followed by a batch norm in eval mode"
            yield Match("fuse_conv_batch_norm", message, (node, user), saving_without([user]))


def handwritten_attention(forward: ForwardPass) -> Iterator[Match]:
    # This skips scaled_dot_product_attention's unfused fallback, whose softmax has another name.
    for softmax in (node for node in forward.nodes if node.op == "softmax"):
        before, after = _scores_behind(forward, softmax), _weighting_after(forward, softmax)
        if before and after:
            scores = [*before, softmax, *after[:-1]]
            saving = Saving(traffic=_write_and_read_bytes(scores), memory=result_bytes(softmax))
            message = "Attention is computed as a separate matmul, softmax and matmul"
            if any(map(forward.escapes, scores)):
                message += (
                    ". The attention weights are also returned, which a fused kernel cannot do"
                )
            yield Match("handwritten_attention", message, (*scores, after[-1]), saving)


def _is_product_of_activations(forward: ForwardPass, node: Node) -> bool:
    kinds = [value.kind for value in forward.operands(node)]
    return node.type == "matmul" and "parameter" not in kinds and not node.parameters


def _is_in_between(node: Node) -> bool:
    return "pointwise" in node.traits or node.type == "shape" or "dropout" in node.op


def _scores_behind(forward: ForwardPass, softmax: Node) -> list[Node] | None:
    paths, seen = [[softmax]], set()
    for path in paths:
        for need in forward.needs(path[0])[:_MAX_OPERANDS]:
            if need.position in seen or size_of(need.shape) != size_of(softmax.shape):
                continue
            seen.add(need.position)
            if _is_product_of_activations(forward, need):
                return [need, *path[:-1]]
            if _is_in_between(need) and len(seen) < 2 * _MAX_STEPS_IN_ATTENTION:
                paths.append([need, *path])
    return None


def _weighting_after(forward: ForwardPass, softmax: Node) -> list[Node] | None:
    path = [softmax]
    while len(path) < _MAX_STEPS_IN_ATTENTION:
        # Ignore dropout's mask (empty_like) and MultiheadAttention's average of the weights (mean).
        users = [x for x in forward.users(path[-1]) if x.op not in ("empty_like", "mean")]
        if len(users) != 1:
            break
        if _is_product_of_activations(forward, users[0]):
            return [*path[1:], users[0]]
        if not _is_in_between(users[0]):
            break
        path.append(users[0])
    return None
