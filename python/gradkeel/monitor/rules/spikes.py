"""Which spikes are critical: those that are large, last, recur or harm the loss."""

import numpy as np

from gradkeel.monitor._arrays import Columns, Floats
from gradkeel.monitor._causes import Cause
from gradkeel.monitor.rules.base import Finding

# Times the usual norm, and times the limit, which is far above that in a noisy layer.
_LARGE_SIZE, _LARGE_EXCESS = 30.0, 2.0
_LARGE = {Cause.SPIKE: Cause.LARGE_SPIKE, Cause.LONE_SPIKE: Cause.LARGE_LONE_SPIKE}
_LASTING_STEPS = 5
# Steps this close belong to one spike.
_SPIKE_STEPS = 10
_RECURRING_STEPS = 100
# For this long, a spike is followed. By then, a norm that has stayed high is the window's median.
_FOLLOWED_STEPS = 50


class SpikeHarm:
    """Follows each layer's latest spike.

    Attributes:
        memory: ``spike_ages`` has the steps since the last two began. The others are of the last.
    """

    def __init__(self, layers: int) -> None:
        self.memory = {
            "spike_ages": np.full((2, layers), np.inf),
            **{f"spike_{x}": np.zeros(layers) for x in ("norm", "limit", "usual", "steps")},
        }

    def check(
        self, columns: Columns, found: list[Finding], limit: Floats, usual: Floats
    ) -> list[Finding]:
        """Return the critical findings, given this step's spikes, with any lone ones first."""
        memory, norms = self.memory, columns["usable_norm"]
        ages = memory["spike_ages"]
        ages += 1
        if not (found or ages[0].min() <= _FOLLOWED_STEPS):
            return []
        spikes = found[-1].holds if found else np.zeros(len(norms), dtype=bool)
        starts = spikes & (ages[0] > _SPIKE_STEPS)
        recurs = starts & (ages[1] <= _RECURRING_STEPS)
        ages[1, starts], ages[0, starts] = ages[0, starts], 0
        for key, values in (("norm", norms), ("limit", limit), ("usual", usual)):
            np.copyto(memory[f"spike_{key}"], values, where=starts)
        peak, first_limit, first_usual, steps = (
            memory[f"spike_{key}"] for key in ("norm", "limit", "usual", "steps")
        )
        np.fmax(peak, norms, out=peak, where=spikes)
        is_followed = ages[0] <= _FOLLOWED_STEPS
        steps += 1
        steps *= is_followed & (norms > first_limit)

        is_large = spikes & (norms > _LARGE_SIZE * usual) & (norms > _LARGE_EXCESS * limit)
        lasts = steps >= _LASTING_STEPS
        harms = is_followed & (ages[0] > 0) & columns.get("is_loss_harmed", False)
        return [
            *(x._replace(cause=_LARGE[x.cause], holds=x.holds & is_large) for x in found),
            Finding(Cause.RECURRING_SPIKE, recurs, norms, limit, usual),
            Finding(Cause.LASTING_SPIKE, lasts, norms, first_limit, first_usual, {"steps": steps}),
            Finding(Cause.HARMFUL_SPIKE, harms, peak, first_limit, first_usual, {"steps": ages[0]}),
        ]
