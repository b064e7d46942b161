"""The kinds of alert, and the causes of each: how to put them, and what to do about them."""

from enum import Enum
from typing import NamedTuple

from gradkeel._errors import SEE_LOSS_DEBUGGER


class Kind(NamedTuple):
    severity: str
    tool: str  # The one that explains it, as the last sentence of each cause's advice.


_AUDIT = "gradkeel.audit_model"
_BY_TERM = "gradkeel.LossDebugger(model).check() gives each loss term's share of the gradient."
KINDS = {
    "nonfinite": Kind("critical", f"{SEE_LOSS_DEBUGGER}."),
    "no_flow": Kind("critical", f"{_AUDIT} names the line where the gradient stops."),
    "exploding": Kind("critical", _BY_TERM),
    "vanishing": Kind("warning", _BY_TERM),
    "oscillating": Kind("warning", _BY_TERM),
    "dead_units": Kind("warning", f"{_AUDIT} names the operation, once a whole layer is dead."),
    "not_optimized": Kind("warning", f"{_AUDIT} lists all that the optimizer lacks."),
}


class Cause(Enum):
    """A kind, the evidence in words, and advice. A saved state knows a cause by its name."""

    NONFINITE = (
        "nonfinite",
        "the gradient holds NaN or inf",
        "Look for a log, square root or division that reaches zero, for overflow in 16 bits, and "
        "at this batch. If norms grew beforehand, lower the learning rate.",
    )
    NO_GRADIENT = (
        "no_flow",
        "it has had no gradient for {value:.0f} steps",
        "The loss does not depend on it. Look for an unused module, detach() or no_grad(), or "
        "freeze it with requires_grad_(False).",
    )
    ZERO_GRADIENT = (
        "no_flow",
        "the gradient has been exactly zero for {value:.0f} steps",
        "The loss reaches it, but with no slope. Look for dead or saturated activations after it, "
        "a factor or mask of zero, rounding, or underflow in float16.",
    )
    GROWTH = (
        "exploding",
        "the typical norm has grown to {value:.3g}, past {threshold:.3g}, over hundreds of steps",
        "Slow growth tends to end in divergence. Check whether the weights grow too, and add "
        "weight decay or normalization, or lower the learning rate.",
    )
    SPIKE = (
        "exploding",
        "the norm jumped to {value:.3g}, past its limit of {threshold:.3g}",
        "If it passes, look at this batch; clipping limits the harm. If it lasts or recurs, lower "
        "the learning rate or lengthen the warm-up.",
    )
    LONE_SPIKE = (
        "exploding",
        "the norm jumped to {value:.3g}, where the other layers put its limit at {threshold:.3g}",
        "The other layers did not jump with it, so look at this one's inputs and at any loss term "
        "that acts on it alone. If such spikes spread, lower the learning rate.",
    )
    TOO_LARGE = (
        "exploding",
        "the norm is {value:.3g}, above the threshold of {threshold:.3g}",
        "Clip the gradients, or lower the learning rate.",
    )
    DROP = (
        "vanishing",
        "the norm fell to {value:.3g} and has stayed under {threshold:.3g}",
        "Something changed at once. Look for activations that saturated or died, and for a "
        "change in the loss's weights or in the data.",
    )
    DECAY = (
        "vanishing",
        "the typical norm has shrunk to {value:.3g}, under {threshold:.3g}, over hundreds of steps",
        "If the loss is near zero, the model has fitted its data. Otherwise look for activations "
        "that are drifting into saturation, or for too much weight decay.",
    )
    STARVED = (
        "vanishing",
        "the typical norm is {value:.3g}, less than 1/100,000 of the strongest layer's",
        "Little gradient gets this far. Use activations that do not saturate, an initialization "
        "that keeps the variance, normalization or residual connections.",
    )
    TOO_SMALL = (
        "vanishing",
        "the norm is {value:.3g}, below the threshold of {threshold:.3g}",
        "Check the initialization and the activations. A bias before a normalization is "
        "expected to be this small.",
    )
    ALTERNATION = (
        "oscillating",
        "the norm alternates from step to step: its autocorrelation is {value:.2f}",
        "Steps may be overshooting: lower the learning rate. Batches that alternate between two "
        "sources look the same.",
    )
    ZIGZAG = (
        "oscillating",
        "the norm changed direction {value:.0f} times in its last steps",
        "Lower the learning rate, or use larger batches.",
    )
    DEAD_UNITS = (
        "dead_units",
        "{value:.0%} of the output units have had zero gradient in every recent sample",
        "These units have stopped learning. Look at what follows this layer for something flat: an "
        "activation that is off or saturated, a saturated softmax or attention, or a mask. Lower "
        "the learning rate, and check the initialization. In an output layer, the loss may not use "
        "them.",
    )
    NOT_OPTIMIZED = (
        "not_optimized",
        "it is trainable, but not in the optimizer",
        "Make the optimizer after the model's last change, or use add_param_group(). If it is "
        "meant to stay fixed, freeze it with requires_grad_(False).",
    )
    DEAD_RELUS = (
        "dead_units",
        DEAD_UNITS[1],
        "A ReLU follows this layer, and one that never fires cannot recover. Lower the learning "
        "rate, check the initialization and the biases, or use LeakyReLU or GELU.",
    )

    def __init__(self, kind: str, evidence: str, advice: str) -> None:
        self.kind, self.evidence, self.advice = kind, evidence, f"{advice} {KINDS[kind].tool}"


SLOW_CAUSES = frozenset((Cause.GROWTH, Cause.DECAY, Cause.STARVED))
