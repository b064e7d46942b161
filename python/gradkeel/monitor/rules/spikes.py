"""Which spikes are critical: those that are large, last, recur or harm the loss."""

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats, Mask
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Finding

# Times the usual norm, and times the limit, which is far above that in a noisy layer.
_LARGE_SIZE, _LARGE_EXCESS = 30.0, 2.0
_LARGE = {Cause.SPIKE: Cause.LARGE_SPIKE, Cause.LONE_SPIKE: Cause.LARGE_LONE_SPIKE}
# Below this many times the usual norm, it does not matter that a spike lasts or recurs.
_TELLING_SIZE = 4.0
_LASTING_STEPS, _ORDINARY_STEPS = 5, 40
# Steps this close belong to one spike.
_SPIKE_STEPS = 10
_RECURRING_STEPS = 100
# For this long, a spike is followed. By then, a norm that has stayed high is the window's median.
_FOLLOWED_STEPS = 50
_FOLLOWED = "norm", "limit", "usual", "step", "is_ordinary", "follows_harm"


class SpikeHarm:
    """Follows each layer's latest spike.

    Attributes:
        memory: ``spike_ages`` has the steps since the last two began, and ``spike_steps`` for how
            many the norm has stayed high. The others are from the start of the last.
    """

    def __init__(self, layers: int) -> None:
        self.memory = {
            "spike_ages": np.full((2, layers), np.inf),
            **{f"spike_{x}": np.zeros(layers) for x in (*_FOLLOWED, "steps")},
        }

    def check(
        self,
        columns: Columns,
        found: list[Finding],
        limit: Floats,
        usual: Floats,
        is_ordinary: Mask | bool,
    ) -> list[Finding]:
        """Return the critical findings, given this step's spikes, with any lone ones first.

        A spike that is ordinary for its layer must last long or do harm.
        """
        memory, norms = self.memory, columns["usable_norm"]
        ages, steps = memory["spike_ages"], memory["spike_steps"]
        ages += 1
        if not (found or ages[0].min() <= _FOLLOWED_STEPS):
            return []
        spikes = found[-1].holds if found else np.zeros(len(norms), dtype=bool)
        starts = spikes & (ages[0] > _SPIKE_STEPS)
        is_telling = np.logical_not(is_ordinary) & (norms > _TELLING_SIZE * usual)
        recurs = starts & is_telling & (ages[1] <= _RECURRING_STEPS)
        ages[1, starts], ages[0, starts] = ages[0, starts], 0
        is_harmed = columns.get("is_loss_harmed", False)
        first = {key: memory[f"spike_{key}"] for key in _FOLLOWED}
        present = norms, limit, usual, columns["step"], is_ordinary, is_harmed
        for kept, values in zip(first.values(), present, strict=True):
            np.copyto(kept, values, where=starts)
        peak = np.fmax(first["norm"], norms, out=first["norm"], where=spikes)
        is_followed = ages[0] <= _FOLLOWED_STEPS
        steps += 1
        steps *= is_followed & (norms > np.maximum(first["limit"], _TELLING_SIZE * first["usual"]))

        is_large = (norms > _LARGE_SIZE * usual) & (norms > _LARGE_EXCESS * limit) & is_telling
        lasts = steps >= np.where(first["is_ordinary"], _ORDINARY_STEPS, _LASTING_STEPS)
        harms = is_followed & (first["follows_harm"] == 0) & is_harmed
        then = first["limit"], first["usual"]
        return [
            *(x._replace(cause=_LARGE[x.cause], holds=x.holds & is_large) for x in found),
            Finding(Cause.RECURRING_SPIKE, recurs, norms, limit, usual),
            Finding(Cause.LASTING_SPIKE, lasts, norms, *then, {"steps": steps}),
            Finding(Cause.HARMFUL_SPIKE, harms, peak, *then, {"start": first["step"]}),
        ]
