"""``spike_clip`` for many tensors at once. csrc/core/spikes.h has the same, with reasons."""

import math

from gradkeel._backends.arrays import Array, columns_of, namespace_of

_WARM_UP_STEPS, _LOWEST_WEIGHT, _PATIENCE = 10, 0.05, 10


def clip_spikes(ratio: float, states: Array, norm: Array, is_stepped: Array) -> Array:
    """Advance the ``spike_state`` of each stepped tensor in place, and return its factor."""
    xp, before = namespace_of(norm), tuple(columns_of(states))
    mean, count, cut_lead, _ = before
    is_valid = (mean > 0) & (mean < math.inf) & (count >= 1) & (cut_lead >= 0)
    mean, count, cut_lead, lowest_cut = (xp.where(is_valid, column, 0) for column in before)

    clipped = xp.where(count < _WARM_UP_STEPS, norm, xp.minimum(norm, ratio * mean))
    mean = mean + (clipped - mean) * xp.maximum(1 / (count + 1), _LOWEST_WEIGHT)
    is_cut = clipped < norm
    lowest_if_cut = xp.where(cut_lead > 0, xp.minimum(lowest_cut, norm), norm)
    lowest_cut = xp.where(is_cut, lowest_if_cut, lowest_cut)
    cut_lead = xp.where(is_cut, cut_lead + 1, xp.maximum(cut_lead - 1, 0))
    has_risen = cut_lead >= _PATIENCE
    mean = xp.where(has_risen, xp.maximum(mean, lowest_cut), mean)

    after = mean, count + 1, xp.where(has_risen, 0, cut_lead), lowest_cut
    counts = is_stepped & (norm > 0)
    states[:] = xp.table([xp.where(counts, *pair) for pair in zip(after, before, strict=True)])
    return xp.where(counts, clipped / norm, 1)
