"""The kinds of alert, and the causes of each: how to put them, and what to do about them."""

from enum import Enum
from typing import NamedTuple

from gradkeel._errors import SEE_LOSS_DEBUGGER


class Kind(NamedTuple):
    """What the causes of one kind share.

    Attributes:
        severity: That of a cause that names none.
        harm: Its rank among alerts of the same severity, the worst highest.
        tool: The one that explains it, as the last sentence of each cause's advice.
    """

    severity: str
    harm: int
    tool: str = ""


_AUDIT = "gradkeel.audit_model"
_BY_TERM = "gradkeel.LossDebugger(model).check() gives each loss term's share of the gradient."
KINDS = {
    "nonfinite": Kind("critical", 9, f"{SEE_LOSS_DEBUGGER}."),
    "no_flow": Kind("critical", 5, f"{_AUDIT} names the line where the gradient stops."),
    "exploding": Kind("critical", 2, _BY_TERM),
    "vanishing": Kind("warning", 3, _BY_TERM),
    "oscillating": Kind("warning", 1, _BY_TERM),
    "dead_units": Kind("warning", 3, f"{_AUDIT} names the operation, once a whole layer is dead."),
    "not_optimized": Kind("warning", 4, f"{_AUDIT} lists all that the optimizer lacks."),
    "uncleared": Kind("critical", 6),
    "stalled": Kind("critical", 6),
    "large_update": Kind("warning", 5),
    "loss": Kind("critical", 8),
    "activation": Kind("warning", 4),
    "replicas": Kind("critical", 7),
}
# The ``layer`` of these is no parameter, but "loss" or a module.
KINDS_WITHOUT_LAYERS = frozenset({"loss", "activation"})


class Wording(NamedTuple):
    """One cause.

    Attributes:
        headline: Its part in a story.
        evidence: The alert's message.
        severity: If it differs from that of its kind.
        track: A layer has one condition at a time on each track. By default, that is the kind.
    """

    kind: str
    headline: str
    evidence: str
    advice: str
    severity: str = ""
    track: str = ""


_JUMPED = "the norm jumped to {value:.3g}, {size:.3g} times its usual value"
_LOWER_THE_RATE = "Lower the learning rate or lengthen the warm-up, and clip the gradients."
_DEAD = "{value:.0%} of the output units have had zero gradient in every recent sample"


class Cause(Enum):
    """A saved state knows a cause by its name."""

    NONFINITE = Wording(
        "nonfinite",
        "gradients in {place} became NaN or inf",
        "the gradient holds NaN or inf",
        "Look for a log, square root or division that reaches zero, for overflow in 16 bits, and "
        "at this batch. If norms grew beforehand, lower the learning rate.",
    )
    NONFINITE_WEIGHTS = Wording(
        "nonfinite",
        "weights in {place} became NaN or inf",
        "the weights hold NaN or inf, or are too large to square",
        "Training cannot recover from this, so go back to a checkpoint. If the gradients were "
        "finite, check the optimizer's eps, which is 0 in float16 by default, and any code that "
        "writes to the weights.",
        track="nonfinite_weights",
    )
    DISCARDED = Wording(
        "no_flow",
        "gradients in {place} were cleared before the step",
        "backward() gives it a gradient, but for {value:.0f} steps that was gone by "
        "optimizer.step(), as when zero_grad() runs between the two",
        "Call zero_grad() before backward() or after step(). If it is there already, look for "
        "other code that writes to .grad, such as clipping to a norm of 0.",
    )
    DISCARDED_AFTER_LOOK = Wording(*DISCARDED[:4], track="discarded")
    IDLE_EXPERT = Wording(
        "no_flow",
        "the router stopped using {place}",
        "it has had no gradient for {value:.0f} steps, while other experts have",
        "The router sends it no tokens. Add a load-balancing loss, or raise its weight.",
        severity="warning",
    )
    NO_GRADIENT = Wording(
        "no_flow",
        "no gradient reached {place}",
        "it has had no gradient for {value:.0f} steps",
        "The loss does not depend on it. Look for an unused module, detach() or no_grad(), or "
        "freeze it with requires_grad_(False).",
    )
    ZERO_GRADIENT = Wording(
        "no_flow",
        "gradients in {place} were zero",
        "the gradient has been exactly zero for {value:.0f} steps",
        "The loss reaches it, but with no slope. Look for dead or saturated activations after it, "
        "a factor or mask of zero, rounding, or underflow in float16.",
    )
    GROWTH = Wording(
        "exploding",
        "gradients in {place} grew",
        "the typical norm has grown to {value:.3g}, past {threshold:.3g}, over hundreds of steps",
        "Slow growth tends to end in divergence. Check whether the weights grow too, and add "
        "weight decay or normalization, or lower the learning rate.",
        track="slow_exploding",
    )
    SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked",
        f"{_JUMPED} and past {{threshold:.3g}}",
        "If the norm comes back down, a single batch was probably the cause: inspect that batch, "
        "and clip the gradients. If the norm stays high or spikes again, lower the learning rate "
        "or lengthen the warm-up.",
        severity="warning",
    )
    LONE_SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked",
        f"{_JUMPED}; judging by the other layers at this step, it should have stayed below "
        "{threshold:.3g}",
        "The other layers did not jump with it, so look at this one's inputs and at any loss term "
        "that acts on it alone. If such spikes spread, lower the learning rate.",
        severity="warning",
    )
    LARGE_SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked",
        f"{_JUMPED} and far past {{threshold:.3g}}",
        "Look at this batch; clipping limits the harm. If it lasts or recurs, lower the learning "
        "rate or lengthen the warm-up.",
        track="harmful_exploding",
    )
    LARGE_LONE_SPIKE = Wording(*LONE_SPIKE[:4], track="harmful_exploding")
    LASTING_SPIKE = Wording(
        "exploding",
        "gradients in {place} stayed high",
        "the norm has stayed above {threshold:.3g} for {steps:.0f} steps, and is {size:.3g} times "
        "its usual value",
        f"Look for a change in the data, the loss or the schedule. {_LOWER_THE_RATE}",
        track="harmful_exploding",
    )
    RECURRING_SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked again",
        f"{_JUMPED}, in its third spike within 100 steps",
        f"Look at what these batches have in common. {_LOWER_THE_RATE}",
        track="harmful_exploding",
    )
    HARMFUL_SPIKE = Wording(
        "exploding",
        "the spike in {place} had harmed the loss",
        f"{_JUMPED}, at step {{start:.0f}}, and the loss has risen since",
        f"Go back to a checkpoint from before the spike. {_LOWER_THE_RATE}",
        track="harmful_exploding",
    )
    TOO_LARGE = Wording(
        "exploding",
        "gradients in {place} were too large",
        "the norm is {value:.3g}, above the threshold of {threshold:.3g}",
        "Clip the gradients, or lower the learning rate.",
    )
    DROP = Wording(
        "vanishing",
        "gradients in {place} vanished",
        "the norm fell to {value:.3g} and has stayed under {threshold:.3g}",
        "Something changed at once. Look for activations that saturated or died, and for a "
        "change in the loss's weights or in the data.",
    )
    DECAY = Wording(
        "vanishing",
        "gradients in {place} faded",
        "the typical norm has shrunk to {value:.3g}, under {threshold:.3g}, over hundreds of steps",
        "If the loss is near zero, the model has fitted its data. Otherwise look for activations "
        "that are drifting into saturation, or for too much weight decay.",
        track="slow_vanishing",
    )
    STARVED = Wording(
        "vanishing",
        "little gradient reached {place}",
        "the typical norm is {value:.3g}, less than 1/100,000 of the strongest layer's",
        "Little gradient gets this far. Use activations that do not saturate, an initialization "
        "that keeps the variance, normalization or residual connections.",
        track="slow_vanishing",
    )
    TOO_SMALL = Wording(
        "vanishing",
        "gradients in {place} were too small",
        "the norm is {value:.3g}, below the threshold of {threshold:.3g}",
        "Check the initialization and the activations. A bias before a normalization is "
        "expected to be this small.",
    )
    ALTERNATION = Wording(
        "oscillating",
        "gradients in {place} oscillated",
        "the norm alternates from step to step: its autocorrelation is {value:.2f}",
        "Steps may be overshooting: lower the learning rate. Batches that alternate between two "
        "sources look the same.",
    )
    ZIGZAG = Wording(
        "oscillating",
        "gradients in {place} oscillated",
        "the norm changed direction {value:.0f} times in its last steps",
        "Lower the learning rate, or use larger batches.",
    )
    DEAD_UNITS = Wording(
        "dead_units",
        "units in {place} died",
        _DEAD,
        "These units have stopped learning. Look at what follows this layer for something flat: an "
        "activation that is off or saturated, a saturated softmax or attention, or a mask. Lower "
        "the learning rate, and check the initialization. In an output layer, the loss may not use "
        "them.",
    )
    DEAD_RELUS = Wording(
        "dead_units",
        "units in {place} died",
        _DEAD,
        "A ReLU follows this layer, and one that never fires cannot recover. Lower the learning "
        "rate, check the initialization and the biases, or use LeakyReLU or GELU.",
    )
    NOT_OPTIMIZED = Wording(
        "not_optimized",
        "the optimizer lacked {place}",
        "it is trainable, but not in the optimizer",
        "Make the optimizer after the model's last change, or use add_param_group(). If it is "
        "meant to stay fixed, freeze it with requires_grad_(False).",
    )
    UNCLEARED = Wording(
        "uncleared",
        "gradients in {place} were not cleared",
        "zero_grad() does not clear it: in {value:.0f} of {threshold:.0f} steps, backward() added "
        "to the gradient that the step before had used",
        "Call optimizer.zero_grad() after each optimizer.step(), for every optimizer. To "
        "accumulate gradients, call step() and zero_grad() together, after the last micro-batch.",
    )
    STUCK_IN_WARM_UP = Wording(
        "stalled",
        "the learning rate of {place} stayed in its warm-up",
        "the weights hardly move: the learning rate is {value:.3g} of a planned {threshold:.3g}, "
        "and the scheduler {pace}",
        "Call scheduler.step() after every optimizer.step(), not once in an epoch.",
    )
    WAITING_IN_WARM_UP = Wording(
        *STUCK_IN_WARM_UP[:3],
        "If the warm-up counts steps, call scheduler.step() after every optimizer.step(). If it "
        "counts epochs, nothing is wrong.",
        severity="warning",
    )
    RATE_NEAR_ZERO = Wording(
        "stalled",
        "the learning rate of {place} was near 0",
        "the weights have not moved for {steps:.0f} steps although gradients flow: the learning "
        "rate is {value:.3g}{history}",
        "Check the learning rate, and that the schedule is as long as the run, is stepped as often "
        "as it expects, and applies each factor only once. To keep a layer fixed, freeze it with "
        "requires_grad_(False).",
    )
    ROUNDED_AWAY = Wording(
        "stalled",
        "16-bit updates in {place} were rounded away",
        "its updates are too small for 16-bit weights ({dtype}), and round away: {value:.0%} of "
        "them never changed in {steps:.0f} steps",
        "Keep the weights in float32 and use torch.autocast, or use gradkeel.BGEAdam, which keeps "
        "what rounding would lose.",
    )
    NOT_MOVING = Wording(
        "stalled",
        "weights in {place} did not move",
        "the weights have not changed for {steps:.0f} steps although gradients flow",
        "Check that optimizer.step() is called, that zero_grad() does not run just before it, and "
        "that the optimizer was made from this model's present parameters.",
    )
    NEVER_STEPPED = Wording(
        "stalled",
        "the optimizer of {place} never stepped",
        "{value:.0f} backward passes have made gradients, and optimizer.step() was never called "
        "on them",
        "Call step() after backward(), on the optimizer that the monitor was given.",
    )
    LARGE_UPDATE = Wording(
        "large_update",
        "updates in {place} were too large",
        "each step moves the weights by {value:.0%} of their usual size{group}",
        "Lower the learning rate of these layers, to a tenth or less, or add a warm-up. If the "
        "gradients spiked too, clip them.",
    )
    NONFINITE_LOSS = Wording(
        "loss",
        "the loss became NaN or inf",
        "the loss is {value}{term}",
        "Look at this batch, and for a log, square root or division that reaches zero. "
        f"{SEE_LOSS_DEBUGGER}.",
        track="nonfinite_loss",
    )
    LOSS_SPIKE = Wording(
        "loss",
        "the loss spiked",
        "the loss jumped to {value:.3g} from about {usual:.3g}{term}",
        "If the loss comes back down, inspect this batch for wrong labels or unscaled inputs. If "
        "it stays high or spikes again, lower the learning rate and clip the gradients.",
        severity="warning",
    )
    LOSS_RISE = Wording(
        "loss",
        "the loss rose",
        "the loss has risen to about {value:.3g} from {usual:.3g}, and has stayed there{term}",
        "Unless the data or the loss was meant to change here, go back to a checkpoint from before "
        "the rise, and lower the learning rate. Check the loss's sign if it never fell.",
        track="lasting_loss",
    )
    SLIGHT_LOSS_RISE = Wording(
        *LOSS_RISE[:3],
        "Adversarial, policy-gradient and annealed losses may do this. For any other, look for a "
        "change in the data or the schedule, and lower the learning rate if it goes on.",
        severity="warning",
        track="slight_loss",
    )
    NEAR_OVERFLOW = Wording(
        "activation",
        "{what} in {place} neared overflow",
        "its {what} reach {value:.3g}, and the largest {dtype} is {threshold:.3g}",
        "They become inf beyond that. Use bfloat16 or float32 in place of float16, or normalize "
        "or scale down what enters this module.",
        severity="critical",
        track="overflowing_activation",
    )
    GROWING_LOGITS = Wording(
        "activation",
        "attention logits in {place} grew",
        "the largest attention logit has grown to {value:.4g}, {size:.3g} times its lowest value",
        "The softmax turns one-hot, and training tends to diverge. Normalize queries and keys "
        "(QK-norm), add weight decay, or lower the learning rate. Check the 1/sqrt(d) scale.",
        track="attention",
    )
    GROWING_OUTPUT = Wording(
        "activation",
        "outputs of {place} grew",
        "the RMS of its output has grown to {value:.3g}, {size:.3g} times its lowest value",
        "Growth like this tends to end in overflow or divergence. Add normalization or weight "
        "decay, or lower the learning rate. If the targets are this large, standardize them.",
    )
    REPLICAS_DIFFER = Wording(
        "replicas",
        "replicas of {place} differed",
        "its weights on {ranks}, by about {percent:.3g}%",
        "Call the DistributedDataParallel wrapper, not its .module, and run the last micro-batch "
        "outside no_sync(). Every rank must load the same checkpoint, use the same learning rate "
        "and take or skip the same steps.",
    )

    def __init__(self, *fields: str) -> None:
        wording = Wording(*fields)
        kind = KINDS[wording.kind]
        self.kind, self.headline, self.evidence = wording[:3]
        self.advice = f"{wording.advice} {kind.tool}".rstrip()
        self.severity = wording.severity or kind.severity
        self.track = wording.track or wording.kind
