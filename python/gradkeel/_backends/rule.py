"""What every back end is given, and what it gives back."""

from typing import NamedTuple

from torch import Tensor

State = dict[str, Tensor]
# What reading a batch's gradients found: their norm, the parameters whose gradient is not finite,
# and the name of the back end if it had any. A plain tuple, because every step makes one.
Reading = tuple[float, list[Tensor], str | None]

# state["entropy_state"] holds the mean normalized entropy, the running products of both betas,
# and then a ring of recent entropies.
HISTORY_START = 3
# In place of an entropy that has not been measured. Real ones are never negative.
UNMEASURED = -1.0


class Rule(NamedTuple):
    """One parameter group's settings, in the order of Rule in csrc/core/rule.h."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    entropy_scaling: float
    beta1_adaptation: float
    beta2_adaptation: float
    min_entropy: float
    centered: bool
    bias_correction: bool
    entropy_weighting: bool
    adaptive_parameters: bool
    maximize: bool
    history_size: int
