"""How long parameters and gradients stay in memory, on one device and under FSDP2."""

from collections.abc import Sequence

import numpy as np

from gradkeel.graph._planning.lifetimes import Lifetimes, Spans
from gradkeel.graph._planning.setups import Setup


def on_one_device(lifetimes: Lifetimes, spans: Spans, setup: Setup) -> list[Spans]:
    """Return all spans of memory on one device.

    With accumulation or stepping in backward, each new gradient is freed as soon as it is complete.
    """
    if not (setup.step_in_backward or setup.accumulation):
        return [spans]
    is_gradient = lifetimes.is_gradient
    accumulated = spans.sizes[is_gradient].sum() if setup.accumulation else 0
    return [
        spans._replace(ends=np.where(is_gradient, lifetimes.last_uses + 1, spans.ends)),
        Spans.of([(0, lifetimes.length - 1, accumulated)]),
    ]


def on_one_rank(
    lifetimes: Lifetimes, spans: Spans, setup: Setup, paths: Sequence[str]
) -> list[Spans]:
    """Return all memory of a rank, with ``fully_shard`` applied to these blocks and to the model.

    FSDP2 gathers a block's parameters into a buffer, and copies them out of that. It copies their
    gradients into another buffer, to reduce them. The model's other parameters stay gathered.
    """
    paths = sorted(filter(lifetimes.blocks.__contains__, paths), key=lifetimes.blocks.__getitem__)
    blocks, owners, last = (
        [lifetimes.blocks[path] for path in paths],
        lifetimes.owners(paths),
        lifetimes.length - 1,
    )
    # The parameters outside all blocks have owner -1, so their sums go in the last entry.
    params, grads = (
        np.bincount(owners[mask] % (len(paths) + 1), spans.sizes[mask], len(paths) + 1).tolist()
        for mask in (lifetimes.is_parameter, lifetimes.is_gradient)
    )
    reduced = [block.backward[1] + 1 for block in blocks] + [last]
    rows = [(0, last, sum(params) / setup.sharding), (0, last - 1, params[-1])]
    rows.append((0, blocks[0].forward[0] - 1 if blocks else lifetimes.forward_end, params[-1]))
    for index, block in enumerate(blocks):
        following = (
            blocks[index + 1].forward[0] - 1 if index + 1 < len(blocks) else lifetimes.forward_end
        )
        rows += [
            (*block.forward, params[index]),
            (block.forward[0], max(following, block.forward[0]), params[index]),
            # The backward pass has already gathered the next block into its buffer.
            (*block.backward, params[index]),
            (block.backward[0], reduced[index], params[index - 1] if index else 0),
            # The buffer of gradients is kept until the next block needs one.
            (reduced[index], max(reduced[index - 1] - 1, reduced[index]), grads[index]),
        ]
    rows.append((last, last, grads[-1]))
    is_kept = not (setup.step_in_backward or setup.accumulation)
    for moment, size in zip(reduced, grads, strict=True):
        rows.append((moment, last if is_kept else moment, size / setup.sharding))
    if setup.accumulation:
        rows.append((0, last, sum(grads) / setup.sharding))
    ends = np.where(
        lifetimes.is_gradient, np.maximum(np.array(reduced)[owners], spans.starts), spans.ends
    )
    return [
        Spans(spans.starts, ends, np.where(lifetimes.is_parameter, 0, spans.sizes)),
        Spans.of(rows),
    ]
