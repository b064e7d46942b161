"""The kinds of alert and their causes, with the message and the advice for each cause."""

from enum import Enum
from typing import NamedTuple

from gradkeel._errors import SEE_LOSS_DEBUGGER


class Kind(NamedTuple):
    """What all causes of one kind of alert share.

    Attributes:
        severity: The default severity of the kind's causes.
        harm: The kind's rank among alerts of the same severity. Higher is worse.
        tool: A sentence that names the tool to diagnose it with. It ends each cause's advice.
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
    "dead_units": Kind("warning", 3, f"If all units are dead, {_AUDIT} names the operation."),
    "not_optimized": Kind("warning", 4, f"{_AUDIT} lists every such parameter."),
    "uncleared": Kind("critical", 6),
    "stalled": Kind("critical", 6),
    "large_update": Kind("warning", 5),
    "loss": Kind("critical", 8),
    "activation": Kind("warning", 4),
    "replicas": Kind("critical", 7),
}
# For these kinds, an alert's ``layer`` is "loss" or a module's name, not a parameter's name.
KINDS_WITHOUT_LAYERS = frozenset({"loss", "activation"})


class Wording(NamedTuple):
    """The text of one cause.

    Attributes:
        headline: A short clause for the description of an event.
        evidence: The alert's message.
        severity: The cause's severity, if it differs from the default of its kind.
        track: Causes that share a track exclude each other: only one of them can be active for a
            parameter at a time. The default track is the kind.
    """

    kind: str
    headline: str
    evidence: str
    advice: str
    severity: str = ""
    track: str = ""


_JUMPED = "the gradient norm jumped to {value:.3g}, {size:.3g} times its usual value"
_LOWER_THE_RATE = "Lower the learning rate or lengthen the warm-up, and clip the gradients."
_DEAD = "{value:.0%} of the output units had zero gradient at every recent check"


class Cause(Enum):
    """The causes of alerts. Saved states refer to them by name, so do not rename one."""

    NONFINITE = Wording(
        "nonfinite",
        "gradients in {place} became NaN or inf",
        "the gradient holds NaN or inf",
        "Look for a log, square root or division whose input reaches zero, and for overflow in a "
        "16-bit dtype. Inspect this step's batch too. If the gradient norms grew beforehand, "
        "lower the learning rate.",
    )
    NONFINITE_WEIGHTS = Wording(
        "nonfinite",
        "weights in {place} became NaN or inf",
        # is_of_weights() recognizes this cause by the first two words.
        "the weights hold NaN or inf, or are so large that their norm overflows",
        "Training cannot recover from this, so go back to a checkpoint. If the gradients were "
        "finite, check the optimizer's eps (the usual default of 1e-8 rounds to 0 in float16) "
        "and any code that writes to the weights.",
        track="nonfinite_weights",
    )
    DISCARDED = Wording(
        "no_flow",
        "gradients in {place} were cleared before the step",
        "backward() computes a gradient, but for {value:.0f} steps it was gone before "
        "optimizer.step(), which happens when zero_grad() runs between the two calls",
        "Call zero_grad() before backward() or after step(). If you already do, look for other "
        "code that writes to .grad, such as clipping to a norm of 0.",
    )
    DISCARDED_AFTER_LOOK = Wording(*DISCARDED[:4], track="discarded")
    IDLE_EXPERT = Wording(
        "no_flow",
        "the router stopped using {place}",
        "this expert has had no gradient for {value:.0f} steps, while other experts have",
        "The router sends no tokens to this expert. Add a load-balancing loss, or raise the "
        "weight of that loss.",
        severity="warning",
    )
    NO_GRADIENT = Wording(
        "no_flow",
        "no gradient reached {place}",
        "the parameter has had no gradient for {value:.0f} steps",
        "The loss does not depend on this parameter. Look for an unused module, detach() or "
        "no_grad(). If the parameter should not train, freeze it with requires_grad_(False).",
    )
    ZERO_GRADIENT = Wording(
        "no_flow",
        "gradients in {place} were zero",
        "the gradient has been exactly zero for {value:.0f} steps",
        "The backward pass reaches this parameter, but gives it only zeros. Look for dead or "
        "saturated activations after it, a factor or mask of zero, rounding, or underflow in "
        "float16.",
    )
    GROWTH = Wording(
        "exploding",
        "gradients in {place} grew",
        "over hundreds of steps, the median gradient norm has grown to {value:.3g} (threshold: "
        "{threshold:.3g})",
        "Slow growth tends to end in divergence. Check whether the weights grow too, and add "
        "weight decay or normalization, or lower the learning rate.",
        track="slow_exploding",
    )
    SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked",
        f"{_JUMPED} (threshold: {{threshold:.3g}})",
        "If the norm comes back down, a single batch was probably the cause: inspect that batch, "
        "and clip the gradients. If the norm stays high or spikes again, lower the learning rate "
        "or lengthen the warm-up.",
        severity="warning",
    )
    LONE_SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked",
        f"{_JUMPED}, while the rest of the model did not spike (threshold: {{threshold:.3g}})",
        "The spike is local, so inspect the inputs of this parameter's module, and any loss term "
        "that acts only on this parameter. If such spikes spread to other parameters, lower the "
        "learning rate.",
        severity="warning",
    )
    LARGE_SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked",
        f"{_JUMPED} and far above the threshold of {{threshold:.3g}}",
        "Inspect this step's batch, and clip the gradients to limit the harm. If the norm stays "
        "high or spikes again, lower the learning rate or lengthen the warm-up.",
        track="harmful_exploding",
    )
    LARGE_LONE_SPIKE = Wording(*LONE_SPIKE[:4], track="harmful_exploding")
    LASTING_SPIKE = Wording(
        "exploding",
        "gradients in {place} stayed high",
        "the gradient norm has stayed above {threshold:.3g} for {steps:.0f} steps, and is "
        "{size:.3g} times its usual value",
        f"Look for a change in the data, the loss or the learning rate schedule. {_LOWER_THE_RATE}",
        track="harmful_exploding",
    )
    RECURRING_SPIKE = Wording(
        "exploding",
        "gradients in {place} spiked again",
        f"{_JUMPED}; this is the third spike within 100 steps",
        f"Check what the batches of these steps have in common. {_LOWER_THE_RATE}",
        track="harmful_exploding",
    )
    HARMFUL_SPIKE = Wording(
        "exploding",
        "the earlier gradient spike in {place} proved harmful to the loss",
        f"{_JUMPED}, at step {{start:.0f}}, and the loss has risen since",
        f"Go back to a checkpoint from before the spike. {_LOWER_THE_RATE}",
        track="harmful_exploding",
    )
    TOO_LARGE = Wording(
        "exploding",
        "gradients in {place} were too large",
        "the gradient norm is {value:.3g}, above the threshold of {threshold:.3g}",
        "Clip the gradients, or lower the learning rate.",
    )
    DROP = Wording(
        "vanishing",
        "gradients in {place} vanished",
        "the gradient norm fell to {value:.3g} and has stayed below the threshold of "
        "{threshold:.3g}",
        "The drop was sudden. Look for activations that saturated or died, and for a change in "
        "the data or in the weights of the loss terms.",
    )
    DECAY = Wording(
        "vanishing",
        "gradients in {place} faded",
        "over hundreds of steps, the median gradient norm has shrunk to {value:.3g} (threshold: "
        "{threshold:.3g})",
        "If the loss is near zero, the model has fitted its data. Otherwise look for activations "
        "that are drifting into saturation, or for too much weight decay.",
        track="slow_vanishing",
    )
    STARVED = Wording(
        "vanishing",
        "little gradient reached {place}",
        "the median gradient norm is {value:.3g}, less than 1/100,000 of the largest among the "
        "parameters",
        "Very little gradient reaches this parameter. Use activations that do not saturate, an "
        "initialization that preserves the variance, normalization or residual connections.",
        track="slow_vanishing",
    )
    TOO_SMALL = Wording(
        "vanishing",
        "gradients in {place} were too small",
        "the gradient norm is {value:.3g}, below the threshold of {threshold:.3g}",
        "Check the initialization and the activations. For a bias that is followed by a "
        "normalization layer, a gradient this small is normal.",
    )
    ALTERNATION = Wording(
        "oscillating",
        "gradients in {place} oscillated",
        "the gradient norm alternates between high and low from step to step (lag-1 "
        "autocorrelation: {value:.2f})",
        "The updates may be overshooting, so lower the learning rate. Batches that alternate "
        "between two data sources cause the same pattern.",
    )
    ZIGZAG = Wording(
        "oscillating",
        "gradients in {place} oscillated",
        "the gradient norm switched between rising and falling {value:.0f} times in recent steps",
        "Lower the learning rate, or use larger batches.",
    )
    DEAD_UNITS = Wording(
        "dead_units",
        "units in {place} died",
        _DEAD,
        "These units have stopped learning. Look after this layer for an operation with zero "
        "slope: an activation that is off or saturated, a saturated softmax or attention, or a "
        "mask. Lower the learning rate, and check the initialization. If this is an output "
        "layer, the loss may simply not use these outputs.",
    )
    DEAD_RELUS = Wording(
        "dead_units",
        "units in {place} died",
        _DEAD,
        "A ReLU follows this layer, and a ReLU unit whose input is always negative gets no "
        "gradient to recover with. Lower the learning rate, check the initialization and the "
        "biases, or use LeakyReLU or GELU.",
    )
    NOT_OPTIMIZED = Wording(
        "not_optimized",
        "the optimizer did not include {place}",
        "the parameter is trainable, but not in the optimizer",
        "Create the optimizer after the last change to the model, or call add_param_group(). If "
        "the parameter should not train, freeze it with requires_grad_(False).",
    )
    UNCLEARED = Wording(
        "uncleared",
        "gradients in {place} were not cleared",
        "zero_grad() does not clear this gradient: in {value:.0f} of {threshold:.0f} checked "
        "steps, backward() added to the gradient that the previous step had already used",
        "Call optimizer.zero_grad() after each optimizer.step(), for every optimizer. To "
        "accumulate gradients, call step() and zero_grad() together, after the last micro-batch.",
    )
    STUCK_IN_WARM_UP = Wording(
        "stalled",
        "the learning rate of {place} stayed in its warm-up",
        "the weights hardly move: the learning rate is {value:.3g} of a planned {threshold:.3g}, "
        "and the scheduler {pace}",
        "Call scheduler.step() after every optimizer.step(), not once per epoch.",
    )
    WAITING_IN_WARM_UP = Wording(
        *STUCK_IN_WARM_UP[:3],
        "If the warm-up is measured in steps, call scheduler.step() after every "
        "optimizer.step(). If it is measured in epochs, nothing is wrong.",
        severity="warning",
    )
    RATE_NEAR_ZERO = Wording(
        "stalled",
        "the learning rate of {place} was near 0",
        "the weights have hardly moved for {steps:.0f} steps although they have gradients: the "
        "learning rate is {value:.3g}{history}",
        "Check the learning rate. Check that the schedule is as long as the run, that "
        "scheduler.step() is called as often as the scheduler expects, and that no decay factor "
        "is applied twice. If the parameter should not train, freeze it with "
        "requires_grad_(False).",
    )
    ROUNDED_AWAY = Wording(
        "stalled",
        "16-bit updates in {place} were rounded away",
        "the updates are too small for 16-bit weights ({dtype}), and round away: {value:.0%} of "
        "the weights never changed in {steps:.0f} steps",
        "Keep the weights in float32 and use torch.autocast, or use gradkeel.BGEAdam, which keeps "
        "what rounding would lose.",
    )
    NOT_MOVING = Wording(
        "stalled",
        "weights in {place} did not move",
        "the weights have not changed for {steps:.0f} steps although they have gradients",
        "Check that optimizer.step() is called, that zero_grad() does not run just before it, "
        "and that the optimizer was created from this model's current parameters.",
    )
    NEVER_STEPPED = Wording(
        "stalled",
        "the optimizer of {place} never stepped",
        "{value:.0f} backward passes have computed gradients, and optimizer.step() was never "
        "called on them",
        "Call step() after backward(), on the optimizer that the monitor was given.",
    )
    LARGE_UPDATE = Wording(
        "large_update",
        "updates in {place} were too large",
        "each step moves the weights by {value:.0%} of their usual norm{group}",
        "Lower the learning rate of these parameters to a tenth or less, or add a warm-up. If "
        "the gradients spiked too, clip them.",
    )
    SUDDEN_UPDATE = Wording(
        "large_update",
        "updates in {place} suddenly grew",
        "this step moved the weights by {value:.1%} of their norm, {size:,.0f} times as far as any "
        "earlier step{group}",
        "Check what changed the learning rate or the optimizer's state at this step, such as a "
        "scheduler or a resume. If the loss rose, go back to a checkpoint from before this step.",
    )
    NONFINITE_LOSS = Wording(
        "loss",
        "the loss became NaN or inf",
        "the loss is {value}{term}",
        "Inspect this step's batch. Look for a batch whose labels are all ignored (-100), and for "
        f"a log, square root or division whose input reaches zero. {SEE_LOSS_DEBUGGER}.",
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
        "the median of the recent losses has risen to {value:.3g}, from {usual:.3g} at its lowest"
        "{term}",
        "Unless the data or the loss was meant to change here, go back to a checkpoint from "
        "before the rise, and lower the learning rate. If the loss never fell, check its sign.",
        track="lasting_loss",
    )
    SLIGHT_LOSS_RISE = Wording(
        *LOSS_RISE[:3],
        "This can be normal for an adversarial, policy-gradient or annealed loss. For any other "
        "loss, look for a change in the data or the schedule, and lower the learning rate if the "
        "rise continues.",
        severity="warning",
        track="slight_loss",
    )
    NEAR_OVERFLOW = Wording(
        "activation",
        "{what} in {place} neared overflow",
        "the module's {what} reach {value:.3g}, and the largest finite {dtype} value is "
        "{threshold:.3g}",
        "Larger values overflow to inf. Use bfloat16 or float32 instead of float16, or normalize "
        "or scale down this module's inputs.",
        severity="critical",
        track="overflowing_activation",
    )
    GROWING_LOGITS = Wording(
        "activation",
        "attention logits in {place} grew",
        "the largest attention logit has grown to {value:.4g}, {size:.3g} times its lowest value",
        "Logits this large make the softmax nearly one-hot, and training then tends to diverge. "
        "Normalize the queries and keys (QK-norm), add weight decay, or lower the learning rate. "
        "Check that the logits are scaled by 1/sqrt(d).",
        track="attention",
    )
    GROWING_OUTPUT = Wording(
        "activation",
        "outputs of {place} grew",
        "the RMS of the module's output has grown to {value:.3g}, {size:.3g} times its lowest "
        "value",
        "Growth like this tends to end in overflow or divergence. Add normalization or weight "
        "decay, or lower the learning rate. If the targets are this large, standardize them.",
    )
    REPLICAS_DIFFER = Wording(
        "replicas",
        "replicas of {place} differed",
        "the weights on {ranks}, by about {percent:.3g}%",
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
